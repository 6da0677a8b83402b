"""Making activations again in backward instead of keeping them. It never changes a bit.

At "cheap", an op whose output follows quickly from what it keeps anyway offers that recipe to the next op.
At "block", a function marked `recomputable` keeps only its inputs, and runs again in backward.
With a number, only the first so many do: backward reaches those last, when the others' memory is free.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gpudrop.autograd.recording import FORGOTTEN, Node, Recording, current, recording_to
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Recipe, Tensor
from gpudrop.backend import watch
from gpudrop.backend.array import Array
from gpudrop.backend.offload.pager import together
from gpudrop.backend.watch import setting
from gpudrop.base.checks import recomputed_blocks
from gpudrop.base.errors import InputError, StateError

Result = TypeVar("Result", bound=Tensor | Sequence[Tensor])
Value = TypeVar("Value")

Kept = Array | Recipe

_draws: ContextVar[tuple[deque[Any], bool] | None] = ContextVar("draws", default=None)
# The tokens of the forward under way, for dropout in layers that need not be handed them, as a linear one is not.
in_forward: ContextVar[Any] = ContextVar("in_forward", default=None)


def offering(recipe: Recipe, output: Tensor) -> Tensor:
    """Let later ops keep `recipe` in place of this output's values."""
    recording = current()
    if recording is not None and recording.recompute != "none" and output.requires_grad:
        output.recipe = recipe
    return output


def when_needed(fill: Callable[[], None], output: Tensor) -> Tensor:
    """`fill` computes the output: at once or, in a function's second call, only if something reads it.

    Backward reads nothing that the function returns, so its last product is not made again.
    """
    if isinstance(current(), Second):
        output.deferred = fill
    else:
        fill()
    return output


def keep(x: Tensor) -> Kept:
    return x.recipe or x.data


def fetch(kept: Kept) -> Array:
    return kept if isinstance(kept, Array) else kept.output()


@together()
def recomputable(function: Callable[..., Result], *inputs: Any) -> Result:
    """Call `function(*inputs)`, which returns a tensor or several. If it is recomputed, it is called twice.

    The second call gets the first one's dropout masks, and moves no cursor. It must have no other side effect.
    """
    outer = current()
    if outer is None or not _takes_a_block(outer):
        return function(*inputs)
    kept = [*map(_set_aside, inputs)] if outer.offloads_inputs else inputs
    node, first = _Rerun(outer.token, function, kept), Forgetful(outer.token, revisions=outer.revisions)
    with recording_to(first), remembering(node.draws, again=False):
        result = function(*inputs)
    outputs = [output.slot or Slot(output.data) for output in returned(result)]
    for slot in first.made:
        slot.tape = outer.token if slot in outputs else FORGOTTEN
    if first.made:  # or else all within is frozen
        outer.add(node, outputs, [])
    return result


def _takes_a_block(recording: Recording) -> bool:
    """Count one more, and say whether it is to be recomputed."""
    recording.blocks += 1
    return recomputed_blocks(recording.recompute, recording.blocks) == recording.blocks


def _set_aside(x: Any) -> Any:
    """An activation on the host, with its place on the tape."""
    return Tensor(x.backend.set_aside(x.data), x.slot) if type(x) is Tensor else x


def once(draw: Callable[[], Value]) -> Value:
    """`draw()`, except in the second call of a recomputable function, which gets what the first one drew."""
    state = _draws.get()
    if state is None:
        return draw()
    drawn, again = state
    if not again:
        drawn.append(draw())
    elif not drawn:
        raise StateError("a recomputable function drew more masks the second time than the first")
    value: Value = drawn.popleft() if again else drawn[-1]
    return value


@dataclass
class Forgetful(Recording):
    """Tracks tensors as usual, and drops every node at once."""

    made: list[Slot] = field(default_factory=list)

    def add(self, node: Node, outputs: Sequence[Slot], inputs: Sequence[Slot]) -> None:
        self.made += outputs


class Second(Recording):
    """Of a function's second call, which is made only for what its nodes keep."""


@dataclass
class _Rerun:
    token: object
    function: Callable[..., Any]
    inputs: Sequence[Any]
    draws: deque[Any] = field(default_factory=deque)
    tokens: Any = field(default_factory=in_forward.get)

    def backward(self, *doutputs: Slot) -> None:
        # With the tape's own token, gradients reach the same slots in the same order as if all had been kept.
        second = Second(self.token)
        with (
            watch.region("recompute"),
            watch.setting(in_forward, self.tokens),
            recording_to(second),
            remembering(self.draws, again=True),
        ):
            slots = [output.slot for output in returned(self.function(*self.inputs))]
        for slot, doutput in zip(slots, doutputs, strict=True):
            if slot is not None and doutput.reached:
                slot.add(doutput.take())
        second.run_backward()


def remembering(drawn: deque[Any], *, again: bool) -> AbstractContextManager[None]:
    """`once` adds to what is `drawn` or, `again`, takes from it."""
    return setting(_draws, (drawn, again))


def returned(result: object, by: str = "a recomputable function") -> Sequence[Tensor]:
    outputs: Sequence[Any] = result if isinstance(result, Sequence) else [result]
    if not all(isinstance(output, Tensor) for output in outputs):
        raise InputError(f"{by} must return a tensor, or a tuple of tensors")
    return outputs
