"""One call of one op with its inputs on the host: it serves the tests, the doctor and the benchmarks."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.base import Backend, implementation
from gpudrop.backend.card import Card
from gpudrop.backend.cuda.device import DryLauncher, Launch
from gpudrop.backend.dtypes import BFLOAT16, FLOAT64, DType, HostArray
from gpudrop.backend.scratch import Scratch
from gpudrop.backend.select import select
from gpudrop.backend.table import TABLE
from gpudrop.base.errors import DeviceError

Results = dict[str, HostArray]

_GUARD = 64  # elements on each side of every array
_GUARD_BYTE = 0xA5
_NAN_BYTE = 0xFF
_HUGE = 1e30  # beyond this lies the log-sum-exp of an empty row


@dataclass(frozen=True)
class Case:
    """`exact` results must match bit for bit; the others to their rounding."""

    op: str
    dtype: DType
    arguments: Mapping[str, Any]
    exact: bool = False
    rounded: tuple[str, ...] = ()  # wide results that are sums of values which the op rounded to `dtype`
    slack: int = 1  # a factor on the tolerance, for an op whose roundings pass through several products

    def __str__(self) -> str:
        first = next(iter(self._arrays.values()))
        words = [f"{self.dtype.name} {list(first.shape)}"]
        words += [f"{name}={v}" for name, v in self.arguments.items() if name in ("heads", "scoring", "kind")]
        if self.op.startswith("attention") and "mask" in self.arguments:
            words.append("dropout")
        return f"{self.op}({', '.join(words)})"

    @property
    def _arrays(self) -> dict[str, HostArray]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, np.ndarray)}

    def run(self, backend: Backend, *, shift: int = 0) -> Results:
        """What the op leaves in the arrays that it may change. It must change nothing else, nor around them.

        `shift` moves every array off its alignment by that many elements.
        """
        entry = TABLE[self.op]
        arrays = self._arrays
        placed = {name: _Guarded(backend, v, shift, name not in entry.writes) for name, v in arrays.items()}
        getattr(ops, self.op)(**{**self.arguments, **{name: one.array for name, one in placed.items()}})
        results = {name: guarded.read(f"the op wrote outside `{name}`") for name, guarded in placed.items()}
        for name in arrays.keys() - {*entry.writes, *entry.updates}:
            if results.pop(name).tobytes() != arrays[name].tobytes():
                raise DeviceError(f"the op changed its input `{name}`")
        return results

    def launches(self, card: Card) -> list[Launch]:
        """What the op would launch on a card, which need not be here."""
        host, launcher = select("cpu"), DryLauncher(card)
        call = inspect.signature(getattr(ops, self.op)).bind(**self.arguments)
        call.apply_defaults()
        with host.using(Scratch(memory=None, capacity=None)):
            placed = {name: host.upload(values) for name, values in self._arrays.items()}
            implementation("cuda", TABLE[self.op])(launcher, **call.arguments | placed)
        return launcher.launches

    def mismatch(self, found: Results, expected: Results, *, exact: bool = False) -> str | None:
        """The first difference that is more than rounding, in words."""
        for name, reference in expected.items():
            tolerance = None if exact else self._tolerance(name, reference.dtype)
            if tolerance is not None:
                tolerance *= self.slack
            wrong = _differing(found[name], reference, tolerance)
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                return (
                    f"{self}: {wrong.sum()} of {wrong.size} elements of `{name}` differ; "
                    f"{list(at)} is {found[name][at]}, not {reference[at]}"
                )
        return None

    def _tolerance(self, name: str, result: DType) -> float | None:
        if name in self.rounded:
            result = self.dtype
        if self.exact or result.kind in "iu":
            return None
        if result.itemsize == 2:
            return 2.0**-6 if result == BFLOAT16 else 2.0**-9  # two units in the last place
        if self.dtype == FLOAT64:
            return 1e-12
        return 2e-5


class _Guarded:
    """An array between two bands of known bytes. An output is left unwritten."""

    def __init__(self, backend: Backend, values: HostArray, shift: int, is_input: bool) -> None:
        start = _GUARD + shift
        size = start + values.size + _GUARD
        if not is_input:  # the pool hands this block out again, and it may hold an earlier run's right answer
            backend.upload(np.full(size * values.itemsize, _NAN_BYTE, np.uint8))
        whole = backend.empty((size,), values.dtype)
        self.array: Array = whole.view(start, values.shape)
        self._bands = whole[:start], whole[start + values.size :]
        for band in self._bands:
            band.write(np.full(band.nbytes, _GUARD_BYTE, np.uint8).view(values.dtype))
        if is_input:
            self.array.write(values)

    def read(self, complaint: str) -> HostArray:
        if any((band.read().view(np.uint8) != _GUARD_BYTE).any() for band in self._bands):
            raise DeviceError(complaint)
        return self.array.read()


def _differing(found: HostArray, expected: HostArray, tolerance: float | None) -> HostArray:
    if tolerance is None:
        bits = f"u{expected.dtype.itemsize}"
        return np.asarray(found.view(bits) != expected.view(bits))
    ours, theirs = found.astype(FLOAT64), expected.astype(FLOAT64)
    # A sum's error goes with its terms, not with its result, so an element that happens to be small is held to
    # the typical size of its row or of its array.
    squares = np.atleast_2d(np.where(np.abs(theirs) < _HUGE, theirs, 0) ** 2)
    typical = np.sqrt(np.maximum(squares.mean(axis=-1, keepdims=True), squares.mean()))
    allowed = (tolerance * np.broadcast_to(typical, squares.shape)).reshape(theirs.shape)
    return np.asarray(~np.isclose(ours, theirs, tolerance, allowed, equal_nan=True))
