"""A cuBLAS product as Python sees it. The types mirror those of native/gemm.h."""

import ctypes
from ctypes import c_bool, c_double, c_int64, c_uint32, c_uint64

from .work import Footprint, edges

ELEMENT_BYTES = (2, 2, 4, 8, 1, 4)


class Matrix(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("rows", c_int64),
        ("columns", c_int64),
        ("stride", c_int64),
        ("element", c_uint32),
        ("transposed", c_bool),
        ("step", c_int64),
    )

    def stretches(self, count):
        size = ELEMENT_BYTES[self.element]
        pieces, length = (
            (1, self.rows * self.columns) if self.stride == self.rows else (self.columns, self.rows)
        )
        return [
            (self.data + (member * self.step + piece * self.stride) * size, length * size)
            for member in range(count)
            for piece in range(pieces)
        ]


class Product(ctypes.Structure):
    _fields_ = (
        ("a", Matrix),
        ("b", Matrix),
        ("c", Matrix),
        ("count", c_int64),
        ("alpha", c_double),
        ("beta", c_double),
        ("workspace", c_uint64),
        ("workspace_size", c_uint64),
        ("algorithm", c_uint64),
        ("rounds_partials", c_bool),
    )

    @property
    def flops(self):
        depth = self.a.rows if self.a.transposed else self.a.columns
        return 2 * self.count * self.c.rows * self.c.columns * depth

    def footprint(self):
        a, b, c = (matrix.stretches(self.count) for matrix in (self.a, self.b, self.c))
        return Footprint(
            edges(a + b if self.alpha else []), edges([*c, (self.workspace, self.workspace_size)])
        )
