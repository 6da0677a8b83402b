"""Row lookup, and its gradient added up one id at a time."""

import numpy as np

from gpudrop.backend.cpu.dropout import dropout
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import Mask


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
