"""Launches of `kernels/dequantize.cu` for NF4, and of `int8.cu` around cuBLAS's products in int8."""

from typing import NamedTuple

from gpudrop.backend.array import ALIGNMENT, Array
from gpudrop.backend.cuda.device import WARP, Kernel, Launcher, blocks
from gpudrop.backend.cuda.layout import strided_copy
from gpudrop.backend.cuda.products import diagonal, matmul
from gpudrop.backend.dtypes import INT8, INT32, wide
from gpudrop.backend.ops import INT8_BLOCK, NF4_BLOCK, NF4_NESTED, Halves

_NF4_ROWS, _NF4_TOKENS = 32, 8
_FIRST_TENSOR_CORES = 75

MOST_SUMS = 2**25  # that exist at once. Rows are independent and sums exact, so this moves no bit.
MOST_RANKS = 64  # that the finishing pass multiplies in the time that its bytes take. More go to cuBLAS.
KEPT_COLUMNS = 32  # of a row, by each thread that rounds it
ROUND_THREADS, FINISH_TOKENS, _THREADS = 768, 128, 256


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
    tiles = 1 if tokens <= _NF4_TOKENS else 4
    gpu.launch(
        Kernel.of("dequantize", "nf4_matmul", x.dtype, tiles),
        (blocks(rows, _NF4_ROWS), blocks(tokens, tiles * _NF4_TOKENS)),
        NF4_NESTED,
        *(x, codes, maxima, nested, tables, out),
        *(tokens, rows, width, out.shape[1], columns.start, *halves, add),
    )


class _Term(NamedTuple):
    """The adapters' `low.T @ thin`, where `thin` may be `transposed`."""

    low: Array
    thin: Array
    transposed: bool


def int8_matmul(
    gpu: Launcher,
    x: Array,
    codes: Array,
    factors: Array,
    out: Array,
    low: Array | None,
    b: Array | None,
    scales: Array | None,
) -> None:
    term = None
    if low is not None and b is not None and scales is not None:
        term = _Term(low, diagonal(gpu, b, scales), transposed=True)
    _product(gpu, x, None, _aligned(codes), factors, out, term, add=False)


def int8_matmul_backward(
    gpu: Launcher,
    dy: Array,
    codes: Array,
    factors: Array,
    dx: Array,
    dlow: Array | None,
    a: Array | None,
    add: bool,
) -> None:
    rows, columns = codes.shape
    turned, grid = codes.like((columns, rows)), (columns // INT8_BLOCK, rows // INT8_BLOCK)
    gpu.launch(Kernel.of("int8", "int8_transpose"), grid, _THREADS, _aligned(codes), turned, rows, columns)
    term = None
    if dlow is not None and a is not None:
        term = _Term(dlow, a, transposed=False)
    _product(gpu, dy, factors, turned, None, dx, term, add=add)


def rounded(gpu: Launcher, x: Array, factors: Array | None) -> tuple[Array, Array]:
    """The codes of each rotated row, and its step."""
    rows, width = x.shape
    padded = blocks(width, INT8_BLOCK) * INT8_BLOCK
    codes, steps = x.like((rows, padded), INT8), x.like((rows,), wide(x.dtype))
    threads = min(blocks(padded, KEPT_COLUMNS * WARP) * WARP, ROUND_THREADS)
    gpu.launch(
        Kernel.of("int8", "int8_round", x.dtype), rows, threads, x, factors, codes, steps, width, padded
    )
    return codes, steps


def _product(
    gpu: Launcher,
    x: Array,
    before: Array | None,
    matrix: Array,
    after: Array | None,
    out: Array,
    term: _Term | None,
    *,
    add: bool,
) -> None:
    """The matrix's factors come `before` the rounding, or `after` the product."""
    tokens, width = out.shape
    if term is not None and (term.low.shape[0] > MOST_RANKS or term.low.size >= 2**31):
        matmul(gpu, term.low, term.thin, out, True, term.transposed, add)
        term, add = None, True

    def take(first: int, end: int) -> None:
        codes, steps = rounded(gpu, x[first:end], before)
        rows = codes.shape[0]
        sums = x.like((rows, matrix.shape[0]), INT32)
        gpu.gemm(codes, matrix, sums, False, True, False)
        low, thin, ranks, thin_steps = None, None, 0, (0, 0)
        if term is not None:
            low, thin, ranks = term.low.view(first, (term.low.size - first,)), term.thin, term.low.shape[0]
            thin_steps = (1, ranks) if term.transposed else (width, 1)
        grid = matrix.shape[0] // INT8_BLOCK, blocks(rows, FINISH_TOKENS)
        arrays = sums, after, steps, low, thin, out[first:end]
        kernel = Kernel.of("int8", "int8_finish", x.dtype)
        gpu.launch(kernel, grid, _THREADS, *arrays, rows, width, ranks, tokens, *thin_steps, add)

    each = 1 << (MOST_SUMS // max(matrix.shape)).bit_length() - 1  # a power of two suits cuBLAS's tiles
    for first in range(0, tokens, each):
        take(first, first + each)


def _aligned(codes: Array) -> Array:
    if codes.offset % 16:
        return codes.copy()
    return codes
