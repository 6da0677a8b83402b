"""Rotary positions, alone or in one pass with the bias and the norms of the heads."""

import numpy as np

from gpudrop.backend.cpu.sums import add_up
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray, wide, widen, workspace
from gpudrop.backend.ops import Heads


def rope(
    x: HostArray, positions: HostArray, cos_sin: HostArray, out: HostArray, rotated: int, inverse: bool
) -> None:
    """An adjacent pair is a complex number, and a rotation is a product."""
    pair = np.result_type(cos_sin.dtype, np.complex64)
    head = np.dtype((np.void, cos_sin.shape[1] * cos_sin.itemsize))  # as one element, it is repeated faster

    def work(rows: slice) -> None:
        turn, result = cos_sin.view(pair).take(positions[rows], axis=0), workspace(out[rows])
        # Whole rows are one long inner loop, which is faster even though the values must then be put back.
        result.view(head)[...] = (turn.conj() if inverse else turn).view(head)
        pairs = result.view(pair)
        pairs *= widen(x[rows]).view(pair)
        out[rows] = result
        out[rows, rotated:] = x[rows, rotated:]

    spread(work, row_pieces(x.shape))


def qkv(
    x: HostArray,
    out: HostArray,
    heads: Heads,
    positions: HostArray | None,
    cos_sin: HostArray | None,
    bias: HostArray | None,
    query_gain: HostArray | None,
    key_gain: HostArray | None,
    eps: float,
    value_norm: bool,
) -> None:
    gains = _gains(heads, query_gain, key_gain, value_norm)

    def work(rows: slice) -> None:
        values, by_head = _copied(x[rows], heads, bias)
        if gains is not None:
            normed = by_head[:, : len(gains)]
            normed *= _rstd(normed, eps)
            normed *= gains
        if cos_sin is not None and positions is not None:
            _pairs(by_head)[:, : heads.query + heads.kv] *= _pairs(cos_sin)[positions[rows], None]
        out[rows] = values

    spread(work, row_pieces(x.shape))


def qkv_backward(
    dout: HostArray,
    dx: HostArray,
    heads: Heads,
    positions: HostArray | None,
    cos_sin: HostArray | None,
    bias: HostArray | None,
    query_gain: HostArray | None,
    key_gain: HostArray | None,
    eps: float,
    value_norm: bool,
    x: HostArray | None,
    dbias: HostArray | None,
    dquery_gain: HostArray | None,
    dkey_gain: HostArray | None,
    add: bool,
) -> None:
    gains, pieces = _gains(heads, query_gain, key_gain, value_norm), row_pieces(dout.shape)
    dbiases = np.empty((len(pieces), dout.shape[1]), wide(dout.dtype))
    dgains = np.empty((len(pieces), 0 if gains is None else len(gains), heads.size), dbiases.dtype)

    def work(index: int) -> None:
        whole, grad = _copied(dout[rows := pieces[index]], heads, None)
        if cos_sin is not None and positions is not None:
            _pairs(grad)[:, : heads.query + heads.kv] *= _pairs(cos_sin)[positions[rows], None].conj()
        if gains is not None and x is not None:
            _, normed = _copied(x[rows], heads, bias)
            normed, grad = normed[:, : len(gains)], grad[:, : len(gains)]
            normed *= (rstd := _rstd(normed, eps))
            np.einsum("rhi,rhi->hi", grad, normed, out=dgains[index])
            grad *= gains
            normed *= np.vecdot(grad, normed)[..., None] / heads.size
            grad -= normed
            grad *= rstd
        if dbias is not None:
            whole.sum(axis=0, out=dbiases[index])
        dx[rows] = whole

    spread(work, range(len(pieces)))
    add_up(dbiases, dbias, add)
    add_up(dgains[:, : heads.query], dquery_gain, add)
    add_up(dgains[:, heads.query : heads.query + heads.kv], dkey_gain, add)


def _copied(rows: HostArray, heads: Heads, bias: HostArray | None) -> tuple[HostArray, HostArray]:
    """The rows, wide, and a view of them as `[rows, head, size]`."""
    values = rows.astype(wide(rows.dtype))
    if bias is not None:
        values += bias
    return values, values.reshape(len(values), -1, heads.size)


def _gains(
    heads: Heads, query_gain: HostArray | None, key_gain: HostArray | None, value_norm: bool
) -> HostArray | None:
    """A row for each head that has a norm."""
    if query_gain is None:
        return None
    ones = np.ones_like(query_gain)
    gains = query_gain, ones if key_gain is None else key_gain, ones
    return np.repeat(gains, [heads.query, heads.kv, heads.kv * value_norm], axis=0)


def _rstd(values: HostArray, eps: float) -> HostArray:
    rstd: HostArray = 1 / np.sqrt(np.vecdot(values, values)[..., None] / values.shape[-1] + eps)
    return rstd


def _pairs(values: HostArray) -> HostArray:
    return values.view(np.result_type(values.dtype, np.complex64))
