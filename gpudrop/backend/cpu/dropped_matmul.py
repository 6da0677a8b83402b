"""Adapters' first products under dropout, one adapter after another."""

import numpy as np

from gpudrop.backend.cpu.dropout import dropout
from gpudrop.backend.cpu.elementwise import binary
from gpudrop.backend.cpu.matmul import matmul
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import Mask, each_adapter


def dropped_matmul(
    x: HostArray,
    a: HostArray,
    low: HostArray,
    adapters: int,
    cursor: HostArray,
    mask: Mask,
    flag: HostArray | None,
    stride: int | None,
) -> None:
    dropped = np.empty_like(x)
    for rows, own in each_adapter(adapters, len(a) // adapters, mask, stride or x.size):
        dropout(x, dropped, cursor, own, flag)
        matmul(a[rows], dropped, low[rows], False, True, False)


def dropped_matmul_backward(
    dlow: HostArray,
    x: HostArray | None,
    a: HostArray,
    da: HostArray | None,
    dx: HostArray | None,
    adapters: int,
    cursor: HostArray,
    mask: Mask,
    add: bool,
    stride: int | None,
) -> None:
    spare = np.empty((dlow.shape[1], a.shape[1]), a.dtype)
    for rows, own in each_adapter(adapters, len(a) // adapters, mask, stride or spare.size):
        if x is not None and da is not None:
            dropout(x, spare, cursor, own, None)
            matmul(dlow[rows], spare, da[rows], False, False, add)
        if dx is not None:
            term = dx if rows.start == 0 else spare
            matmul(dlow[rows], a[rows], term, True, False, False)
            dropout(term, term, cursor, own, None)
            if term is not dx:
                binary(dx, term, dx, "add")
