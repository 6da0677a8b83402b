"""Our weights under a family's names and in its layout, and back.

transformers' RoPE pairs element `i` of a head with the one half a head on, where ours pairs neighbours. So the columns
of the query and the key are permuted, with their biases and gains, which leaves their products as they were.
"""

from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np

from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import Halves
from gpudrop.model.architecture import Architecture
from gpudrop.model.config import DecoderConfig
from gpudrop.model.tensors import Tensors

_ROTATED = ("query", "key", "query_gain", "key_gain")


class Naming:
    """How another program's files hold a decoder's weights."""

    block: ClassVar[str]
    # Their names for our weights, less ".weight" or ".bias". Weights that share a name are stored as one, in order.
    names: ClassVar[Mapping[str, str]]
    stores_outputs_first: ClassVar[bool] = True  # its matrices are `[out, in]`
    gain_offset: ClassVar[float] = 0.0  # what it adds to the stored gains
    pairs_neighbours: ClassVar[bool] = False  # in RoPE, as we do

    def usual_name(self, stored: str) -> str | None:
        """Of a tensor in a file. None for one that is no weight of the decoder."""
        return stored


class Layout:
    """`within` stands for "model." in the names of a decoder that is a part of a larger model."""

    def __init__(self, family: Naming, config: DecoderConfig, within: str = "") -> None:
        self.family, self.within, self._weights = family, within, Architecture(config).weights
        self.shapes = {name: weight.shape for name, weight in self._weights.items()}
        self.parts: dict[str, list[str]] = {}  # our weights in each of their tensors
        for name in self._weights:
            self.parts.setdefault(self.their_name(name), []).append(name)
        self.matrices = {
            theirs: names for theirs, names in self.parts.items() if self._weights[names[0]].role == "linear"
        }
        size = config.head_layout.size
        halves = Halves(*config.rotation[:2]).stored_rows(size)
        self._their_order = np.arange(size) if family.pairs_neighbours else halves

    def their_name(self, ours: str) -> str:
        block, role, kind = _parsed(ours)
        return ".".join([*map(self.family.block.format, block), self.family.names[role], kind])

    def in_whole(self, theirs: str) -> str:
        """Their name as the larger model has it, if the decoder is a part of one."""
        return (
            self.within + theirs.removeprefix("model.")
            if self.within and theirs.startswith("model.")
            else theirs
        )

    def matrix_shape(self, theirs: str) -> Shape:
        """Of its parts side by side, as we hold them."""
        names = self.parts[theirs]
        return *self.shapes[names[0]][:-1], sum(self.shapes[name][-1] for name in names)

    def their_shape(self, theirs: str) -> Shape:
        return self.matrix_shape(theirs)[:: -1 if self._is_transposed(self.parts[theirs][0]) else 1]

    def sizes(self, theirs: str) -> dict[str, int]:
        return {name: self._weights[name].size for name in self.parts[theirs]}

    def ours(self, stored: Callable[[str], HostArray]) -> Tensors:
        def fetch(name: str) -> HostArray:
            whole, names = stored(theirs := self.their_name(name)), self.parts[theirs]
            ends = np.cumsum([self.shapes[part][-1] for part in names])
            parts = np.split(whole.T if self._is_transposed(name) else whole, ends, axis=-1)
            values = parts[names.index(name)]
            return _shifted(name, self.in_our_order(name, values), self.family.gain_offset)

        return Tensors(self.shapes, fetch)

    def theirs(self, weights: Tensors) -> Tensors:
        def fetch(theirs: str) -> HostArray:
            names, offset = self.parts[theirs], -self.family.gain_offset
            parts = [_shifted(name, self.in_their_order(name, weights[name]), offset) for name in names]
            whole = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
            return whole.T if self._is_transposed(names[0]) else whole

        return Tensors({theirs: self.their_shape(theirs) for theirs in self.parts}, fetch)

    def in_their_order(self, name: str, values: HostArray) -> HostArray:
        """For anything whose last axis is that of the weight `name`."""
        return _reordered(name, values, self._their_order)

    def in_our_order(self, name: str, values: HostArray) -> HostArray:
        return _reordered(name, values, np.argsort(self._their_order))

    def _is_transposed(self, name: str) -> bool:
        return self._weights[name].role == "linear" and self.family.stores_outputs_first


def _reordered(name: str, values: HostArray, order: HostArray) -> HostArray:
    if _parsed(name)[1] not in _ROTATED:
        return values
    return values.reshape(*values.shape[:-1], -1, len(order))[..., order].reshape(values.shape)


def _shifted(name: str, values: HostArray, gain_offset: float) -> HostArray:
    return values + gain_offset if gain_offset and _parsed(name)[1].endswith("_gain") else values


def _parsed(name: str) -> tuple[list[str], str, str]:
    """The number of a weight's block, if it has one, its role there, and "weight" or "bias"."""
    *block, role = name.removesuffix(".bias").split(".")
    return block[1:], role, "bias" if name.endswith(".bias") else "weight"
