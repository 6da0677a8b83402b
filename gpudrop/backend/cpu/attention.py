"""Attention in tiles, with an online softmax: no length-by-length matrix is ever whole.

The heads that share a key head are *joined*: their queries alternate along one axis, so they share each product.
A tile is `[row, key head, joined query, key]`. In memory it goes key by key, since NumPy reduces across memory far
faster than along short rows. Each NumPy call may have to wait for the interpreter's lock, so a tile takes few.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from gpudrop.backend.cpu.dropout import attention_multiplier
from gpudrop.backend.cpu.products import Tile, multiply
from gpudrop.backend.cpu.softmax import OnlineSoftmax, masked, probabilities
from gpudrop.backend.cpu.threads import cut, piece_size, spread
from gpudrop.backend.dtypes import DType, HostArray, wide, widen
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
        q, k, v = _of_piece(operands, piece, scoring.factor(heads))
        whole, mixed = OnlineSoftmax(q.shape[:-1], q.dtype), np.empty_like(q)
        group = _count(piece[2])
        for queries, joined in _query_tiles(qkv, heads, group):
            softmax = whole.part(joined)
            tiles = _key_tiles(starts[piece[0]], ends[piece[0]], queries, scoring, group, q.dtype)
            for index, (keys, bias) in enumerate(tiles):
                block = (k[:, :, keys] @ q[:, :, joined].mT).mT
                if index == 0:
                    softmax.begin(block, bias)
                else:
                    mixed[:, :, joined] *= softmax.step(block, bias=bias)
                if multiplier:
                    _apart(block, group)[...] *= multiplier(piece, queries, keys)
                multiply(Tile(block, v[:, :, keys], mixed[:, :, joined], add=index > 0))
        mixed *= whole.reciprocal()
        outputs[piece] = _apart(mixed, group)
        logs[piece] = _apart(whole.log_sum_exp(), group)[..., 0]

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
        (q, k, v), upstream = _of_piece(operands, piece, scale), widen(upstreams[piece])
        delta = _joined(np.vecdot(upstream, widen(outputs[piece]))[..., None])
        upstream, log_sums = _joined(upstream), _joined(logs[piece][..., None])
        dq, dk, dv = (np.empty(x.shape, x.dtype) for x in (q, k, v))
        group = _count(piece[2])
        for queries, joined in _query_tiles(qkv, heads, group):
            # The first tile of queries writes the gradients of its keys. Later ones add, to those or to zeros.
            later = queries.start > 0
            if not later:
                beyond = _keys_in_reach(ends[piece[0]], queries, scoring).stop
                dk[:, :, beyond:] = dv[:, :, beyond:] = 0
            tiles = _key_tiles(starts[piece[0]], ends[piece[0]], queries, scoring, group, q.dtype)
            for index, (keys, bias) in enumerate(tiles):
                p = (k[:, :, keys] @ q[:, :, joined].mT).mT
                probabilities(p, log_sums[:, :, joined], bias=bias)
                dropped, ds = p, (v[:, :, keys] @ upstream[:, :, joined].mT).mT
                if multiplier:
                    kept, dropped = multiplier(piece, queries, keys), np.empty_like(p)
                    _apart(ds, group)[...] *= kept
                    np.multiply(_apart(p, group), kept, out=_apart(dropped, group))
                multiply(Tile(dropped.mT, upstream[:, :, joined], dv[:, :, keys], add=later))
                ds -= delta[:, :, joined]
                ds *= p
                multiply(Tile(ds, k[:, :, keys], dq[:, :, joined], add=index > 0))
                multiply(Tile(ds.mT, q[:, :, joined], dk[:, :, keys], add=later))
        dq *= scale
        dqueries[piece] = _apart(dq, group)
        for share, grad in zip(shares, (dk, dv), strict=True):
            share[cuts[2].index(piece[2]), *piece[:2], 0] = grad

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


def _of_piece(
    operands: list[HostArray], piece: Piece, scale: float
) -> tuple[HostArray, HostArray, HostArray]:
    """Its queries, joined and scaled, and its keys and values. Each is `[rows, key heads, n, size]`."""
    q, k, v = operands
    scaled = np.array(q[piece].swapaxes(2, 3), wide(q.dtype), order="C")
    scaled *= scale
    return _joined(scaled.swapaxes(2, 3)), widen(k[*piece[:2], 0]), widen(v[*piece[:2], 0])


def _joined(x: HostArray) -> HostArray:
    """`[rows, key heads, group, queries, n]` as `[rows, key heads, queries x group, n]`."""
    return x.swapaxes(2, 3).reshape(*x.shape[:2], -1, x.shape[-1])


def _apart(x: HostArray, group: int) -> HostArray:
    """The reverse, as a view."""
    return x.reshape(*x.shape[:2], -1, group, x.shape[-1]).swapaxes(2, 3)


def _count(part: slice) -> int:
    return int(part.stop - part.start)


def _tile_height(heads: Heads) -> int:
    """Joined heads fill a product with fewer queries, and a lower tile has fewer cells that a causal mask hides."""
    return _QUERY_TILE if heads.query == heads.kv else _QUERY_TILE // 2


def _query_tiles(qkv: HostArray, heads: Heads, group: int) -> Iterator[tuple[slice, slice]]:
    """The queries of each, and where they lie once joined."""
    for queries in cut(qkv.shape[1], _tile_height(heads)):
        yield queries, slice(queries.start * group, queries.stop * group)


def _cuts(qkv: HostArray, heads: Heads) -> tuple[Sequence[slice], Sequence[slice], Sequence[slice]]:
    """A piece takes as many heads, and then rows, as keep its tiles in the cache."""
    batch, length, _ = qkv.shape
    tile = min(length, _tile_height(heads)) * min(length, _KEY_TILE)
    room = piece_size(batch * heads.query * tile) // tile
    group = heads.query // heads.kv
    return cut(batch, room // heads.query), cut(heads.kv, room // group), cut(group, room)


def _pieces(cuts: tuple[Sequence[slice], Sequence[slice], Sequence[slice]]) -> list[Piece]:
    """The largest first, so that threads finish together."""
    return sorted(itertools.product(*cuts), key=lambda piece: -math.prod(map(_count, piece)))


def _keys_in_reach(ends: HostArray, queries: slice, scoring: Scoring) -> slice:
    """From the first query's window to the last key that any of them sees, and at least their own keys."""
    behind, ahead = scoring.reach(ends.shape[1])
    stop = min(queries.stop + ahead, max(ends[:, queries.stop - 1].tolist()))
    return slice(max(queries.start - behind, 0), max(stop, queries.stop))


