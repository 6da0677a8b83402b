"""Matrix products, as tiles of the output that each take one single-threaded BLAS call."""

import itertools

import numpy as np

from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import cut, spread
from gpudrop.backend.dtypes import HostArray

_TILE = 512  # smaller tiles spend too much of their time packing the operands
_WORTH_A_THREAD = 2**22  # multiplications
_BRIEF = 2**26


def matmul(
    a: HostArray, b: HostArray, out: HostArray, transpose_a: bool, transpose_b: bool, add: bool
) -> None:
    a = widen(a.T if transpose_a else a)
    b = widen(b.T if transpose_b else b)

    def work(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        if add:
            out[tile] += a[rows] @ b[:, columns]
        elif out.dtype == a.dtype:
            np.matmul(a[rows], b[:, columns], out=out[tile])
        else:
            out[tile] = a[rows] @ b[:, columns]

    spread(work, _tiles(*out.shape, depth=a.shape[1]))


def _tiles(rows: int, columns: int, *, depth: int) -> list[tuple[slice, slice]]:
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
