"""Which rank trains which elements. Shares part between chunks, so that every sum over chunks keeps its bits."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpudrop.autograd.parameter import Parameter
from gpudrop.backend.dtypes import DType, HostArray
from gpudrop.backend.ops import CHUNK
from gpudrop.base.errors import InputError
from gpudrop.model.architecture import Architecture
from gpudrop.training.spec import Cut

Named = Mapping[str, HostArray]


class Share(NamedTuple):
    """For each parameter that a rank has a part in, those elements, counted as they lie in memory."""

    pieces: dict[str, slice]

    @property
    def size(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces.values())

    def parameters(self, whole: Mapping[str, Parameter], dtype: DType) -> dict[str, Parameter]:
        """The pieces as flat parameters over the same memory, for an ordinary optimizer to train."""
        return {name: _piece_of(whole[name], piece, dtype) for name, piece in self.pieces.items()}

    def region(self, whole: Mapping[str, Parameter]) -> slice:
        """Where in the store the pieces lie, if they lie end to end."""
        pieces = list(self.parameters(whole, next(iter(whole.values())).element).values())
        return slice(pieces[0].offset, pieces[-1].reach)


def shares(model: Architecture, ranks: int, cut: Cut | None, whole: Collection[str] = ()) -> list[Share]:
    sizes = {name: weight.size for name, weight in model.trained.items()}
    if cut is None:
        return _even(sizes, ranks, whole)
    if ranks != 2:
        raise InputError(f"a cut takes two processes, not {ranks}; launch it with `mpiexec -n 2`")
    far = set(cut.names(model))
    whole_of = {name: slice(0, size) for name, size in sizes.items()}
    sides = [{name: whole_of[name] for name in sizes if (name in far) == side} for side in (False, True)]
    if not all(sides):
        raise InputError(
            "each side of a cut must have a weight that is not frozen; choose other blocks for it"
        )
    return [Share(pieces) for pieces in sides]


def _even(sizes: Mapping[str, int], ranks: int, whole: Collection[str]) -> list[Share]:
    """Stretches of about equal size and none empty. They part between chunks, and never within one of the `whole`."""
    units = {name: size if name in whole else CHUNK for name, size in sizes.items()}
    left = sum(-(-size // units[name]) for name, size in sizes.items())
    if left < ranks:
        raise InputError(f"this model is too small for {ranks} processes; it can be shared by at most {left}")
    total, done = sum(sizes.values()), 0
    shards: list[dict[str, slice]] = [{}]
    for name, size in sizes.items():
        for start in range(0, size, units[name]):
            length = min(units[name], size - start)
            waiting = ranks - len(shards)
            is_full = (done + length / 2) * ranks > total * len(shards)
            if shards[-1] and waiting and (is_full or left == waiting):
                shards.append({})
            so_far = shards[-1].get(name, slice(start, start))
            shards[-1][name] = slice(so_far.start, start + length)
            done += length
            left -= 1
    return [Share(pieces) for pieces in shards]


def _piece_of(whole: Parameter, piece: slice, dtype: DType) -> Parameter:
    """The last piece takes the padding, so that a share has no gaps."""
    padding = len(whole.part) - whole.size if piece.stop == whole.size else 0
    size = piece.stop - piece.start
    flat = Parameter(whole.store, whole.offset + piece.start, (size,), dtype=dtype, padding=padding)
    flat.seat = whole.seat
    return flat


def joined(names: Iterable[str], parts: Sequence[Named]) -> dict[str, HostArray]:
    """Each rank's values for its pieces, end to end by name. Names that no rank has are left out."""
    found = {name: [part[name] for part in parts if name in part] for name in names}
    return {name: np.concatenate(pieces) for name, pieces in found.items() if pieces}
