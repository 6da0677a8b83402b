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
    counts = [-(-rows // _TILE), -(-columns // _TILE)]
    if counts[0] * counts[1] % 2 and rows * columns * depth >= _WORTH_A_THREAD:
        counts[columns > rows] += 1  # an even number of tiles keeps two cores equally busy
    down, across = (cut(n, -(-n // max(count, 1))) for n, count in zip((rows, columns), counts, strict=True))
    if len(down) * len(across) == 2 and rows * columns * depth < _BRIEF:
        # The caller takes the first tile, and has a start on a thread that must wake.
        down, across = (
            _lopsided(n) if len(parts) == 2 else parts for n, parts in ((rows, down), (columns, across))
        )
    return list(itertools.product(down, across))


def _lopsided(length: int) -> list[slice]:
    return [slice(0, length * 9 // 16), slice(length * 9 // 16, length)]
