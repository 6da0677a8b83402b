"""Dropout, residual add and RMS norm in one pass over each piece of the rows."""

import numpy as np

from gpudrop.backend.cpu.dropout import dropped, flag_nonfinite
from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import Mask


def rmsnorm(
    x: HostArray,
    gain: HostArray,
    y: HostArray,
    rstd: HostArray,
    eps: float,
    branch: HostArray | None,
    total: HostArray | None,
    cursor: HostArray | None,
    mask: Mask | None,
    flag: HostArray | None,
) -> None:
    width = x.shape[1]

    def work(rows: slice) -> None:
        summed = x[rows]
        if branch is not None and total is not None:
            added = branch[rows]
            if cursor is not None and mask is not None:
                added = dropped(added, cursor, mask, rows.start * width)
                if flag is not None:
                    flag_nonfinite(added, flag)
            summed = np.add(summed, widen(added), out=total[rows])
        rstd[rows] = 1 / np.sqrt(np.vecdot(summed, summed) / width + eps)
        np.multiply(summed * rstd[rows, None], gain, out=y[rows], casting="unsafe")

    spread(work, row_pieces(x.shape))


def rmsnorm_backward(
    dy: HostArray,
    total: HostArray,
    gain: HostArray,
    rstd: HostArray,
    dx: HostArray,
    dgain: HostArray,
    dtotal: HostArray | None,
    dbranch: HostArray | None,
    cursor: HostArray | None,
    mask: Mask | None,
) -> None:
    width = total.shape[1]
    pieces = row_pieces(total.shape)
    partial_dgains = np.empty((len(pieces), width), dgain.dtype)

    def work(index: int) -> None:
        rows = pieces[index]
        upstream, scale = widen(dy[rows]), rstd[rows, None]
        normed = total[rows] * scale
        np.einsum("ij,ij->j", upstream, normed, out=partial_dgains[index])
        grad = np.multiply(upstream, gain, out=dx[rows])
        normed *= np.vecdot(grad, normed)[:, None] / width
        grad -= normed
        grad *= scale
        if dtotal is not None:
            grad += dtotal[rows]
        if dbranch is not None:
            dbranch[rows] = grad
            if cursor is not None and mask is not None:
                dbranch[rows] = dropped(dbranch[rows], cursor, mask, rows.start * width)

    spread(work, range(len(pieces)))
    dgain += partial_dgains.sum(axis=0)
