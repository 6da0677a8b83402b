"""NF4 codes back to a matrix, a piece of the rows at a time."""

import math
from collections.abc import Callable

import numpy as np

from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import cut, piece_size, spread
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import NF4_BLOCK, NF4_NESTED, Halves


def dequantize(
    codes: HostArray,
    maxima: HostArray,
    nested: HostArray | None,
    tables: HostArray,
    out: HostArray,
    halves: Halves,
) -> None:
    _each_piece(out.__setitem__, codes, maxima, nested, tables, out.shape, halves)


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

    _each_piece(multiply, codes, maxima, nested, tables, (len(columns), x.shape[1]), halves)


def _each_piece(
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
    pairs = (
        np.stack(np.meshgrid(levels, levels, indexing="ij"), axis=-1).view(np.uint64).ravel()
    )  # by their byte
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
