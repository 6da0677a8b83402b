"""A frozen linear weight that is kept as rotated int8 codes, and makes its products in int8."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.frozen import Down, Frozen, Up
from gpudrop.autograd.parameter import Store
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.cpu import threads
from gpudrop.backend.cpu.quantized import rotate, rounded
from gpudrop.backend.dtypes import FLOAT32, INT8, DType, HostArray
from gpudrop.backend.ops import INT8_BLOCK
from gpudrop.base.errors import InputError
from gpudrop.model.weight import Quantized, Weight, round_up

_LONGEST_SIDE = 2**17  # int32 holds a sum of this many products of codes
_PIECE = 2**22  # elements that are quantized at once


class Int8Weight(Quantized):
    """The arrays of `ops.int8_matmul`. Fused weights lie in their first: all the codes, then the factors."""

    def __init__(self, weight: Weight, previous: Quantized | None) -> None:
        """`previous` is what it follows in a fused layer."""
        super().__init__(weight)
        self._depth, self._rows = (round_up(side, INT8_BLOCK) for side in self.shape)
        self.check_size(self._depth * self._rows)
        if max(self.shape) > _LONGEST_SIDE:
            raise InputError(f"a matrix of shape {self.shape} has a side too long for int8; NF4 takes it")
        self._fused: list[Int8Weight] = []
        if isinstance(previous, Int8Weight) and previous._has_room_for(self):
            self._fused = previous._fused
        self._first_row = sum(other._rows for other in self._fused)
        self._fused.append(self)

    @property
    def padded_shape(self) -> Shape:
        if self._first_row:
            return (0,)
        return (self._all_rows * (self._depth + FLOAT32.itemsize),)

    def adjoins(self, following: Weight) -> bool:
        if not isinstance(following, Int8Weight) or following._fused is not self._fused:
            return False
        return following._first_row == self._first_row + self._rows

    def frozen_form(self, stretch: Sequence[Weight]) -> Frozen:
        outputs = sum(weight.shape[1] for weight in stretch)
        return Int8Matrix(*self._arrays(round_up(outputs, INT8_BLOCK)), outputs)

    def matrix(self, stretch: Sequence[Weight]) -> Tensor:
        """The product with the identity, whose rotated rows round to their codes without loss."""
        form, inputs = self.frozen_form(stretch), self.shape[0]
        identity, one = self.backend.zeros((inputs, inputs), self.element), np.ones(1, self.element)
        diagonal = (slice(None, None, inputs + 1),)
        ops.strided_copy(self.backend.upload(one), identity.reshape(identity.size), target=diagonal)
        upright, stored = identity.like((inputs, form.outputs)), identity.like((form.outputs, inputs))
        form.forward(identity, upright)
        ops.transpose(upright, stored)
        return Tensor(stored)

    def numpy(self) -> HostArray:
        codes, factors = map(self.backend.show, self._arrays(self._rows))
        values: HostArray = codes * (factors[:, None] / INT8_BLOCK)
        rotate(values)
        values = np.ascontiguousarray(values.T)
        rotate(values)
        return values[: self.shape[0], : self.shape[1]]

    def assign(self, values: ArrayLike | Tensor) -> None:
        rows = self.checked(values).T
        codes, factors = self._arrays(self._rows)
        each = round_up(_PIECE // self._depth, INT8_BLOCK)
        for first in range(0, self._rows, each):
            some = slice(first, first + each)
            for array, part in zip((codes[some], factors[some]), _quantized(rows[some]), strict=True):
                array.write(part)
        self.store.touch()

    @property
    def _all_rows(self) -> int:
        return sum(weight._rows for weight in self._fused)

    def _has_room_for(self, following: Int8Weight) -> bool:
        """Padding may come only at the end of a product's outputs."""
        rows = self._all_rows + following._rows
        is_last = self._fused[-1] is self and self._rows == self.shape[1]
        return is_last and rows <= _LONGEST_SIDE and rows * self._depth < 2**31

    def _arrays(self, rows: int) -> tuple[Array, Array]:
        """The codes and the factors of so many rows, from its first."""
        memory, first = self._fused[0]._data, self._first_row
        codes = memory.view(first * self._depth, (rows, self._depth), INT8)
        return codes, memory.view(self._all_rows * self._depth + first * FLOAT32.itemsize, (rows,), FLOAT32)

    def _place(self, store: Store, part: range, precision: DType) -> None:
        self.store, self.precision = store, precision
        Tensor.__init__(self, store.weights[part.start : part.stop])


@dataclass
class Int8Matrix:
    codes: Array
    factors: Array
    outputs: int

    def forward(self, x: Array, y: Array, up: Up | None = None) -> None:
        ops.int8_matmul(x, self.codes, self.factors, y, *up or ())

    def backward(self, dy: Array, dx: Array, down: Down | None = None, add: bool = False) -> None:
        dlow, a = down or (None, None)
        ops.int8_matmul_backward(dy, self.codes, self.factors, dx, dlow, a, add)


def _quantized(rows: HostArray) -> tuple[HostArray, HostArray]:
    """The codes and the factors of `H @ rows @ H`."""
    turned = np.zeros((round_up(len(rows), INT8_BLOCK), rows.shape[1]), FLOAT32)
    with threads.owning_blas():
        turned[: len(rows)] = rows
        rotate(turned)
        codes, factors = rounded(turned, None)
    if not np.isfinite(factors).all():
        raise InputError("a weight that is not finite cannot be quantized")
    return codes.astype(INT8).T, factors
