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
        self.family, self.within = family, within
        self._weights = Architecture(config).weights
        self.shapes = {name: weight.shape for name, weight in self._weights.items()}
        self.parts: dict[str, list[str]] = {}  # our weights in each of their tensors
        for name in self._weights:
            self.parts.setdefault(self.their_name(name), []).append(name)
        self.matrices = {
            theirs: names for theirs, names in self.parts.items() if self._weights[names[0]].role == "linear"
        }
        size = config.head_layout.size
        self._their_order: HostArray = np.arange(size)
        if not family.pairs_neighbours:
            self._their_order = Halves(*config.rotation[:2]).stored_rows(size)

    def their_name(self, ours: str) -> str:
        name = self.family.names[_role(ours)]
        if ours.startswith("blocks."):
            name = f"{self.family.block.format(ours.split('.')[1])}.{name}"
        if ours.endswith(".bias"):
            return f"{name}.bias"
        return f"{name}.weight"

    def in_whole(self, theirs: str) -> str:
        """Their name as the larger model has it, if the decoder is a part of one."""
        if self.within and theirs.startswith("model."):
            return self.within + theirs.removeprefix("model.")
        return theirs

    def matrix_shape(self, theirs: str) -> Shape:
        """Of its parts side by side, as we hold them."""
        names = self.parts[theirs]
        return *self.shapes[names[0]][:-1], sum(self.shapes[name][-1] for name in names)

    def their_shape(self, theirs: str) -> Shape:
        if self._is_transposed(theirs):
            return self.matrix_shape(theirs)[::-1]
        return self.matrix_shape(theirs)

    def columns(self, theirs: str) -> dict[str, slice]:
        """Where each of our weights lies along the last axis of `matrix_shape`."""
        columns, start = {}, 0
        for name in self.parts[theirs]:
            columns[name] = slice(start, start + self.shapes[name][-1])
            start = columns[name].stop
        return columns

    def ours(self, stored: Callable[[str], HostArray]) -> Tensors:
        def fetch(name: str) -> HostArray:
            theirs = self.their_name(name)
            values = self.turned(theirs, stored(theirs))[..., self.columns(theirs)[name]]
            return _shifted(name, self.in_our_order(name, values), self.family.gain_offset)

        return Tensors(self.shapes, fetch)

    def theirs(self, weights: Tensors) -> Tensors:
        def fetch(theirs: str) -> HostArray:
            names, offset = self.parts[theirs], -self.family.gain_offset
            parts = [_shifted(name, self.in_their_order(name, weights[name]), offset) for name in names]
            if len(parts) == 1:  # with no copy
                return self.turned(theirs, parts[0])
            return self.turned(theirs, np.concatenate(parts, axis=-1))

        return Tensors({theirs: self.their_shape(theirs) for theirs in self.parts}, fetch)

    def in_their_order(self, name: str, values: HostArray) -> HostArray:
        """For anything whose last axis is that of the weight `name`."""
        return _reordered(name, values, self._their_order)

    def in_our_order(self, name: str, values: HostArray) -> HostArray:
        return _reordered(name, values, np.argsort(self._their_order))

    def turned(self, theirs: str, values: HostArray) -> HostArray:
        """From the way that they store a tensor to ours, or back."""
        return values.T if self._is_transposed(theirs) else values

    def _is_transposed(self, theirs: str) -> bool:
        return theirs in self.matrices and self.family.stores_outputs_first


def _reordered(name: str, values: HostArray, order: HostArray) -> HostArray:
    if _role(name) not in _ROTATED:
        return values
    return values.reshape(*values.shape[:-1], -1, len(order))[..., order].reshape(values.shape)


def _shifted(name: str, values: HostArray, gain_offset: float) -> HostArray:
    if gain_offset and _role(name).endswith("_gain"):
        return values + gain_offset
    return values


def _role(name: str) -> str:
    """Of one of our weights, or of its bias: "query" for "blocks.3.query.bias"."""
    return name.removesuffix(".bias").rpartition(".")[2]
