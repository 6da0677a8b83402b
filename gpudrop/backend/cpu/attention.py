"""Causal attention in tiles, with an online softmax: no length-by-length matrix is ever whole."""

import itertools
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.softmax import OnlineSoftmax, masked, probabilities
from gpudrop.backend.cpu.threads import PIECE_ELEMENTS, cut, spread
from gpudrop.backend.dtypes import DType, HostArray
from gpudrop.backend.ops import Heads

_QUERY_TILE = 128
_KEY_TILE = 512


def attention(qkv: HostArray, starts: HostArray, out: HostArray, lse: HostArray, heads: Heads) -> None:
    outputs = _by_head(out, heads)

    def work(piece: tuple[slice, int]) -> None:
        rows, head = piece
        q, k, v = _operands(qkv[rows], head, heads)
        for queries in cut(q.shape[1], _QUERY_TILE):
            softmax = OnlineSoftmax(q[:, queries].shape[:-1], q.dtype)
            mixed = np.zeros(q[:, queries].shape, q.dtype)
            for keys, bias in _key_tiles(starts[rows], queries, q.dtype):
                block = _pairwise(q[:, queries], k[:, keys])
                mixed *= softmax.step(block, bias=bias)
                mixed += block @ v[:, keys]
            outputs[rows, queries, head] = mixed * softmax.reciprocal()
            lse[rows, head, queries] = softmax.log_sum_exp()[..., 0]

    spread(work, _pieces(qkv, heads))


def attention_backward(
    dout: HostArray,
    qkv: HostArray,
    out: HostArray,
    lse: HostArray,
    starts: HostArray,
    ends: HostArray,
    dqkv: HostArray,
    heads: Heads,
) -> None:
    batch, length, _ = qkv.shape
    grads = _by_head(dqkv, heads)
    # Each query head has its own share of dK and dV, so that pieces never write the same element.
    shares = np.zeros((2, heads.query, batch, length, heads.size), lse.dtype)

    def work(piece: tuple[slice, int]) -> None:
        rows, head = piece
        q, k, v = _operands(qkv[rows], head, heads)
        dk, dv = shares[:, head, rows]
        upstream = np.ascontiguousarray(_by_head(dout, heads)[rows, :, head], q.dtype)
        delta = np.vecdot(upstream, widen(_by_head(out, heads)[rows, :, head]))
        for queries in cut(length, _QUERY_TILE):
            dq = np.zeros(q[:, queries].shape, q.dtype)
            for keys, bias in _key_tiles(starts[rows], queries, q.dtype):
                p = _pairwise(q[:, queries], k[:, keys])
                probabilities(p, lse[rows, head, queries, None], bias=bias)
                dv[:, keys] += p.mT @ upstream[:, queries]
                ds = _pairwise(upstream[:, queries], v[:, keys])
                ds -= delta[:, queries, None]
                ds *= p
                dq += ds @ k[:, keys]
                dk[:, keys] += ds.mT @ q[:, queries]
            grads[rows, queries, head] = dq * heads.size**-0.5

    spread(work, _pieces(qkv, heads))
    by_group = shares.reshape(2 * heads.kv, -1, batch, length, heads.size)
    summed = by_group.sum(axis=1) if heads.query > heads.kv else by_group[:, 0]
    grads[:, :, heads.query :] = summed.transpose(1, 2, 0, 3)


def _by_head(x: HostArray, heads: Heads) -> HostArray:
    return x.reshape(*x.shape[:2], -1, heads.size)


def _operands(qkv: HostArray, head: int, heads: Heads) -> tuple[HostArray, HostArray, HostArray]:
    """One head's queries (already scaled), keys and values, each `[rows, length, size]`."""
    split = _by_head(qkv, heads)
    key = heads.query + head // (heads.query // heads.kv)
    q, k, v = (widen(split[:, :, index]) for index in (head, key, key + heads.kv))
    return q * heads.size**-0.5, np.ascontiguousarray(k), np.ascontiguousarray(v)


def _pairwise(queries: HostArray, keys: HostArray) -> HostArray:
    """`queries @ keys.T`, stored key by key: NumPy reduces across memory far faster than along short rows."""
    product: HostArray = (keys @ queries.mT).mT
    return product


def _pieces(qkv: HostArray, heads: Heads) -> list[tuple[slice, int]]:
    batch, length, _ = qkv.shape
    tile = min(length, _QUERY_TILE) * min(length, _KEY_TILE)
    return list(itertools.product(cut(batch, PIECE_ELEMENTS // tile), range(heads.query)))


def _key_tiles(starts: HostArray, queries: slice, dtype: DType) -> Iterator[tuple[slice, HostArray | None]]:
    """The tiles of keys that these queries may see, each with its bias if it hides any cell."""
    first = starts[:, queries]
    earliest, latest = int(first[:, 0].min()), int(first[:, -1].max())
    for keys in cut(queries.stop, _KEY_TILE):
        if keys.stop <= earliest:
            continue
        bias = None
        if keys.stop > queries.start + 1:
            bias = _causal_bias(
                queries.stop - queries.start, keys.stop - keys.start, queries.start - keys.start, dtype
            )
        if latest > keys.start:
            before = np.arange(keys.start, keys.stop, dtype=first.dtype)[:, None] < first[:, None, :]
            bias = np.where(before.mT, masked(dtype), dtype.type(0) if bias is None else bias)
        yield keys, bias


@lru_cache(maxsize=32)
def _causal_bias(queries: int, keys: int, ahead: int, dtype: DType) -> HostArray:
    """For a tile whose first query is `ahead` of its first key, in the layout of `_pairwise`."""
    later = np.arange(keys)[:, None] > np.arange(ahead, ahead + queries)
    bias: HostArray = np.multiply(later, masked(dtype), dtype=dtype).T
    return bias
