"""Int8 products with a card's bits: whole numbers, multiplied by BLAS as floats in stretches that keep them exact.

Activations are turned to `[width, tokens]` meanwhile, so that each step of the rotation adds whole rows.
"""

import itertools

import numpy as np

from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import cut, spread
from gpudrop.backend.dtypes import FLOAT64, HostArray, wide
from gpudrop.backend.ops import INT8_BLOCK, INT8_MOST

LEAST_PEAK = 1e-30  # so that a row of zeros can be divided by its own
_EXACT_TERMS = 2**24 // INT8_MOST**2  # whose sum float32 holds in any order
_TOKENS, _ELEMENTS = 512, 2**17  # of a tile, which stays in cache with its twin


def int8_matmul(
    x: HostArray,
    codes: HostArray,
    factors: HostArray,
    out: HostArray,
    low: HostArray | None,
    b: HostArray | None,
    scales: HostArray | None,
) -> None:
    term = None
    if low is not None and b is not None and scales is not None:
        diagonal = (widen(b)[:, None] * scales).astype(b.dtype, copy=False)
        term = widen(diagonal).reshape(len(b), -1), widen(low)
    _product(*rounded(x, None), codes, factors, out, term, add=False)


def int8_matmul_backward(
    dy: HostArray,
    codes: HostArray,
    factors: HostArray,
    dx: HostArray,
    dlow: HostArray | None,
    a: HostArray | None,
    add: bool,
) -> None:
    term = None
    if dlow is not None and a is not None:
        term = widen(a).T, widen(dlow)
    _product(*rounded(dy, factors), codes.T, None, dx, term, add=add)


def rotate(x: HostArray) -> None:
    """Multiply each block of rows by Hadamard's matrix of ±1, in place. Its rows must be contiguous."""
    source, target = x, np.empty(x.shape, x.dtype)
    for level in range(INT8_BLOCK.bit_length() - 1):  # an even number, so the last writes to `x`
        shape = -1, 2, 2**level, x.shape[1]
        pairs, results = source.reshape(shape), target.reshape(shape)
        np.add(pairs[:, 0], pairs[:, 1], out=results[:, 0])
        np.subtract(pairs[:, 0], pairs[:, 1], out=results[:, 1])
        source, target = target, source


def rounded(x: HostArray, factors: HostArray | None) -> tuple[HostArray, HostArray]:
    """The codes of each rotated row, as a column of floats, and its step."""
    tokens, width = x.shape
    count = -(-width // INT8_BLOCK)
    codes, peaks = (
        np.empty((count * INT8_BLOCK, tokens), wide(x.dtype)),
        np.zeros((count, tokens), wide(x.dtype)),
    )
    tiles = _tiles(*codes.shape)

    def turn(tile: tuple[slice, slice]) -> None:
        columns, rows = tile
        own, given = codes[tile], x[rows, columns].T
        own[: len(given)], own[len(given) :] = given, 0
        rotate(own)
        if factors is not None:
            own *= factors[columns, None]
        peaks[columns.start // INT8_BLOCK, rows] = np.maximum(own.max(axis=0), -own.min(axis=0))

    def round_(tile: tuple[slice, slice]) -> None:
        own = codes[tile]
        own *= inverse[tile[1]]
        np.rint(own, out=own)

    spread(turn, tiles)
    peak = peaks.max(axis=0, initial=LEAST_PEAK)
    inverse = INT8_MOST / peak
    spread(round_, tiles)
    return codes, peak / (INT8_MOST * INT8_BLOCK)


def _product(
    codes: HostArray,
    steps: HostArray,
    matrix: HostArray,
    factors: HostArray | None,
    out: HostArray,
    term: tuple[HostArray, HostArray] | None,
    *,
    add: bool,
) -> None:
    """The `term` is the adapters': two matrices whose product is `[width, tokens]`."""

    def work(tile: tuple[slice, slice]) -> None:
        columns, rows = tile
        sums, target = _sums(matrix[columns], codes[:, rows]), out[rows, columns].T
        if factors is not None:
            sums *= factors[columns, None]
        rotate(sums)
        sums = sums[: len(target)]
        sums *= steps[rows]
        if term is not None:
            sums += term[0][columns] @ term[1][:, rows]
        if add:
            sums += target
        target[...] = sums

    spread(work, _tiles(len(matrix), len(out)))


def _sums(matrix: HostArray, codes: HostArray) -> HostArray:
    """`matrix @ codes`, exact but for one rounding at the end."""
    stretches = cut(len(codes), _EXACT_TERMS)
    parts = (matrix[:, some].astype(codes.dtype) @ codes[some] for some in stretches)
    total: HostArray = next(parts)
    if len(stretches) > 2:
        total = total.astype(FLOAT64)
    for part in parts:
        total += part
    return total.astype(codes.dtype, copy=False)


def _tiles(padded: int, tokens: int) -> list[tuple[slice, slice]]:
    """Whole blocks of columns, and some rows. There is work for two threads wherever there are two blocks."""
    count = padded // INT8_BLOCK
    most = min(_ELEMENTS // max(min(tokens, _TOKENS), 128) // INT8_BLOCK, -(-count // 2))
    columns = [slice(some.start * INT8_BLOCK, some.stop * INT8_BLOCK) for some in cut(count, most)]
    return list(itertools.product(columns, cut(tokens, _TOKENS)))
