"""A frozen linear weight that is kept in 4 bits, and made whole for each product."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.parameter import Store
from gpudrop.autograd.tensor import Tensor, as_numbers
from gpudrop.backend import ops
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import FLOAT32, DType, HostArray
from gpudrop.backend.ops import NF4_BLOCK, NF4_NESTED, NF4_TABLES
from gpudrop.base.errors import InputError
from gpudrop.base.records import Strict
from gpudrop.model.layer import Outline
from gpudrop.model.layers import Linear
from gpudrop.model.nf4 import Nf4
from gpudrop.model.weight import Weight

_BYTE = np.dtype(np.uint8)
_ALIGNMENT = 128  # bytes
_MOST_ELEMENTS = 2**31 - 1


class Quantization(Strict, frozen=True):
    """NF4 for the weights of linear layers, but those `spared`. The maxima of the `plain` ones are floats."""

    spared: tuple[str, ...] = ()
    plain: tuple[str, ...] = ()

    def apply(self, outline: Outline) -> None:
        """To layers that have no memory yet."""
        made = {
            weight: Quantized(weight, double=name not in self.plain)
            for name, weight in outline.weights.items()
            if weight.role == "linear" and name not in self.spared
        }
        for _, layer in outline.layers:
            if isinstance(layer, Linear):
                layer.weights = [made.get(weight, weight) for weight in layer.weights]


class Quantized(Weight):
    """Its `arrays` are those of an `Nf4`, in a store of bytes. With `double`, the blocks' maxima are quantized too."""

    def __init__(self, weight: Weight, *, double: bool) -> None:
        super().__init__(weight.shape, weight.start, role=weight.role)
        self._name, self.halves, self._double = weight._name, weight.halves, double
        self.adapted_as = weight.adapted_as
        if self.size > _MOST_ELEMENTS:
            raise InputError(f"a matrix of shape {self.shape} is too large to quantize")
        blocks = -(-self.size // NF4_BLOCK)
        self._parts = [
            (-(-self.size // 2), _BYTE),
            (blocks, _BYTE if double else FLOAT32),
            (-(-blocks // NF4_NESTED) * double, FLOAT32),
            (NF4_TABLES, FLOAT32),
        ]

    @property
    def element(self) -> DType:
        return self.precision

    @property
    def padded_shape(self) -> Shape:
        return (sum(_aligned(count * dtype.itemsize) for count, dtype in self._parts),)

    @property
    def data(self) -> Array:
        self._check_reading()
        stored = self.matrix([self]).data
        ops.transpose(stored, upright := stored.like(self.shape))
        return upright

    finest_data = data

    def stored_as(self, precision: DType) -> DType:
        return _BYTE

    def adjoins(self, following: Weight) -> bool:
        return isinstance(following, Quantized)

    def matrix(self, stretch: Sequence[Weight]) -> Tensor:
        recipe = _Dequantized([weight for weight in stretch if isinstance(weight, Quantized)])
        matrix = Tensor(recipe.output())
        matrix.recipe = recipe  # so that backward makes it again, and nothing keeps it meanwhile
        return matrix

    def numpy(self) -> HostArray:
        codes, maxima, nested, tables = (self.backend.show(array) for array in self.arrays)
        return Nf4(codes, maxima, nested if self._double else None, tables).weight(self.shape, self.halves)

    def assign(self, values: ArrayLike | Tensor | Nf4) -> None:
        if not isinstance(values, Nf4):
            if (host := as_numbers(values)).shape != self.shape:
                raise InputError(
                    f"cannot assign values of shape {host.shape} to a weight of shape {self.shape}"
                )
            values = Nf4.of(host, self.halves)
        if not self._double:
            values = values.part(0, self.size)  # which makes its maxima floats
        for array, part in zip(self.arrays, values, strict=True):
            if part is not None:
                array.write(part)
        self.store.touch()

    def _place(self, store: Store, part: range, precision: DType) -> None:
        self.store, self.precision, self.arrays, start = store, precision, [], part.start
        for count, dtype in self._parts:
            self.arrays.append(store.weights.view(start, (count,), dtype))
            start += _aligned(count * dtype.itemsize)
        Tensor.__init__(self, self.arrays[0])


@dataclass
class _Dequantized:
    weights: Sequence[Quantized]

    def output(self) -> Array:
        first, row = self.weights[0], 0
        out = first.backend.empty(
            (sum(weight.shape[1] for weight in self.weights), first.shape[0]), first.element
        )
        for weight in self.weights:
            (codes, maxima, nested, tables), rows = weight.arrays, out[row : row + weight.shape[1]]
            ops.dequantize(codes, maxima, nested if nested.size else None, tables, rows, weight.halves)
            row += weight.shape[1]
        return out


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
