"""Frozen matrices in NF4 and in int8.

NF4 goes back to floats a piece of the rows at a time. Int8's products have a card's bits: they are whole numbers,
multiplied by BLAS as floats in stretches that keep them exact. Activations are turned to `[width, tokens]` meanwhile,
so that each step of the rotation adds whole rows.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np

from gpudrop.backend.cpu.threads import cut, piece_size, spread
from gpudrop.backend.dtypes import FLOAT64, HostArray, wide, widen
from gpudrop.backend.ops import INT8_BLOCK, INT8_MOST, NF4_BLOCK, NF4_NESTED, Halves

LEAST_PEAK = 1e-30  # so that a row of zeros can be divided by its own
_EXACT_TERMS = 2**24 // INT8_MOST**2  # whose sum float32 holds in any order
_TOKENS, _ELEMENTS = 512, 2**17  # of a tile, which stays in cache with its twin


def dequantize(
    codes: HostArray,
    maxima: HostArray,
    nested: HostArray | None,
    tables: HostArray,
    out: HostArray,
    halves: Halves,
) -> None:
    _each_nf4_piece(out.__setitem__, codes, maxima, nested, tables, out.shape, halves)


def nf4_matmul(
    x: HostArray,
    codes: HostArray,
    maxima: HostArray,
    nested: HostArray | None,
    tables: HostArray,
    out: HostArray,
    columns: range,
    halves: Halves,
    add: bool,
) -> None:
    inputs, part = widen(x), out[:, columns.start : columns.stop]

    def multiply(rows: HostArray | slice, values: HostArray) -> None:
        product = (widen(values.astype(x.dtype, copy=False)) @ inputs.T).T
        part[:, rows] = product + part[:, rows] if add else product

    _each_nf4_piece(multiply, codes, maxima, nested, tables, (len(columns), x.shape[1]), halves)


def _each_nf4_piece(
    use: Callable[[HostArray | slice, HostArray], None],
    codes: HostArray,
    maxima: HostArray,
    nested: HostArray | None,
    tables: HostArray,
    shape: tuple[int, ...],
    halves: Halves,
) -> None:
    """`use` is told which of our rows a piece is, and its values in float32."""
    (rows, width), levels = shape, tables[NF4_NESTED:-1]
    scales = maxima if nested is None else plain_maxima(maxima, nested, tables)
    # Each pair of levels, by its byte.
    pairs = np.stack(np.meshgrid(levels, levels, indexing="ij"), axis=-1).view(np.uint64).ravel()
    run = math.lcm(halves.head_size, NF4_BLOCK // math.gcd(width, NF4_BLOCK))  # whole heads and whole blocks
    places = halves.stored_rows(rows)

    def work(runs: slice) -> None:
        first, end = runs.start * run, min(runs.stop * run, rows)
        its_scales = scales[first * width // NF4_BLOCK : -(-end * width // NF4_BLOCK)]
        its_codes = codes[first * width // 2 : -(-end * width // 2)]
        values = np.zeros((len(its_scales), NF4_BLOCK), np.float32)
        pairs.take(its_codes, out=values.reshape(-1).view(np.uint64)[: len(its_codes)], mode="wrap")
        values *= its_scales[:, None]
        piece = values.ravel()[: (end - first) * width].reshape(-1, width)
        use(places[first:end] if halves.turned else slice(first, end), piece)

    spread(work, cut(-(-rows // run), piece_size(rows * width) // (run * width)))


def plain_maxima(maxima: HostArray, nested: HostArray, tables: HostArray) -> HostArray:
    decoded: HostArray = tables[maxima] * np.repeat(nested, NF4_NESTED)[: len(maxima)] + tables[-1]
    return decoded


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
