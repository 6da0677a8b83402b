"""What a tape writes down, and the backward pass over it. It knows no ops: it only holds their nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from gpudrop.autograd.parameter import Parameter, Store
from gpudrop.autograd.slot import Slot, Untracked
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import watch
from gpudrop.backend.array import Array
from gpudrop.backend.offload.pager import together
from gpudrop.backend.watch import setting
from gpudrop.base.checks import Recompute
from gpudrop.base.errors import StateError

Inputs = Sequence[Tensor | None]  # an op gets an unwanted slot for one that it was not given

FORGOTTEN = object()  # the tape of a tensor whose node was dropped, to be made again

_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


class Node(Protocol):
    """A dataclass whose fields are all that an op keeps for its gradient."""

    @property
    def backward(self) -> Callable[..., None]:
        """Takes the slots of the op's outputs and then those of its inputs, and adds to the latter."""


class Entry(NamedTuple):
    node: Node
    outputs: Sequence[Slot]
    inputs: Sequence[Slot]
    place: watch.Place  # the regions that the op ran in, which its backward then runs in too


@dataclass
class Recording:
    token: object = field(default_factory=object)  # what slots point to: pointing here would make a cycle
    recompute: Recompute = "none"
    blocks: int = 0  # the recomputable functions that have been called so far
    # A promise that nothing comes between this forward and its backward, so an op may leave work to it.
    backward_follows: bool = False
    offloads_inputs: bool = False  # whether those of recomputable functions wait on the host
    entries: list[Entry] = field(default_factory=list)
    revisions: dict[Store, int] = field(default_factory=dict)
    depth: int = field(default_factory=lambda: len(watch.place.get()))  # of the regions around the recording

    def slot(self, tensor: Tensor) -> Slot | None:
        """A tensor from another tape is a constant on this one."""
        if isinstance(tensor, Parameter):
            return tensor.slot
        if tensor.slot is not None and tensor.slot.tape is FORGOTTEN:
            raise StateError(
                "a tensor left a recomputable function without being returned, so it has no gradient"
            )
        return tensor.slot if tensor.slot is not None and tensor.slot.tape is self.token else None

    def record(self, node: Node, inputs: Inputs, outputs: Sequence[Array]) -> list[Tensor]:
        sources = [None if tensor is None else self.slot(tensor) for tensor in inputs]
        if not any(sources):
            return [Tensor(output) for output in outputs]
        for tensor in inputs:
            if isinstance(tensor, Parameter):
                self.revisions.setdefault(tensor.store, tensor.store.revision)
        results = [Slot(output, self.token) for output in outputs]
        constants = zip(sources, inputs, strict=True)
        self.add(
            node, results, [slot or Untracked(outputs[0] if t is None else t.data) for slot, t in constants]
        )
        return [Tensor(output, slot) for output, slot in zip(outputs, results, strict=True)]

    def add(self, node: Node, outputs: Sequence[Slot], inputs: Sequence[Slot]) -> None:
        self.entries.append(Entry(node, outputs, inputs, watch.place.get()[self.depth :]))

    def run_backward(self) -> None:
        """Each entry is dropped as soon as it has run, and with it what its node kept."""
        entries, self.entries = self.entries, []
        with recording_to(None):
            while entries:
                with ExitStack() as regions:
                    for name in (place := entries[-1].place):
                        regions.enter_context(watch.region(name))
                    while entries and entries[-1].place == place:
                        _run(entries.pop())


def _run(entry: Entry) -> None:
    if any(output.reached for output in entry.outputs):
        with together():
            entry.node.backward(*entry.outputs, *entry.inputs)


def current() -> Recording | None:
    return _current.get()


def recording_to(recording: Recording | None) -> AbstractContextManager[None]:
    """With None, nothing inside is recorded, even within a tape's block."""
    return setting(_current, recording)


def record_several(node: Node, inputs: Inputs, outputs: Sequence[Array]) -> list[Tensor]:
    """Wrap an op's outputs. They are tracked if a tape is recording and any input is tracked on it."""
    recording = _current.get()
    return (
        [Tensor(output) for output in outputs]
        if recording is None
        else recording.record(node, inputs, outputs)
    )


def record(node: Node, inputs: Inputs, output: Array) -> Tensor:
    return record_several(node, inputs, [output])[0]
