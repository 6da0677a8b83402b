"""Matrix products, as tiles of the output that each take one single-threaded BLAS call."""

import itertools
from typing import NamedTuple

import numpy as np

from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import cut, spread
from gpudrop.backend.dtypes import HostArray

_TILE = 512  # smaller tiles spend too much of their time packing the operands
_WORTH_A_THREAD = 2**22  # multiplications
_BRIEF = 2**26


class Tile(NamedTuple):
    a: HostArray
    b: HostArray
    out: HostArray
    add: bool


def matmul(
    a: HostArray, b: HostArray, out: HostArray, transpose_a: bool, transpose_b: bool, add: bool
) -> None:
    spread(multiply, tiles(a, b, out, transpose_a, transpose_b, add))


def tiles(
    a: HostArray, b: HostArray, out: HostArray, transpose_a: bool, transpose_b: bool, add: bool
) -> list[Tile]:
    a, b = a.T if transpose_a else a, b.T if transpose_b else b
    cuts = _cuts(*out.shape, depth=a.shape[1])
    return [Tile(a[rows], b[:, columns], out[rows, columns], add) for rows, columns in cuts]


def multiply(tile: Tile) -> None:
    a, b, out = widen(tile.a), widen(tile.b), tile.out
    if tile.add:
        out += a @ b
    else:
        np.matmul(a, b, out=out, casting="unsafe")


def _cuts(rows: int, columns: int, *, depth: int) -> list[tuple[slice, slice]]:
    whole, size = slice(None), rows * columns * depth
    if size < _WORTH_A_THREAD:
        return [(whole, whole)]
    if size < _BRIEF:  # the caller takes the first tile, and has a start on a thread that must wake
        edge = max(rows, columns) * 35 // 64
        return [
            (part, whole) if rows >= columns else (whole, part) for part in (slice(edge), slice(edge, None))
        ]
    counts = [-(-rows // _TILE), -(-columns // _TILE)]
    counts[columns > rows] += (
        counts[0] * counts[1] % 2
    )  # an even number of tiles keeps two cores equally busy
    down, across = (cut(n, -(-n // count)) for n, count in zip((rows, columns), counts, strict=True))
    return list(itertools.product(down, across))
