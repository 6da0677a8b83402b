"""Matrix products, plain and adapters', as tiles of the output, each of which one thread hands to BLAS."""

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from gpudrop.backend.cpu.dropout import dropout
from gpudrop.backend.cpu.elementwise import binary
from gpudrop.backend.cpu.threads import blas_kernels, cut, spread
from gpudrop.backend.dtypes import HostArray, widen
from gpudrop.backend.ops import Mask, each_adapter

_TILE = 768  # smaller tiles spend too much of their time packing the operands
_WORTH_A_THREAD = 2**22  # multiplications
_BRIEF = 2**27
_HEAD_START = 2**21  # multiplications that the caller makes while another thread wakes
_KERNEL_SIDE = 12  # BLAS's kernels are slow on the rows that a multiple of this leaves over
_UNPACKED = 10**6  # the most multiplications that OpenBLAS takes without first packing the operands
_UNPACKING_KERNELS = {"SkylakeX", "Cooperlake", "SapphireRapids"}  # OpenBLAS's for AVX-512
_STRIP_ROWS = 6  # that its kernel for unpacked operands takes at a time


class Tile(NamedTuple):
    """`out = a @ b`, or with `add`, `out += a @ b`. They are matrices, or stacks of them."""

    a: HostArray
    b: HostArray
    out: HostArray
    add: bool


def matmul(
    a: HostArray, b: HostArray, out: HostArray, transpose_a: bool, transpose_b: bool, add: bool
) -> None:
    spread(multiply, tiles(widen(a), widen(b), out, transpose_a, transpose_b, add))


def tiles(
    a: HostArray, b: HostArray, out: HostArray, transpose_a: bool, transpose_b: bool, add: bool
) -> list[Tile]:
    """Views of a product whose operands are wide."""
    if out.ndim == 2:
        return _tiles_of(a.T if transpose_a else a, b.T if transpose_b else b, out, add)
    a, b, out = (x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) for x in (a, b, out))
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    if together := _WORTH_A_THREAD // max(math.prod(out.shape[1:]) * a.shape[2], 1):
        return [Tile(a[part], b[part], out[part], add) for part in cut(len(out), together)]
    return [tile for i in range(len(out)) for tile in _tiles_of(a[i], b[i], out[i], add)]


def _tiles_of(a: HostArray, b: HostArray, out: HostArray, add: bool) -> list[Tile]:
    cuts = _cuts(*out.shape, depth=a.shape[1])
    whole = (Tile(a[rows], b[:, columns], out[rows, columns], add) for rows, columns in cuts)
    return [part for tile in whole for part in _in_strips(tile)]


def multiply(tile: Tile) -> None:
    a, b, out, add = tile
    if add:
        out += a @ b
    else:
        np.matmul(a, b, out=out, casting="unsafe")


def _in_strips(tile: Tile) -> list[Tile]:
    """As a stack of strips that need no packing, and the rows left over, if that is faster."""
    a, b, out, add = tile
    height = _UNPACKED // max(b.size, 1) // _STRIP_ROWS * _STRIP_ROWS
    if not (0 < height < len(a) and b.strides[1] == b.itemsize and _skips_packing()):
        return [tile]
    count, over = divmod(len(a), height)
    end = count * height
    strips = Tile(
        a[:end].reshape(count, height, a.shape[1]), b, out[:end].reshape(count, height, b.shape[1]), add
    )
    return [strips, Tile(a[end:], b, out[end:], add)] if over else [strips]


@cache
def _skips_packing() -> bool:
    """Whether the kernel that OpenBLAS chose multiplies small matrices unpacked. If not, strips are slow.

    A run records its BLAS and that kernel, so it notices when the answer may have changed.
    """
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]["name"]
    return "openblas" in blas and bool(blas_kernels() & _UNPACKING_KERNELS)


