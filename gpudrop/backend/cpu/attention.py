"""Attention in tiles, with an online softmax: no length-by-length matrix is ever whole."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from gpudrop.backend.cpu.dropout import attention_multiplier
from gpudrop.backend.cpu.matmul import Tile, multiply
from gpudrop.backend.cpu.precision import widen, workspace
from gpudrop.backend.cpu.softmax import OnlineSoftmax, masked, probabilities
from gpudrop.backend.cpu.threads import cut, piece_size, spread
from gpudrop.backend.dtypes import DType, HostArray
from gpudrop.backend.ops import Heads, Mask, Scoring

_QUERY_TILE = 128
_KEY_TILE = 512

Piece = tuple[slice, slice, slice]  # of the rows, the key heads, and the heads that share one


def attention(
    qkv: HostArray,
    starts: HostArray,
    ends: HostArray,
    out: HostArray,
    lse: HostArray,
    heads: Heads,
    scoring: Scoring,
    cursor: HostArray | None,
    mask: Mask | None,
) -> None:
    operands, outputs, logs = _split(qkv, heads), _by_head(out, heads), _by_group(lse, heads)
    multiplier = _multiplier(lse, heads, cursor, mask)

    def work(piece: Piece) -> None:
        q, k, v = _of_piece(operands, piece)
        for queries in cut(qkv.shape[1], _QUERY_TILE):
            asking = _turned(q[..., queries, :], scoring.factor(heads))
            softmax, mixed = OnlineSoftmax(q[..., queries, 0].shape, q.dtype), None
            for keys, bias in _key_tiles(starts[piece[0]], ends[piece[0]], queries, scoring, q.dtype):
                block = (k[..., keys, :] @ asking).mT
                correction = softmax.step(block, bias=bias)
                if multiplier:
                    block *= multiplier(piece, queries, keys)
                part = block @ v[..., keys, :]
                mixed = part if mixed is None else mixed * correction + part
            assert mixed is not None
            outputs[piece][..., queries, :] = np.multiply(mixed, softmax.reciprocal(), out=mixed)
            logs[piece][..., queries] = softmax.log_sum_exp()[..., 0]

    spread(work, _pieces(_cuts(qkv, heads)))


def attention_backward(
    dout: HostArray,
    qkv: HostArray,
    out: HostArray,
    lse: HostArray,
    starts: HostArray,
    ends: HostArray,
    dqkv: HostArray,
    heads: Heads,
    scoring: Scoring,
    cursor: HostArray | None,
    mask: Mask | None,
) -> None:
    operands, (dqueries, *dkeys_and_values), cuts = _split(qkv, heads), _split(dqkv, heads), _cuts(qkv, heads)
    upstreams, outputs, logs = _by_head(dout, heads), _by_head(out, heads), _by_group(lse, heads)
    multiplier = _multiplier(lse, heads, cursor, mask)
    scale, parted = scoring.factor(heads), len(cuts[2]) > 1
    # Pieces that share a key head each have their own share of dK and dV, and never write the same element.
    shares = [
        np.empty((len(cuts[2]), *grad.shape), lse.dtype) if parted else grad[None]
        for grad in dkeys_and_values
    ]

    def work(piece: Piece) -> None:
        (q, k, v), upstream = _of_piece(operands, piece), widen(upstreams[piece])
        delta = np.vecdot(upstream, widen(outputs[piece]))[..., None] * scale
        its_shares = [share[cuts[2].index(piece[2])][piece[:2]] for share in shares]
        grouped = q.shape[2] > 1
        dq = workspace(dqueries[piece])
        dk, dv = (np.empty(q.shape, q.dtype) if grouped else workspace(share) for share in its_shares)
        written = 0
        for queries in cut(qkv.shape[1], _QUERY_TILE):
            asking, sent = _turned(q[..., queries, :], scale), _turned(upstream[..., queries, :], scale)
            # The first tile of queries writes the gradients of its keys. Later ones add, to those or to zeros.
            fresh = slice(written, written := _keys_in_reach(ends[piece[0]], queries, scoring).stop)
            if later := queries.start > 0:
                dk[..., fresh, :] = dv[..., fresh, :] = 0
            for index, (keys, bias) in enumerate(
                _key_tiles(starts[piece[0]], ends[piece[0]], queries, scoring, q.dtype)
            ):
                p = (k[..., keys, :] @ asking).mT
                probabilities(p, logs[piece][..., queries, None], bias=bias)
                dropped, ds = p, (v[..., keys, :] @ sent).mT
                if multiplier:
                    dropped = multiplier(piece, queries, keys)
                    ds *= dropped
                    dropped *= p
                multiply(Tile(dropped.mT, upstream[..., queries, :], dv[..., keys, :], add=later))
                ds -= delta[..., queries, :]
                ds *= p
                multiply(Tile(ds, k[..., keys, :], dq[..., queries, :], add=index > 0))
                multiply(Tile(ds.mT, q[..., queries, :], dk[..., keys, :], add=later))
        dqueries[piece] = dq
        for share, grad in zip(its_shares, (dk, dv), strict=True):
            share[...] = grad.sum(axis=2, keepdims=True) if grouped else grad

    spread(work, _pieces(cuts))
    if parted:
        for share, grad in zip(shares, dkeys_and_values, strict=True):
            grad[...] = share.sum(axis=0)


def _multiplier(
    lse: HostArray, heads: Heads, cursor: HostArray | None, mask: Mask | None
) -> Callable[[Piece, slice, slice], HostArray] | None:
    """What gives dropout's mask for some queries and keys of a piece, if there is one."""
    if cursor is None or mask is None:
        return None
    rows, _, length = lse.shape
    matrices = _by_group(np.arange(rows * heads.query, dtype=np.uint64).reshape(rows, -1), heads)
    return lambda piece, queries, keys: attention_multiplier(
        cursor, mask, matrices[piece], length, queries, keys, lse.dtype
    )


