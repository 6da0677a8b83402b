"""Row lookup, and its gradient added up one id at a time."""

import numpy as np

from gpudrop.backend.dtypes import HostArray


def embedding(table: HostArray, ids: HostArray, out: HostArray) -> None:
    out[...] = table[ids]


def embedding_backward(
    dout: HostArray, ids: HostArray, order: HostArray, bucket_ends: HostArray, dtable: HostArray
) -> None:
    firsts = np.flatnonzero(bucket_ends)
    dtable[ids[order[firsts]]] += np.add.reduceat(dout[order], firsts, axis=0)
