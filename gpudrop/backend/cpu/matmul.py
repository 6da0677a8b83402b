"""Matrix products, as tiles of the output, each of which one thread hands to BLAS."""

import itertools
import math
from functools import cache
from typing import NamedTuple

import numpy as np

from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import blas_kernels, cut, spread
from gpudrop.backend.dtypes import HostArray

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
