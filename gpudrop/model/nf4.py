"""A frozen linear weight that is kept in 4 bits, with bitsandbytes' bytes, and made whole for each large product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.frozen import Dense, Frozen, Up
from gpudrop.autograd.parameter import Store
from gpudrop.autograd.recompute import in_forward
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.cpu import threads
from gpudrop.backend.cpu.quantized import dequantize, plain_maxima
from gpudrop.backend.dtypes import FLOAT32, FLOAT64, DType, HostArray
from gpudrop.backend.ops import NF4_BLOCK, NF4_NESTED, NF4_TABLES, Halves
from gpudrop.base.errors import InputError
from gpudrop.model.weight import Quantized, Weight, round_up

_BYTE = np.dtype(np.uint8)
_ALIGNMENT = 128  # bytes
_FEW_TOKENS = 128  # up to here, reading the codes for each 32 moves less than making the matrix whole
# Quantiles of the normal distribution, from QLoRA (Dettmers and others, 2023).
LEVELS = np.array(
    [
        *(-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1),
    ],
    FLOAT32,
)
_GRID = 2**16 - 1  # steps between -1 and 1, to which bitsandbytes first rounds a maximum on the CPU


class Nf4Weight(Quantized):
    """Its `arrays` are those of an `Nf4`, in a store of bytes. With `double`, the blocks' maxima are quantized too."""

    def __init__(self, weight: Weight, *, double: bool) -> None:
        super().__init__(weight)
        self.check_size(self.size)
        self._double = double
        blocks = -(-self.size // NF4_BLOCK)
        if double:
            maxima = [(blocks, _BYTE), (-(-blocks // NF4_NESTED), FLOAT32)]
        else:
            maxima = [(blocks, FLOAT32), (0, FLOAT32)]
        self._parts = [(-(-self.size // 2), _BYTE), *maxima, (NF4_TABLES, FLOAT32)]

    @property
    def padded_shape(self) -> Shape:
        return (sum(round_up(count * dtype.itemsize, _ALIGNMENT) for count, dtype in self._parts),)

    def adjoins(self, following: Weight) -> bool:
        return isinstance(following, Nf4Weight)

    def matrix(self, stretch: Sequence[Weight]) -> Tensor:
        return Tensor(_Dequantized.of(stretch).output())

    @property
    def stored(self) -> tuple[Array, Array, Array | None, Array]:
        """The `arrays`, as ops take them."""
        codes, maxima, nested, tables = self.arrays
        return codes, maxima, nested if nested.size else None, tables

    def frozen_form(self, stretch: Sequence[Weight]) -> Frozen:
        tokens, outputs = in_forward.get(), sum(weight.shape[1] for weight in stretch)
        if tokens is not None and tokens.states is not None:
            return _Decoding(_Dequantized.of(stretch), outputs)
        return Dense(_Dequantized.of(stretch), outputs)

    def numpy(self) -> HostArray:
        stored = Nf4(*map(self.backend.show, self.arrays))
        if not self._double:
            stored = stored._replace(nested=None)
        return stored.weight(self.shape, self.halves)

    def assign(self, values: ArrayLike | Tensor | Nf4) -> None:
        if not isinstance(values, Nf4):
            values = Nf4.of(self.checked(values), self.halves)
        if not self._double:
            values = values.part(0, self.size)  # which makes its maxima floats
        for array, part in zip(self.arrays, values, strict=True):
            if part is not None:
                array.write(part)
        self.store.touch()

    def _place(self, store: Store, part: range, precision: DType) -> None:
        self.store, self.precision = store, precision
        self.arrays, start = [], part.start
        for count, dtype in self._parts:
            self.arrays.append(store.weights.view(start, (count,), dtype))
            start += round_up(count * dtype.itemsize, _ALIGNMENT)
        Tensor.__init__(self, self.arrays[0])


@dataclass
class _Dequantized:
    weights: Sequence[Nf4Weight]

    @classmethod
    def of(cls, stretch: Sequence[Weight]) -> _Dequantized:
        return cls([weight for weight in stretch if isinstance(weight, Nf4Weight)])

    def output(self) -> Array:
        first, outputs = self.weights[0], sum(weight.shape[1] for weight in self.weights)
        out = first.backend.empty((outputs, first.shape[0]), first.element)
        row = 0
        for weight in self.weights:
            ops.dequantize(*weight.stored, out[row : row + weight.shape[1]], weight.halves)
            row += weight.shape[1]
        return out


class _Decoding(Dense):
    """In decoding, a few tokens are multiplied by the codes as they are stored."""

    matrix: _Dequantized

    def forward(self, x: Array, y: Array, up: Up | None = None) -> None:
        if x.shape[0] > _FEW_TOKENS:
            super().forward(x, y, up)
            return
        if up is not None:
            ops.low_rank(*up, y)
        columns = range(0)
        for weight in self.matrix.weights:
            columns = range(columns.stop, columns.stop + weight.shape[1])
            ops.nf4_matmul(x, *weight.stored, y, columns, weight.halves, add=up is not None)


class Nf4(NamedTuple):
    """The arrays of `ops.dequantize` on the host, for a matrix `[out, in]` in transformers' order of rows."""

    codes: HostArray
    maxima: HostArray
    nested: HostArray | None
    tables: HostArray

    @classmethod
    def of(cls, weight: HostArray, halves: Halves) -> Nf4:
        """From one of our weights, `[in, out]`, with double quantization."""
        rows = weight.T
        if halves.turned:
            rows = rows[halves.stored_rows(weight.shape[1])]
        blocks = _in_blocks(rows.astype(FLOAT32, copy=False).ravel(), NF4_BLOCK)
        codes, maxima = np.empty((len(blocks), NF4_BLOCK // 2), np.uint8), np.empty(len(blocks), FLOAT32)

        def work(some: slice) -> None:
            scaled, maxima[some] = _scaled(blocks[some])
            index = np.zeros(scaled.shape, np.uint8)
            for bound in _midpoints(LEVELS):  # several times as fast as a search
                index += (scaled > bound).view(np.uint8)
            codes[some] = index[:, ::2] << 4 | index[:, 1::2]

        with threads.owning_blas():
            threads.spread(work, threads.row_pieces(blocks.shape))
        if not np.isfinite(maxima).all():
            raise InputError("a weight that is not finite cannot be quantized")
        offset = maxima.mean(dtype=FLOAT64).astype(FLOAT32)
        scaled, nested = _scaled(_in_blocks(maxima - offset, NF4_NESTED))
        on_grid = 2 * np.floor((scaled + 1) / 2 * _GRID + 0.5) / _GRID - 1
        bytes_ = np.searchsorted(_midpoints(_nested_levels()), on_grid).astype(np.uint8).ravel()
        tables = tables_of(_nested_levels(), LEVELS, offset)
        return cls(codes.ravel()[: -(-weight.size // 2)], bytes_[: len(maxima)], nested, tables)

    def weight(self, shape: Shape, halves: Halves) -> HostArray:
        """The reverse, in float32."""
        out = np.empty(shape[::-1], FLOAT32)
        with threads.owning_blas():
            dequantize(*self, out, halves)
        return out.T

    def part(self, first: int, size: int) -> Nf4:
        """Some elements from the start of a block. Its maxima are floats, as it may begin within a nested block."""
        maxima = self.maxima
        if self.nested is not None:
            maxima = plain_maxima(maxima, self.nested, self.tables)
        codes = self.codes[first // 2 : -(-(first + size) // 2)]
        return Nf4(codes, maxima[first // NF4_BLOCK : -(-(first + size) // NF4_BLOCK)], None, self.tables)


def tables_of(nested_levels: HostArray, levels: HostArray, offset: float | HostArray) -> HostArray:
    return np.concatenate([nested_levels, levels, np.ravel(offset)], dtype=FLOAT32)


def _in_blocks(flat: HostArray, size: int) -> HostArray:
    if len(flat) % size:
        flat = np.pad(flat, (0, -len(flat) % size))
    return flat.reshape(-1, size)


def _scaled(blocks: HostArray) -> tuple[HostArray, HostArray]:
    maxima = np.abs(blocks).max(axis=1)
    return blocks * (1 / np.maximum(maxima, 1e-38))[:, None], maxima


def _midpoints(levels: HostArray) -> HostArray:
    midpoints: HostArray = (levels[:-1] + levels[1:]) / 2
    return midpoints


@cache
def _nested_levels() -> HostArray:
    """0, 1, and with either sign the middles of 1, 2, 4 ... 64 equal parts of each decade from 1e-7 up."""
    tenth, decades = np.float32(0.1), []
    for power in range(7):
        index, step = np.arange(2**power + 1), float((1 - tenth) / 2**power)
        # The edges are counted from the nearer end, which decides their last bit.
        edges = np.where(index < len(index) // 2, float(tenth) + step * index, 1 - step * index[::-1])
        decades.append(np.float32(10.0 ** (power - 6)) * _midpoints(edges.astype(FLOAT32)))
    positive = np.concatenate(decades)
    return np.concatenate([-positive[::-1], [0], positive, [1]], dtype=FLOAT32)
