"""Looking inside one update without changing a bit of it: its ops, and its batches as text with their sources."""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gpudrop.backend import ops, watch
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import FLOAT64, FLOATS, HostArray
from gpudrop.backend.ops import IGNORE
from gpudrop.backend.table import Op
from gpudrop.backend.watch import Place
from gpudrop.model.batch import Batch
from gpudrop.model.decoder import Decoder
from gpudrop.runs.job import Job

_WORST = 10
_BEFORE = 24  # tokens shown before a bad one


class Overflow(NamedTuple):
    """The first op whose `output` was NaN or infinite. `place` is such as `("backward", "block 3")`.

    `microbatch` counts from 1. `inherited` says that an earlier update had left weights that were not finite.
    """

    op: str
    output: str
    place: Place
    microbatch: int
    inherited: bool


class Observer:
    """It keeps each microbatch's losses by token, the gradients' norms and the first overflow."""

    def __init__(self, model: Decoder) -> None:
        self.losses: dict[int, HostArray] = {}
        self.gradient_norms: dict[str, float] = {}
        self.overflow: Overflow | None = None
        self._parameters = model.parameters()
        self._flag = model.network.backend.reserve((1,), FLOAT64)
        self._inherited = not all(np.isfinite(p.numpy()).all() for p in self._parameters.values())
        self._microbatch = self._tokens = 0

    @contextmanager
    def looking(self) -> Iterator[None]:
        with watch.watching(self._check), watch.setting(watch.listener, self):
            yield

    def counting(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for self._microbatch, batch in enumerate(batches, 1):
            self._tokens = batch.inputs.size
            yield batch

    def token_losses(self, losses: Array, places: Array | None) -> None:
        whole = self.losses[self._microbatch] = np.zeros(self._tokens, losses.dtype)
        if places is None:
            whole[:] = losses.read()
        else:
            whole[places.read().ravel()] = losses.read()

    def gradients_summed(self, limits: Array) -> None:
        divisor = limits.read()[0]
        for name, parameter in self._parameters.items():
            gradient = parameter.read(parameter.store.gradient.values(parameter.part), 0).astype(FLOAT64)
            with np.errstate(all="ignore"):
                self.gradient_norms[name] = float(np.sqrt(np.square(gradient).sum()) / divisor)

    def _check(self, op: Op, arguments: Mapping[str, Any], place: Place) -> None:
        # A copy makes no new value, and the rest of the array that it copies into may not be written yet.
        if self.overflow or op.name == "strided_copy":
            return
        for name in (*op.writes, *op.updates):
            if not self._is_finite(arguments[name]):
                within = tuple(region for region in place if region != "microbatch")
                self.overflow = Overflow(op.name, name, within, self._microbatch, self._inherited)
                break

    def _is_finite(self, array: Array | None) -> bool:
        """The device looks, so that only the flag comes to the host."""
        if array is None or array.dtype not in FLOATS.values():
            return True
        ops.flag_nonfinite(array, self._flag)
        return not self._flag.read().item()


class Passage(NamedTuple):
    """The part of a row that lies in one document, and the `line` on which it begins. Numbers count from 1.

    In Parquet the line is the row, and in a token file the number of the token.
    """

    microbatch: int
    row: int
    source: str
    line: int
    text: str


class TokenLoss(NamedTuple):
    """A target's loss, its `text`, and the text `before` it."""

    loss: float
    text: str
    before: str
    source: str
    line: int


class Reader:
    def __init__(self, job: Job, step: int, batches: list[Batch]) -> None:
        self._job, self._tokens = job, job.splits.training.tokens
        self.batches = batches
        self._positions = [job.batches.positions(index) for index in job.batches.group(step)]

    def passages(self) -> Iterator[Passage]:
        for microbatch, (batch, positions) in enumerate(zip(self.batches, self._positions, strict=True), 1):
            for row, (labels, places) in enumerate(zip(batch.documents, positions, strict=True), 1):
                for label in np.unique(labels[labels >= 0]):
                    piece = places[labels == label]
                    yield Passage(microbatch, row, *self._source(piece[0]), self._text(piece))

    def worst(self, losses: Mapping[int, HostArray]) -> Iterator[TokenLoss]:
        """The targets with the highest losses, after any whose loss is NaN. `losses` is by microbatch."""
        candidates = (
            (float(values[at]), microbatch - 1, int(at))
            for microbatch, values in losses.items()
            for at in np.flatnonzero(self.batches[microbatch - 1].targets != IGNORE)
        )
        for loss, index, at in heapq.nlargest(_WORST, candidates, key=lambda c: _nan_highest(c[0])):
            row, column = divmod(at, self.batches[index].shape[1])
            labels, places = self.batches[index].documents[row], self._positions[index][row]
            seen = places[: column + 1][labels[: column + 1] == labels[column]][-_BEFORE:]
            yield TokenLoss(loss, self._text(seen[-1:] + 1), self._text(seen), *self._source(seen[-1] + 1))

    def _text(self, positions: HostArray) -> str:
        return "".join(
            self._job.tokenizer.decode(self._tokens[positions].tolist(), broken="backslashreplace")
        )

    def _source(self, position: int) -> tuple[str, int]:
        return self._job.splits.source(int(position), self._job.tokenizer)


def _nan_highest(loss: float) -> float:
    if math.isnan(loss):
        return math.inf
    return loss
