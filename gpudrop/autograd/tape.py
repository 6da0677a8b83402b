"""The tape. It knows no ops: it holds nodes, and runs them backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, Token
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.parameter import Parameter, Store
from gpudrop.autograd.slot import Slot, Untracked
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import watch
from gpudrop.backend.array import Array
from gpudrop.errors import InputError, StateError

_recording: ContextVar[Tape | None] = ContextVar("tape", default=None)


class Node(Protocol):
    """A dataclass whose fields are all that an op keeps for its gradient."""

    @property
    def backward(self) -> Callable[..., None]:
        """Takes the slots of the op's outputs and then those of its inputs, and adds to the latter."""


class _Entry(NamedTuple):
    node: Node
    outputs: list[Slot]
    inputs: list[Slot]
    region: str | None  # the innermost named one that the op ran in, which its backward then runs in too


class Tape:
    """Records what is computed from parameters inside its `with` block, for one `backward`."""

    def __init__(self) -> None:
        # A promise that nothing comes between this forward and its backward, so an op may leave work to it.
        self.backward_follows = False
        self._token = object()  # what slots point to: pointing to the tape would make a cycle
        self._entries: list[_Entry] = []
        self._revisions: dict[Store, int] = {}
        self._spent = False
        self._depth = 0  # of the regions around the tape itself
        self._outer: Token[Tape | None] | None = None

    def __enter__(self) -> Tape:
        if self._spent or self._outer is not None:
            raise StateError("this tape is recording or has run its backward; make a new one")
        self._outer, self._depth = _recording.set(self), len(watch.place.get())
        return self

    def __exit__(self, *exception: object) -> None:
        if self._outer is not None:
            _recording.reset(self._outer)
            self._outer = None

    def backward(self, output: Tensor, gradient: ArrayLike | Tensor | None = None) -> None:
        """Add the gradient of `output` to each parameter's `grad`, freeing what was kept on the way.

        `gradient` is the upstream gradient, which a scalar output may leave out.
        """
        slot = self._slot(output)
        if self._spent:
            raise StateError("this tape has run its backward and kept nothing; record a new one")
        if slot is None:
            raise StateError("this tensor was not computed from a parameter on this tape")
        if any(store.revision != revision for store, revision in self._revisions.items()):
            raise StateError("the weights changed between the forward and its backward")
        seed = _upstream(output, gradient)
        self._spent = True
        entries, self._entries = self._entries, []
        slot.add(seed)
        with paused(), watch.region("backward"):
            while entries:
                region = entries[-1].region
                with nullcontext() if region is None else watch.region(region):
                    while entries and entries[-1].region == region:
                        _run_backward(entries.pop())

    def _slot(self, tensor: Tensor) -> Slot | None:
        """A tensor from another tape is a constant on this one."""
        if isinstance(tensor, Parameter) or (tensor.slot is not None and tensor.slot.tape is self._token):
            return tensor.slot
        return None

    def _record(self, node: Node, inputs: Sequence[Tensor], outputs: Sequence[Array]) -> list[Tensor]:
        sources = [self._slot(tensor) for tensor in inputs]
        if not any(sources):
            return [Tensor(output) for output in outputs]
        for tensor in inputs:
            if isinstance(tensor, Parameter):
                self._revisions.setdefault(tensor.store, tensor.store.revision)
        results = [Slot(output, self._token) for output in outputs]
        slots = [slot or Untracked(tensor.data) for slot, tensor in zip(sources, inputs, strict=True)]
        within = watch.place.get()[self._depth :]
        self._entries.append(_Entry(node, results, slots, within[-1] if within else None))
        return [Tensor(output, slot) for output, slot in zip(outputs, results, strict=True)]


def recording() -> Tape | None:
    return _recording.get()


@contextmanager
def paused() -> Iterator[None]:
    """Record nothing inside, even within a tape's block."""
    outer = _recording.set(None)
    try:
        yield
    finally:
        _recording.reset(outer)


def record_several(node: Node, inputs: Sequence[Tensor], outputs: Sequence[Array]) -> list[Tensor]:
    """Wrap an op's outputs. They are tracked if a tape is recording and any input is tracked on it."""
    tape = _recording.get()
    return [Tensor(output) for output in outputs] if tape is None else tape._record(node, inputs, outputs)


def record(node: Node, inputs: Sequence[Tensor], output: Array) -> Tensor:
    return record_several(node, inputs, [output])[0]


def _run_backward(entry: _Entry) -> None:
    if any(output.reached for output in entry.outputs):
        entry.node.backward(*entry.outputs, *entry.inputs)


def _upstream(output: Tensor, gradient: ArrayLike | Tensor | None) -> Array:
    if gradient is None:
        if output.size != 1:
            raise InputError(f"backward from a tensor of shape {output.shape} needs its upstream gradient")
        gradient = np.ones(output.shape)
    if isinstance(gradient, Tensor) and (gradient.backend, gradient.dtype) == (output.backend, output.dtype):
        seed = gradient.data
    else:
        seed = output.backend.upload(np.asarray(gradient).astype(output.element))
    if seed.shape != output.shape:
        raise InputError(f"the upstream gradient has shape {seed.shape}, but the output has {output.shape}")
    return seed
