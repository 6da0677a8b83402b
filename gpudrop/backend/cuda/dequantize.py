"""Launches of `kernels/dequantize.cu`."""

from gpudrop.backend.allocator import ALIGNMENT
from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.grids import blocks
from gpudrop.backend.cuda.matmul import matmul
from gpudrop.backend.cuda.strided import strided_copy
from gpudrop.backend.ops import NF4_BLOCK, NF4_NESTED, Halves

_BLOCK_ROWS, _TILE = 32, 8
_FIRST_TENSOR_CORES = 75


def dequantize(
    gpu: Launcher,
    codes: Array,
    maxima: Array,
    nested: Array | None,
    tables: Array,
    out: Array,
    halves: Halves,
) -> None:
    kernel, grid = Kernel.of("dequantize", "dequantize", out.dtype), blocks(out.size, NF4_BLOCK * NF4_NESTED)
    gpu.launch(kernel, grid, NF4_NESTED, codes, maxima, nested, tables, out, out.size, out.shape[1], *halves)


def nf4_matmul(
    gpu: Launcher,
    x: Array,
    codes: Array,
    maxima: Array,
    nested: Array | None,
    tables: Array,
    out: Array,
    columns: range,
    halves: Halves,
    add: bool,
) -> None:
    """What the tensor cores cannot take is made whole for cuBLAS."""
    (tokens, width), rows = x.shape, len(columns)
    if x.offset % ALIGNMENT:
        x = x.copy()
    if codes.offset % 16:
        codes = codes.copy()
    suits = x.dtype.itemsize == 2 and width % NF4_BLOCK == 0 and max(x.size, out.size) < 2**31
    if not suits or gpu.card.arch < _FIRST_TENSOR_CORES:
        whole, part = x.like((rows, width)), x.like((tokens, rows))
        place = slice(None), slice(columns.start, columns.stop)
        dequantize(gpu, codes, maxima, nested, tables, whole, halves)
        if add:
            strided_copy(gpu, out, part, place, (), None)
        matmul(gpu, x, whole, part, False, True, add)
        strided_copy(gpu, part, out, (), place, None)
        return
    tiles = 1 if tokens <= _TILE else 4
    gpu.launch(
        Kernel.of("dequantize", "nf4_matmul", x.dtype, tiles),
        (blocks(rows, _BLOCK_ROWS), blocks(tokens, tiles * _TILE)),
        NF4_NESTED,
        *(x, codes, maxima, nested, tables, out),
        *(tokens, rows, width, out.shape[1], columns.start, *halves, add),
    )
