"""Norms of rows, each in one pass with what goes with it: dropout and the residual add, or a gate."""

import numpy as np

from gpudrop.backend.cpu.dropout import dropped, flag_nonfinite
from gpudrop.backend.cpu.elementwise import sigmoid
from gpudrop.backend.cpu.sums import add_up, bias_backward
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray, widen, workspace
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
    mean: HostArray | None,
    bias: HostArray | None,
    branch_bias: HostArray | None,
) -> None:
    width = x.shape[1]

    def work(rows: slice) -> None:
        summed = widen(x[rows])
        if branch is not None and total is not None:
            added = branch[rows]
            if branch_bias is not None:
                added = (widen(added) + branch_bias).astype(branch.dtype, copy=False)
            if cursor is not None and mask is not None:
                added = dropped(added, cursor, mask, rows.start * width)
                if flag is not None:
                    flag_nonfinite(added, flag)
            summed = np.add(summed, widen(added), out=total[rows])
        if mean is not None:
            mean[rows] = summed.mean(axis=1)
            summed = summed - mean[rows, None]
        rstd[rows] = 1 / np.sqrt(np.vecdot(summed, summed) / width + eps)
        scales = workspace(y[rows])
        _outer(rstd[rows], gain, scales)
        scales *= summed
        y[rows] = scales if bias is None else np.add(scales, bias, out=scales)

    spread(work, row_pieces(x.shape))


def _outer(column: HostArray, row: HostArray, out: HostArray) -> None:
    """`dot` is faster than broadcasting. But if one side is a lone zero, it skips the other, NaNs and all."""
    product = np.dot if (column.size == 1) == (row.size == 1) else np.matmul
    product(column[:, None], row[None], out=out)


def rmsnorm_backward(
    dy: HostArray,
    total: HostArray,
    gain: HostArray,
    rstd: HostArray,
    dx: HostArray,
    dgain: HostArray | None,
    dtotal: HostArray | None,
    dbranch: HostArray | None,
    cursor: HostArray | None,
    mask: Mask | None,
    add: bool,
    mean: HostArray | None,
    dbias: HostArray | None,
    dbranch_bias: HostArray | None,
) -> None:
    width = total.shape[1]
    pieces = row_pieces(total.shape)
    partial_dgains = np.empty((len(pieces), width), gain.dtype)

    def work(index: int) -> None:
        rows = pieces[index]
        upstream, scale = widen(dy[rows]), rstd[rows]
        centred = widen(total[rows]) if mean is None else widen(total[rows]) - mean[rows, None]
        term = upstream * centred
        np.matmul(scale, term, out=partial_dgains[index])
        along = term @ gain * scale * scale * (scale / width)  # how much of the gradient only rescales a row
        grad = workspace(dx[rows])
        _outer(scale, gain, grad)
        grad *= upstream
        if mean is not None:
            grad -= grad.mean(axis=1, keepdims=True)
        grad -= np.multiply(centred, along[:, None], out=term)
        if dtotal is not None:
            grad += dtotal[rows]
        dx[rows] = grad
        if dbranch is not None:
            dbranch[rows] = grad
            if cursor is not None and mask is not None:
                dbranch[rows] = dropped(dbranch[rows], cursor, mask, rows.start * width)

    spread(work, range(len(pieces)))
    add_up(partial_dgains, dgain, add)
    if dbias is not None:
        bias_backward(dy, dbias, add)
    if dbranch is not None and dbranch_bias is not None:
        bias_backward(dbranch, dbranch_bias, add)


def gated_norm(x: HostArray, gate: HostArray, gain: HostArray, y: HostArray, eps: float) -> None:
    def work(rows: slice) -> None:
        values, logit = widen(x[rows]), widen(gate[rows])
        result = sigmoid(logit)
        for factor in (logit, values, gain, 1 / np.sqrt(_mean_product(values, values) + eps)):
            result *= factor
        y[rows] = result

    spread(work, row_pieces(x.shape))


def gated_norm_backward(
    dy: HostArray,
    x: HostArray,
    gate: HostArray,
    gain: HostArray,
    dx: HostArray,
    dgate: HostArray,
    eps: float,
    dgain: HostArray | None,
    add: bool,
) -> None:
    pieces = row_pieces(x.shape)
    dgains = np.empty((len(pieces), len(gain)), gain.dtype)

    def work(index: int) -> None:
        rows = pieces[index]
        values, logit = widen(x[rows]), widen(gate[rows])
        inverse = 1 / np.sqrt(_mean_product(values, values) + eps)
        normed, opening = values * inverse, sigmoid(logit)
        through = opening * widen(dy[rows])
        dgate[rows] = (1 + logit * (1 - opening)) * through * normed * gain
        through *= logit
        dgains[index] = np.einsum("ij,ij->j", through, normed)
        through *= gain
        through -= normed * _mean_product(through, normed)
        dx[rows] = through * inverse

    spread(work, range(len(pieces)))
    add_up(dgains, dgain, add)


def _mean_product(a: HostArray, b: HostArray) -> HostArray:
    return np.asarray(np.einsum("ij,ij->i", a, b)[:, None] / a.shape[1])