def _by_group(x: HostArray, heads: Heads) -> HostArray:
    """`[rows, heads, ...]` as `[rows, key heads, heads that share one, ...]`."""
    return x.reshape(len(x), heads.kv, -1, *x.shape[2:])


def _by_head(x: HostArray, heads: Heads) -> HostArray:
    """A view of `[rows, length, heads * size]`, by group and then `[length, size]`."""
    return _by_group(x.reshape(*x.shape[:2], -1, heads.size).swapaxes(1, 2), heads)


def _split(qkv: HostArray, heads: Heads) -> list[HostArray]:
    keys, values = heads.query * heads.size, (heads.query + heads.kv) * heads.size
    return [_by_head(part, heads) for part in (qkv[..., :keys], qkv[..., keys:values], qkv[..., values:])]


def _of_piece(operands: list[HostArray], piece: Piece) -> tuple[HostArray, HostArray, HostArray]:
    q, k, v = operands
    return widen(q[piece]), widen(k[piece[:2]]), widen(v[piece[:2]])


def _turned(queries: HostArray, scale: float) -> HostArray:
    """Scores are `(keys @ turned).mT`, key by key: NumPy reduces across memory far faster than along short rows."""
    turned: HostArray = np.multiply(queries.mT, scale, order="C")
    return turned


def _cuts(qkv: HostArray, heads: Heads) -> tuple[Sequence[slice], Sequence[slice], Sequence[slice]]:
    """A piece takes as many heads, and then rows, as keep its tiles in the cache."""
    batch, length, _ = qkv.shape
    tile = min(length, _QUERY_TILE) * min(length, _KEY_TILE)
    room = piece_size(batch * heads.query * tile) // tile
    group = heads.query // heads.kv
    return cut(batch, room // heads.query), cut(heads.kv, room // group), cut(group, room)


def _pieces(cuts: tuple[Sequence[slice], Sequence[slice], Sequence[slice]]) -> list[Piece]:
    """The largest first, so that threads finish together."""
    return sorted(itertools.product(*cuts), key=lambda piece: -math.prod(s.stop - s.start for s in piece))


def _keys_in_reach(ends: HostArray, queries: slice, scoring: Scoring) -> slice:
    """From the first query's window to the last key that any of them sees, and at least their own keys."""
    behind, ahead = scoring.reach(ends.shape[1])
    stop = min(queries.stop + ahead, int(ends[:, queries.stop - 1].max()))
    return slice(max(queries.start - behind, 0), max(stop, queries.stop))


def _key_tiles(
    starts: HostArray, ends: HostArray, queries: slice, scoring: Scoring, dtype: DType
) -> Iterator[tuple[slice, HostArray | None]]:
    """The tiles of keys that these queries may see, and at least one, each with its bias if it hides any cell."""
    (behind, ahead), reach = scoring.reach(ends.shape[1]), _keys_in_reach(ends, queries, scoring)
    first, last = starts[:, None, None, None, queries], ends[:, None, None, None, queries] - 1
    earliest, latest = int(first[..., 0].min()), int(first[..., -1].max())
    for tile in cut(reach.stop - reach.start, _KEY_TILE):
        keys = slice(reach.start + tile.start, reach.start + tile.stop)
        if keys.stop <= min(earliest, queries.stop - 1):
            continue
        # Of a key from a query, over the tile.
        lowest, highest = keys.start - (queries.stop - 1), keys.stop - 1 - queries.start
        bias = None
        if lowest < -behind or highest > ahead:
            shape, shift = (keys.stop - keys.start, queries.stop - queries.start), queries.start - keys.start
            bias = _band_bias(*shape, shift + max(lowest, -behind), shift + min(highest, ahead), dtype)
        # With nothing ahead, the band already hides the later documents.
        if latest > keys.start or (ahead and last.min() < keys.stop - 1):
            index = np.arange(keys.start, keys.stop, dtype=first.dtype)[:, None]
            outside = (index < first) | (index > last) if ahead else index < first
            bias = np.where(outside.mT, masked(dtype), dtype.type(0) if bias is None else bias)
        yield keys, bias


@lru_cache(maxsize=32)
def _band_bias(keys: int, queries: int, low: int, high: int, dtype: DType) -> HostArray:
    """Query `i` of a tile sees its keys `i + low` to `i + high`. It has the layout of `_turned`."""
    distance = np.arange(keys)[:, None] - np.arange(queries)
    bias: HostArray = np.multiply((distance < low) | (distance > high), masked(dtype), dtype=dtype).T
    return bias
