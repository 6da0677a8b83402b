"""Running a token-wise function on a long row tile by tile, so that only one tile's activations exist at a time.

The tiles decide the order of the sums over tokens, and so the bits. They therefore follow from the shape alone.
Each tile has a tape of its own. In a block that is recomputed that tape is made in backward, just before it is run,
and elsewhere it is kept from the forward. Backward runs the same ops either way.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn, cast

from gpudrop.autograd.masks import Draw
from gpudrop.autograd.parameter import Parameter
from gpudrop.autograd.recompute import (
    Forgetful,
    Result,
    Second,
    in_forward,
    once,
    remembering,
    returned,
)
from gpudrop.autograd.recording import Recording, current, recording_to
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend import ops, watch
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import DType
from gpudrop.backend.offload.pager import apart
from gpudrop.backend.ops import Mask
from gpudrop.base.errors import InputError

# The most tokens in a tile. Each tile reads the weights again, and dequantizes them, which only a long one pays for.
LONGEST = 4096
_GRAINS = 32  # in the longest tile. All but a row's last are whole grains, as products like best.
_ACROSS_TOKENS = ("targets", "starts", "ends", "order", "bucket_ends")

_within: ContextVar[bool] = ContextVar("within", default=False)


class Span(NamedTuple):
    """A tile: `length` tokens of one row, from the batch's token `first` on."""

    first: int
    length: int

    def of(self, whole: Array) -> Array:
        """A view of its tokens in an array `[rows, length, ...]`."""
        rows, length, *rest = whole.shape
        return whole.view(self.first * (whole.size // (rows * length)), (1, self.length, *rest))


def is_long(shape: Shape) -> bool:
    """Whether the rows of a tensor `[rows, length, ...]` are more than one tile."""
    return len(shape) > 2 and shape[1] > LONGEST and 0 not in shape


def in_tile() -> bool:
    return _within.get()


def outside_tiles(what: str) -> None:
    if in_tile():
        raise InputError(f"{what} needs whole rows, so call it outside `tiled`")


def spans(rows: int, length: int) -> list[Span]:
    """Each row in the fewest tiles that hold it, of nearly one size."""
    grain, tiles = max(LONGEST // _GRAINS, 1), -(-length // LONGEST)
    step = -(-length // (tiles * grain)) * grain
    return [
        Span(row * length + start, min(step, length - start))
        for row in range(rows)
        for start in range(0, length, step)
    ]


def heaviest_lengths(most: int) -> list[int]:
    """The lengths up to `most` at which a row may take most memory. A shorter row may have longer tiles."""
    return sorted({most, min(most, LONGEST), most // LONGEST * LONGEST} - {0})


class Tile(Tokens):
    """The tokens of one tile. They have their ids, positions and dropout, and nothing that reaches to other tokens."""

    span: Span
    total: int  # the tokens of the whole batch

    def __init__(self, whole: Tokens, span: Span) -> None:
        own = vars(self)
        own.update({name: value for name, value in vars(whole).items() if name not in _ACROSS_TOKENS})
        own.update(inputs=span.of(whole.inputs), positions=span.of(whole.positions))
        own.update(span=span, total=whole.inputs.size)
        if span.first:  # every tile uses the same sites, and the first one tells the batch
            own.update(drawn=set())

    def __getattr__(self, name: str) -> NoReturn:
        if name in _ACROSS_TOKENS:
            raise InputError("an embedding, a loss or a mixer needs whole rows, so call it outside `tiled`")
        raise AttributeError(name)

    def share(self, draw: Draw, width: int) -> Draw:
        """Its part of the batch's mask, which has `width` elements for each token."""
        mask = Mask(draw.mask.key, draw.mask.offset + self.span.first * width)
        return draw._replace(mask=mask, whole=self.total * width)


def tiled(function: Callable[..., Result], *inputs: Any) -> Result:
    """Call `function(*inputs)`: at once for rows of up to 4,096 tokens, and for longer ones tile by tile.

    The function must treat each token by itself, and return a tensor `[rows, length, ...]` or a tuple of them. Inputs
    of that shape are cut, and so are the model's `tokens`, whose dropout masks stay those of the whole rows.
    Weights and all other inputs are handed on as they are.
    """
    shapes = [x.shape for x in inputs if _is_activation(x)]
    if not shapes or not is_long(shapes[0]):
        return function(*inputs)
    for shape in (*shapes, *(x.shape for x in inputs if isinstance(x, Tokens))):
        if shape[:2] != shapes[0][:2]:
            raise InputError(f"tiled: the rows of shape {shape} are not those of shape {shapes[0]}")

    outer, first_call = current(), once(_FirstCall)
    node = _Tiled(function, inputs, shapes[0][:2], first_call, outer and outer.token)
    backend = next(filter(_is_activation, inputs)).backend
    results: list[Tensor]
    if isinstance(outer, Second) and first_call.outputs:
        make = cache(partial(node.forward, None))
        arrays = [Array(backend, None, 0, output.shape, output.dtype) for output in first_call.outputs]
        results = [_PutOff(array, make, index) for index, array in enumerate(arrays)]
    else:
        arrays = node.forward(outer)
        results = [Tensor(array) for array in arrays]

    if outer is not None and any(output.is_tracked for output in first_call.outputs):
        slots = [Slot(array, outer.token) for array in arrays]
        for result, slot, output in zip(results, slots, first_call.outputs, strict=True):
            if output.is_tracked:
                result.slot = slot
        node.sources = [outer.slot(x) if _is_activation(x) else None for x in inputs]
        if node.kept:
            node.inputs = ()  # the tiles' own nodes keep what they need of them
        outer.add(node, slots, [])
    if first_call.returns_one:
        return cast(Result, results[0])
    return cast(Result, tuple(results))


def _is_activation(x: object) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, Parameter)


class _PutOff(Tensor):
    """A result in a block's second call. It takes neither time nor memory unless something reads it."""

    def __init__(self, like: Array, make: Callable[[], list[Array]], index: int) -> None:
        super().__init__(like)
        self._make, self._index = make, index

    @property
    def data(self) -> Array:
        return self._make()[self._index]


class _Output(NamedTuple):
    shape: Shape
    dtype: DType
    is_tracked: bool


@dataclass
class _FirstCall:
    """All that later calls need to know of it. With this, a recomputed block can put the tiles off."""

    outputs: list[_Output] = field(default_factory=list)
    returns_one: bool = True
    draws: dict[Span, deque[Any]] = field(default_factory=dict)


class _Taped(NamedTuple):
    """One tile's tape, with the slots at its two ends."""

    tape: Recording
    inputs: list[Slot | None]
    outputs: list[Slot | None]


class _Sum:
    """An input's gradient. What its slot had is added a tile at a time, which spares a third whole array."""

    def __init__(self, source: Slot) -> None:
        self.source, self.values = source, source.backend.empty(source.shape, source.dtype)
        self._earlier = source.take() if source.reached else None

    def write(self, span: Span, gradient: Array) -> None:
        if self._earlier is None:
            gradient.backend.copy(gradient, span.of(self.values))
        else:
            ops.binary(span.of(self._earlier), gradient, span.of(self.values), "add")


@dataclass
class _Tiled:
    function: Callable[..., Any]
    inputs: Sequence[Any]
    shape: Shape  # rows and length
    first_call: _FirstCall
    token: object  # of the tape. With it, gradients reach whatever the function holds, as they would without tiles.
    tokens: Any = field(default_factory=in_forward.get)
    kept: dict[Span, _Taped] = field(default_factory=dict)
    sources: list[Slot | None] = field(default_factory=list)  # of the inputs that are cut and tracked

    def forward(self, outer: Recording | None) -> list[Array]:
        arrays: list[Array] = []
        for span in spans(*self.shape):
            with apart():
                self._forward(span, outer, arrays)
        return arrays

    def _forward(self, span: Span, outer: Recording | None, arrays: list[Array]) -> None:
        """The first tile shows what the outputs must be, and so makes the `arrays`."""
        tape: Recording | None = None
        if isinstance(outer, Forgetful):
            tape = Forgetful(outer.token, revisions=outer.revisions)
        elif outer is not None:
            tape = Recording(outer.token, outer.recompute, revisions=outer.revisions)
        result, inputs = self._call(span, tape)
        parts = returned(result, "a tiled function")
        for part in parts:
            if part.shape[:2] != (1, span.length):
                raise InputError(
                    f"tiled: for a tile of shape {1, span.length} the function returned shape {part.shape}"
                )
        outputs = [None if tape is None else tape.slot(part) for part in parts]
        if not self.first_call.outputs:
            self.first_call.returns_one = isinstance(result, Tensor)
            for part, slot in zip(parts, outputs, strict=True):
                shape = (*self.shape, *part.shape[2:])
                self.first_call.outputs.append(_Output(shape, part.element, slot is not None))
        if not arrays:
            arrays += [parts[0].backend.empty(one.shape, one.dtype) for one in self.first_call.outputs]
        for part, array in zip(parts, arrays, strict=True):
            array.backend.copy(part.data, span.of(array))
        if tape is not None and not isinstance(tape, Forgetful):
            self.kept[span] = _Taped(tape, inputs, outputs)

    def backward(self, *doutputs: Slot) -> None:
        upstream = [slot.take() if slot.reached else None for slot in doutputs]
        sums = [None if source is None else _Sum(source) for source in self.sources]
        for span in spans(*self.shape):
            with apart():
                self._backward(span, upstream, sums)
        for total in filter(None, sums):
            total.source.add(total.values)

    def _backward(self, span: Span, upstream: list[Array | None], sums: list[_Sum | None]) -> None:
        tape, inputs, outputs = self.kept.pop(span) if self.kept else self._again(span)
        for slot, gradient in zip(outputs, upstream, strict=True):
            if slot is not None and gradient is not None:
                slot.add(span.of(gradient))
        tape.run_backward()
        for slot, total in zip(inputs, sums, strict=True):
            if slot is not None and total is not None:
                total.write(span, slot.take())

    def _again(self, span: Span) -> _Taped:
        tape = Second(self.token)
        with watch.region("recompute"):
            result, inputs = self._call(span, tape)
        return _Taped(tape, inputs, [tape.slot(part) for part in returned(result, "a tiled function")])

    def _call(self, span: Span, tape: Recording | None) -> tuple[object, list[Slot | None]]:
        """The function's result for one tile, and the slots of the inputs that it was given."""
        tile = cache(partial(Tile, span=span))
        inputs: list[Any] = []
        slots = []
        for x in self.inputs:
            slot = None
            if _is_activation(x):
                view = span.of(x.data)
                if tape is not None and tape.slot(x) is not None:
                    slot = Slot(view, tape.token)
                inputs.append(Tensor(view, slot))
            elif isinstance(x, Tokens):
                inputs.append(tile(x))
            else:
                inputs.append(x)
            slots.append(slot)
        tokens = self.tokens
        if tokens is not None and tokens.shape == self.shape:
            tokens = tile(tokens)
        again = span in self.first_call.draws  # a tile may run three times, and draws only in the first
        draws = self.first_call.draws.setdefault(span, deque())
        with (
            recording_to(tape),
            watch.setting(in_forward, tokens),
            watch.setting(_within, True),
            remembering(draws.copy() if again else draws, again=again),
        ):
            return self.function(*inputs), slots
