"""Our weights under a family's names and in its layout, and back.

transformers' RoPE pairs element `i` of a head with the one half a head on, where ours pairs neighbours. So the columns
of the query and the key are permuted, with their biases and gains, which leaves their products as they were.
A layer marks those weights with their `halves`.
"""

from collections.abc import Callable, Collection, Mapping
from typing import ClassVar, cast

import numpy as np

from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import BFLOAT16, HostArray
from gpudrop.model.architecture import Architecture
from gpudrop.model.config import DecoderConfig
from gpudrop.model.sizes import FamilySettings
from gpudrop.model.tensors import Tensors

Columns = slice | HostArray


class Naming:
    """How another program's files hold a decoder's weights. A weight's `role` is the last part of its name."""

    settings: ClassVar[type[FamilySettings] | None] = None  # of the configs' `family`
    block: ClassVar[str]
    # Their names for our weights, less ".weight" or ".bias". Weights that share a name are stored as one, in order.
    names: ClassVar[Mapping[str, str]]
    unsuffixed: ClassVar[Collection[str]] = ()  # the roles whose names have no ".weight"
    by_head: ClassVar[Collection[str]] = ()  # the roles that take turns in their tensor, a head at a time
    across_blocks: ClassVar[Collection[str]] = ()  # the roles of which all blocks' weights are one tensor
    stores_outputs_first: ClassVar[bool] = True  # its matrices are `[out, in]`
    gain_offset: ClassVar[float] = 0.0  # what it adds to the stored gains
    pairs_neighbours: ClassVar[bool] = False  # in RoPE, as we do

    def usual_name(self, stored: str) -> str | None:
        """Of a tensor in a file. None for one that is no weight of the decoder."""
        return stored

    def ignores(self, usual: str, config: DecoderConfig) -> bool:
        """Whether a tensor for which this config has no place does no harm."""
        return False

    def stored_shape(self, role: str, shape: Shape) -> Shape:
        """With any axes of 1 that it adds to a weight which is no linear layer's."""
        return shape

    def stored(self, role: str, values: HostArray, config: DecoderConfig) -> HostArray:
        """One of our weights, in its own shape, with the values that it stores for it."""
        if self.gain_offset and role.endswith("_gain"):
            return values - self.gain_offset
        return values

    def restored(self, role: str, values: HostArray, config: DecoderConfig) -> HostArray:
        """The reverse."""
        if self.gain_offset and role.endswith("_gain"):
            return values + self.gain_offset
        return values

    def suits(self, config: DecoderConfig) -> bool:
        """Whether it has the layers of this config's family, and no others."""
        if config.family is None:
            return self.settings is None
        return self.settings is type(config.family)