def _key_tiles(
    starts: HostArray, ends: HostArray, queries: slice, scoring: Scoring, group: int, dtype: DType
) -> Iterator[tuple[slice, HostArray | None]]:
    """The tiles of keys that these queries may see, and at least one, each with its bias if it hides any cell."""
    (behind, ahead), reach = scoring.reach(ends.shape[1]), _keys_in_reach(ends, queries, scoring)
    earliest, latest = min(starts[:, queries.start].tolist()), max(starts[:, queries.stop - 1].tolist())
    for tile in cut(reach.stop - reach.start, _KEY_TILE):
        keys = slice(reach.start + tile.start, reach.start + tile.stop)
        if keys.stop <= min(earliest, queries.stop - 1):
            continue
        # Of a key from a query, over the tile.
        lowest, highest = keys.start - (queries.stop - 1), keys.stop - 1 - queries.start
        bias = None
        if lowest < -behind or highest > ahead:
            shift = queries.start - keys.start
            band = shift + max(lowest, -behind), shift + min(highest, ahead)
            bias = _band_bias(_count(keys), _count(queries), group, *band, dtype)
        # With nothing ahead, the band already hides the later documents.
        if latest > keys.start or (ahead and ends[:, queries].min() < keys.stop):
            index = np.arange(keys.start, keys.stop, dtype=starts.dtype)[:, None]
            outside = index < starts[:, None, None, queries].repeat(group, -1)
            if ahead:
                outside |= index >= ends[:, None, None, queries].repeat(group, -1)
            hidden = np.multiply(outside.mT, masked(dtype), dtype=dtype)
            bias = hidden if bias is None else np.minimum(hidden, bias, out=hidden)
        yield keys, bias


@lru_cache(maxsize=32)
def _band_bias(keys: int, queries: int, group: int, low: int, high: int, dtype: DType) -> HostArray:
    """Query `i` of a tile sees its keys `i + low` to `i + high`. It has a tile's layout, for a `group` of heads."""
    distance = np.arange(keys)[:, None] - np.arange(queries).repeat(group)
    bias: HostArray = np.multiply((distance < low) | (distance > high), masked(dtype), dtype=dtype).T
    return bias
