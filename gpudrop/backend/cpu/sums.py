"""Sums along an axis."""

import numpy as np

from gpudrop.backend.dtypes import HostArray, widen


def sum_middle(x: HostArray, out: HostArray) -> None:
    outer, _, inner = x.shape
    np.sum(widen(x), axis=1, out=out.reshape(outer, inner))


def document_sums(x: HostArray, starts: HostArray, ends: HostArray, out: HostArray) -> None:
    out[...] = 0
    for row, start in np.argwhere(starts == np.arange(x.shape[1])):
        document = row, slice(start, ends[row, start])
        out[document] = x[document].sum()


def bias_backward(dy: HostArray, dbias: HostArray, add: bool) -> None:
    add_up(widen(dy), dbias, add)


def add_up(rows: HostArray, total: HostArray | None, add: bool) -> None:
    """Sum all but the last axis into the `total`, if there is one."""
    if total is not None:
        total[...] = (total if add else 0) + rows.sum(axis=tuple(range(rows.ndim - 1)))