class Layout:
    """`within` stands for "model." in the names of a decoder that is a part of a larger model."""

    def __init__(self, family: Naming, config: DecoderConfig, within: str = "") -> None:
        self.family, self.config, self.within = family, config, within
        self._weights = Architecture(config).weights
        self.shapes = {name: weight.shape for name, weight in self._weights.items()}
        self.parts: dict[str, list[str]] = {}  # our weights in each of their tensors
        for name in self._weights:
            self.parts.setdefault(self.their_name(name), []).append(name)
        self.matrices = {
            theirs: names for theirs, names in self.parts.items() if self._weights[names[0]].role == "linear"
        }
        self.spared = [theirs for theirs, names in self.matrices.items() if self._weights[names[0]].spared]
        self.small = [theirs for theirs, names in self.matrices.items() if self._weights[names[0]].is_small]
        self.tables = [
            theirs for theirs, names in self.parts.items() if self._weights[names[0]].role == "table"
        ]

    def their_name(self, ours: str) -> str:
        name = self.family.names[_role(ours)]
        if ours.startswith("blocks.") and _role(ours) not in self.family.across_blocks:
            name = f"{self.family.block.format(ours.split('.')[1])}.{name}"
        if _role(ours) in self.family.unsuffixed:
            return name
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
        return self.family.stored_shape(_role(self.parts[theirs][0]), self.matrix_shape(theirs))

    def columns(self, theirs: str) -> dict[str, Columns]:
        """Where each of our weights lies along the last axis of `matrix_shape`."""
        names = self.parts[theirs]
        if _role(names[0]) in self.family.by_head:
            places = np.arange(self.matrix_shape(theirs)[-1]).reshape(self.config.heads, len(names), -1)
            return {name: places[:, index].ravel() for index, name in enumerate(names)}
        columns: dict[str, Columns] = {}
        start = 0
        for name in names:
            columns[name] = slice(start, start + self.shapes[name][-1])
            start += self.shapes[name][-1]
        return columns

    def ours(self, stored: Callable[[str], HostArray], part: Callable[[str, slice], HostArray]) -> Tensors:
        """`part` reads some columns of a table, since one that holds those of all blocks is gigabytes."""

        def fetch(name: str) -> HostArray:
            theirs = self.their_name(name)
            if self._is_joined_table(theirs):
                return part(theirs, cast(slice, self.columns(theirs)[name]))
            whole = self.turned(theirs, stored(theirs)).reshape(self.matrix_shape(theirs))
            values = self.in_our_order(name, whole[..., self.columns(theirs)[name]])
            return self.family.restored(_role(name), values, self.config)

        return Tensors(self.shapes, fetch)

    def theirs(self, weights: Tensors) -> Tensors:
        def part(name: str) -> HostArray:
            return self.in_their_order(name, self.family.stored(_role(name), weights[name], self.config))

        def fetch(theirs: str) -> HostArray:
            if self._is_joined_table(theirs):
                return self._joined_table(theirs, weights)
            parts = [part(name) for name in self.parts[theirs]]
            whole = parts[0]  # with no copy, if it is the only one
            if len(parts) > 1:
                whole = np.empty(self.matrix_shape(theirs), whole.dtype)
                for values, columns in zip(parts, self.columns(theirs).values(), strict=True):
                    whole[..., columns] = values
            return self.turned(theirs, whole).reshape(self.their_shape(theirs))

        return Tensors({theirs: self.their_shape(theirs) for theirs in self.parts}, fetch)

    def in_their_order(self, name: str, values: HostArray) -> HostArray:
        """For anything whose last axis is that of the weight `name`."""
        return _reordered(values, self._their_order(name))

    def in_our_order(self, name: str, values: HostArray) -> HostArray:
        return _reordered(values, np.argsort(self._their_order(name)))

    def turned(self, theirs: str, values: HostArray) -> HostArray:
        """From the way that they store a tensor to ours, or back."""
        return values.T if self._is_transposed(theirs) else values

    def _is_joined_table(self, theirs: str) -> bool:
        return theirs in self.tables and len(self.parts[theirs]) > 1

    def _joined_table(self, theirs: str, weights: Tensors) -> HostArray:
        """In bfloat16 for as long as that loses nothing, as with a table that was published so and stayed frozen."""
        whole = np.zeros(self.matrix_shape(theirs), BFLOAT16)
        for name, columns in self.columns(theirs).items():
            values = weights[name]
            if not np.array_equal(values.astype(whole.dtype), values):
                whole = whole.astype(values.dtype)
            whole[:, columns] = values
        return whole

    def _is_transposed(self, theirs: str) -> bool:
        return theirs in self.matrices and self.family.stores_outputs_first

    def _their_order(self, name: str) -> HostArray:
        """Within a head. It is empty if RoPE moves nothing."""
        halves = self._weights[name].halves
        if self.family.pairs_neighbours or not halves.turned:
            return np.arange(0)
        return halves.stored_rows(halves.head_size)


def _reordered(values: HostArray, order: HostArray) -> HostArray:
    if not order.size:
        return values
    return values.reshape(*values.shape[:-1], -1, len(order))[..., order].reshape(values.shape)


def _role(name: str) -> str:
    """Of one of our weights, or of its bias: "query" for "blocks.3.query.bias"."""
    return name.removesuffix(".bias").rpartition(".")[2]
