"""Parameters as spans of flat buffers, so that a decoder's whole update is one launch."""

import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpudrop.autograd.parameter import Parameter
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import FLOAT64, INT64, HostArray
from gpudrop.backend.offload.pager import in_pieces, piece_size
from gpudrop.backend.ops import CHUNK
from gpudrop.base.errors import InputError

Parameters = Mapping[str, Tensor] | Iterable[Tensor]

_STATE = frozenset(["weights", "masters", "moments", "gradients"])


def named(parameters: Parameters) -> dict[str, Parameter]:
    """Checked parameters by name. Those of a plain list are named by their index."""
    if isinstance(parameters, Tensor):
        raise InputError("give the parameters as a dict or a list, even if there is only one")
    pairs = parameters.items() if isinstance(parameters, Mapping) else enumerate(parameters)
    checked: dict[str, Parameter] = {}
    names: dict[int, str] = {}
    for key, value in pairs:
        name = str(key)
        if isinstance(value, Mapping):
            raise InputError(
                "there are no parameter groups; use no_decay, or give a trainer several optimizers"
            )
        if not isinstance(value, Parameter):
            raise InputError(f"{name!r} is not a parameter; make it with requires_grad=True")
        if not value.requires_grad:
            raise InputError(f"{name!r} is frozen, so nothing can train it")
        if names.setdefault(id(value), name) != name:
            raise InputError(f"{names[id(value)]!r} and {name!r} are the same parameter; give it once")
        checked[name] = value
    if not checked:
        raise InputError("there are no parameters")
    if len({parameter.backend for parameter in checked.values()}) > 1:
        raise InputError("the parameters must all be on one device")
    return checked


class Piece(NamedTuple):
    """What one launch takes of a span: some `elements`, and the `chunks` that they make, counted from the first."""

    elements: slice
    rows: slice  # of an array with a value for each of the span's chunks
    chunks: Array


class Span:
    """Parameters that lie end to end in one store, cut into chunks that never straddle two of them.

    It is one piece, unless some of its buffers are on the host.
    """

    def __init__(self, members: dict[str, Parameter], no_decay: Set[str]) -> None:
        first, *_ = members.values()
        self.members, self.store = members, first.store
        self.part = range(first.offset, max(member.reach for member in members.values()))  # of the store
        places = chunk_places(members.values())
        self.first_chunks = {name: place.start for name, place in zip(members, places, strict=True)}
        self.chunk_count = places[-1].stop
        chunks = self.store.backend.empty((self.chunk_count, 3), INT64)
        self.pieces = [
            Piece(slice(start, stop), slice(row, end), chunks[row:end])
            for (start, row), (stop, end) in itertools.pairwise(self._cuts())
        ]
        if self.store.backend.holds_values:
            chunks.write(self._chunk_table(no_decay))

    def _chunk_table(self, no_decay: Set[str]) -> HostArray:
        """For each chunk: where it starts in its piece, its size, and whether it decays."""
        rows = [
            (member.offset - self.part.start + start, min(CHUNK, member.size - start), name not in no_decay)
            for name, member in self.members.items()
            for start in range(0, member.size, CHUNK)
        ]
        table = np.array(rows, INT64).reshape(-1, 3)
        for piece in self.pieces:
            table[piece.rows, 0] -= piece.elements.start
        return table

    def _cuts(self) -> list[tuple[int, int]]:
        """The element and the chunk at which each piece begins, and those at which the last one ends."""
        cuts = [(0, 0)]
        if self.is_offloaded:
            most = piece_size(len(self.part))
            stride = -(-most // CHUNK) * CHUNK
            for name, member in self.members.items():
                for start in range(0, member.size, stride):
                    at = member.offset - self.part.start + start
                    if at + min(stride, member.size - start) - cuts[-1][0] > most and at > cuts[-1][0]:
                        cuts.append((at, self.first_chunks[name] + start // CHUNK))
        return [*cuts, (len(self.part), self.chunk_count)]

    @property
    def is_offloaded(self) -> bool:
        return bool(self.store.offload & _STATE)

    @property
    def weights(self) -> Array:
        return self.store.weights[self.part.start : self.part.stop]

    @property
    def gradient(self) -> Array:
        return self.store.gradient.values(self.part)

    @property
    def has_gradient(self) -> bool:
        """It waits for the device, unless the gradient was zeroed."""
        return not self.store.gradient.is_zeroed(self.part) and bool(self.gradient.read().any())

    def zero_gradient(self) -> None:
        self.store.gradient.zero(self.part)

    def add_gradient(self, more: Array) -> None:
        total, add = self.store.gradient.accumulator(self.part)
        fold(more, total, add=add)

    def narrow(self, elements: slice) -> Array | None:
        """Some of the weights' 16-bit copy, if they have one."""
        if self.store.narrow is None:
            return None
        return self.store.narrow[self.part.start : self.part.stop][elements]

    def buffer(self, part: str) -> Array:
        """Lasting zeros, laid out as the weights are."""
        return self.store.backend.reserve(self.weights.shape, self.weights.dtype, part, self.store.offload)


def fold(source: Array, target: Array, *, add: bool) -> None:
    """The first term of a sum is copied, which spares zeroing the target and reading it."""
    if add:
        for pair in in_pieces(source, target):
            ops.fold(*pair)
    else:
        target.backend.copy(source, target)


def spans_of(parameters: Mapping[str, Parameter], no_decay: Set[str] = frozenset()) -> list[Span]:
    runs: list[dict[str, Parameter]] = []
    last = None
    for name, parameter in parameters.items():
        if last is None or parameter.store is not last.store or parameter.offset != last.reach:
            runs.append({})
        runs[-1][name] = last = parameter
    return [Span(run, no_decay) for run in runs]


def chunk_count(spans: Sequence[Span]) -> int:
    return sum(span.chunk_count for span in spans)


def chunk_places(parameters: Iterable[Parameter]) -> list[slice]:
    """Where each lies in an array with one value a chunk."""
    edges = itertools.accumulate((-(-parameter.size // CHUNK) for parameter in parameters), initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def by_parameter(spans: Iterable[Span], results: HostArray) -> dict[str, HostArray]:
    """One value a chunk for some spans, cut up by name."""
    members = {name: member for span in spans for name, member in span.members.items()}
    return {name: results[place] for name, place in zip(members, chunk_places(members.values()), strict=True)}


@dataclass(frozen=True)
class ChunkResults:
    """One value a chunk for some spans, in parameter order: the `whole`, and each span's share of it."""

    whole: Array
    shares: list[tuple[Span, Array]]

    @classmethod
    def of(cls, spans: Sequence[Span], dtype: np.dtype[np.generic]) -> "ChunkResults":
        return cls.within(spans[0].store.backend.empty((chunk_count(spans),), dtype), spans)

    @classmethod
    def within(cls, whole: Array, spans: Sequence[Span]) -> "ChunkResults":
        edges = np.cumsum([0] + [span.chunk_count for span in spans]).tolist()
        return cls(whole, [(span, whole[edges[i] : edges[i + 1]]) for i, span in enumerate(spans)])


def squares_of(spans: Sequence[Span]) -> Array:
    """The sum of squares of each chunk of the gradients, which `ops.clip_factor` adds in order."""
    squares = ChunkResults.of(spans, FLOAT64)
    for span, share in squares.shares:
        gradient = span.gradient
        for piece in span.pieces:
            ops.sum_squares(gradient[piece.elements], piece.chunks, share[piece.rows])
    return squares.whole