def _cuts(rows: int, columns: int, *, depth: int) -> list[tuple[slice, slice]]:
    whole, size = slice(None), rows * columns * depth
    if size < _WORTH_A_THREAD:
        return [(whole, whole)]
    if size < _BRIEF:  # the caller takes the first tile
        length = max(rows, columns)
        edge = _KERNEL_SIDE * round(length * (size + _HEAD_START) / (2 * size * _KERNEL_SIDE))
        halves = slice(edge), slice(edge, None)
        return [(half, whole) if rows >= columns else (whole, half) for half in halves]
    counts = [-(-rows // _TILE), -(-columns // _TILE)]
    counts[columns > rows] += math.prod(counts) % 2  # an even number of tiles keeps two cores equally busy
    down, across = (cut(n, -(-n // count)) for n, count in zip((rows, columns), counts, strict=True))
    return list(itertools.product(down, across))


def low_rank(low: HostArray, b: HostArray, scales: HostArray, out: HostArray) -> None:
    """Each adapter over its own columns alone: a CPU would pay in full for the zeros of a diagonal."""
    low, b, work, done = widen(low), widen(b), [], 0
    for ranks, columns, scale in _adapters(b, scales):
        work += tiles(low[ranks] * scale, b[columns], out[:, columns], True, True, False)
        out[:, done : columns.start], done = 0, columns.stop
    out[:, done:] = 0
    spread(multiply, work)


def low_rank_backward(
    dout: HostArray, low: HostArray, b: HostArray, scales: HostArray, dlow: HostArray, db: HostArray | None
) -> None:
    dout, low, b, work = widen(dout), widen(low), widen(b), []
    # BLAS makes each of these faster than its transpose.
    by_token, by_rank = np.zeros(dlow.shape[::-1], b.dtype), np.zeros(b.shape[::-1], b.dtype)
    for ranks, columns, scale in _adapters(b, scales):
        work += tiles(dout[:, columns], b[columns] * scale, by_token[:, ranks], False, False, False)
        if db is not None:
            work += tiles(low[ranks] * scale, dout[:, columns], by_rank[:, columns], False, False, False)
    spread(multiply, work)
    dlow[...] = by_token.T
    if db is not None:
        db[...] = by_rank.T


def _adapters(b: HostArray, scales: HostArray) -> Iterator[tuple[slice, slice, HostArray]]:
    """The rows of `low`, the outputs and the scale of each."""
    rank = b.shape[1]
    for index, column in enumerate(scales[..., 0].T):
        if len(own := np.flatnonzero(column)):  # a scale may have rounded to 0
            yield slice(index * rank, (index + 1) * rank), slice(own[0], own[-1] + 1), column[own[0]]


def dropped_matmul(
    x: HostArray,
    a: HostArray,
    low: HostArray,
    adapters: int,
    cursor: HostArray,
    mask: Mask,
    flag: HostArray | None,
    stride: int | None,
) -> None:
    dropped = np.empty_like(x)
    for rows, own in each_adapter(adapters, len(a) // adapters, mask, stride or x.size):
        dropout(x, dropped, cursor, own, flag)
        matmul(a[rows], dropped, low[rows], False, True, False)


def dropped_matmul_backward(
    dlow: HostArray,
    x: HostArray | None,
    a: HostArray,
    da: HostArray | None,
    dx: HostArray | None,
    adapters: int,
    cursor: HostArray,
    mask: Mask,
    add: bool,
    stride: int | None,
) -> None:
    spare = np.empty((dlow.shape[1], a.shape[1]), a.dtype)
    for rows, own in each_adapter(adapters, len(a) // adapters, mask, stride or spare.size):
        if x is not None and da is not None:
            dropout(x, spare, cursor, own, None)
            matmul(dlow[rows], spare, da[rows], False, False, add)
        if dx is not None:
            term = dx if rows.start == 0 else spare
            matmul(dlow[rows], a[rows], term, True, False, False)
            dropout(term, term, cursor, own, None)
            if term is not dx:
                binary(dx, term, dx, "add")
