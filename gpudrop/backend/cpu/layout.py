"""Ops that move elements: a table's rows, transposes, and copies between parts of arrays."""

import numpy as np

from gpudrop.backend.array import Shape
from gpudrop.backend.cpu.dropout import dropout
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import Mask, Slices


def embedding(
    table: HostArray,
    ids: HostArray,
    out: HostArray,
    cursor: HostArray | None,
    mask: Mask | None,
    flag: HostArray | None,
) -> None:
    out[...] = table[ids]
    if cursor is not None and mask is not None:
        dropout(out, out, cursor, mask, flag)


def embedding_backward(
    dout: HostArray,
    ids: HostArray,
    order: HostArray,
    bucket_ends: HostArray,
    dtable: HostArray,
    cursor: HostArray | None,
    mask: Mask | None,
) -> None:
    if cursor is not None and mask is not None:
        dropout(dout, dout := np.empty_like(dout), cursor, mask, None)
    firsts = np.flatnonzero(bucket_ends)
    dtable[ids[order[firsts]]] += np.add.reduceat(dout[order], firsts, axis=0)


def transpose(x: HostArray, out: HostArray) -> None:
    out[...] = x.T


def strided_copy(x: HostArray, out: HostArray, source: Slices, target: Slices, axes: Shape | None) -> None:
    part = x[source]
    out[target] = part if axes is None else part.transpose(axes)
