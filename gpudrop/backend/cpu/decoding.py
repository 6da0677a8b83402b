"""Attention of new tokens over a cache, and the choice of the next. No row's bits depend on another row.

The choice is made in the whole numbers and the float32 steps of `kernels/choose.cu`.
"""

import itertools

import numpy as np

from gpudrop.backend.cpu.softmax import OnlineSoftmax, masked
from gpudrop.backend.cpu.threads import cut, row_pieces, spread
from gpudrop.backend.dtypes import HostArray, widen
from gpudrop.backend.ops import Choice, Heads, Scoring

_QUERY_TILE = 64
_KEYS_A_PART = 512

# The series of 2^f, highest power first. No two libraries have the same `exp`.
_SERIES = 0.000154035304, 0.00133335581, 0.00961812911, 0.0555041087, 0.240226507, 0.693147181, 1.0
_LARGEST = np.finfo(np.float32).max


def cache_store(qkv: HostArray, positions: HostArray, cache: HostArray, heads: Heads) -> None:
    rows, places, width = cache.shape
    cache[np.arange(rows)[:, None], positions[:, -places:] % places] = qkv[:, -places:, -width:]


def decode(
    qkv: HostArray, positions: HostArray, cache: HostArray, out: HostArray, heads: Heads, scoring: Scoring
) -> None:
    (batch, length, _), (behind, _) = qkv.shape, scoring.reach(cache.shape[1])
    new = widen(qkv[:, :, heads.query * heads.size :])
    # [row, kv head, head in its group, query, size]
    q = widen(qkv[:, :, : heads.query * heads.size]).reshape(batch, length, heads.kv, -1, heads.size)
    q = q.transpose(0, 2, 3, 1, 4) * scoring.factor(heads)
    earlier = [_earlier(cache[row], first, behind) for row, first in enumerate(positions[:, 0].tolist())]
    if length == 1:
        out[...] = _one_token(q[..., 0, :], new, earlier, heads).reshape(out.shape)
        return
    for row in range(batch):
        mixed = _several_tokens(q[row], np.concatenate([earlier[row], new[row]]), behind, heads)
        out[row] = mixed.transpose(2, 0, 1, 3).reshape(length, -1)


def _earlier(ring: HostArray, position: int, behind: int) -> HostArray:
    """The keys and values that a token at this position sees before its own, oldest first."""
    count = min(position, behind)
    oldest = (position - count) % len(ring)
    if oldest + count <= len(ring):
        return widen(ring[oldest : oldest + count])
    return widen(np.concatenate([ring[oldest:], ring[: oldest + count - len(ring)]]))


def _apart(cached: HostArray, heads: Heads) -> HostArray:
    """The keys and the values, each `[kv head, token, size]`."""
    return cached.reshape(len(cached), 2, heads.kv, heads.size).transpose(1, 2, 0, 3)


def _one_token(q: HostArray, new: HostArray, earlier: list[HostArray], heads: Heads) -> HostArray:
    """The scores of all rows lie end to end, each row's own first, so that only the products take a loop."""
    counts = [len(cached) + 1 for cached in earlier]
    edges = [0, *itertools.accumulate(counts)]
    firsts, pairs = edges[:-1], [_apart(cached, heads) for cached in earlier]
    own_keys, own_values = _apart(new[:, 0], heads).transpose(0, 2, 1, 3)[:, :, :, None]
    scores, mixed = np.empty((*q.shape[1:3], edges[-1]), q.dtype), np.empty(q.shape, q.dtype)
    scores[..., firsts] = (q * own_keys).sum(axis=-1).transpose(1, 2, 0)
    for row, (keys, _) in enumerate(pairs):
        scores[..., edges[row] + 1 : edges[row + 1]] = (keys @ q[row].mT).mT
    scores -= np.repeat(np.maximum.reduceat(scores, firsts, axis=-1), counts, axis=-1)
    np.exp(scores, out=scores)
    for row, (_, values) in enumerate(pairs):
        np.matmul(scores[..., edges[row] + 1 : edges[row + 1]], values, out=mixed[row])
    mixed += scores[..., firsts].transpose(2, 0, 1)[..., None] * own_values
    mixed /= np.add.reduceat(scores, firsts, axis=-1).transpose(2, 0, 1)[..., None]
    return mixed


def _several_tokens(q: HostArray, cached: HostArray, behind: int, heads: Heads) -> HostArray:
    """The queries are those of the last of `cached`. Each part of the keys has its own softmax, and they merge."""
    length, out = q.shape[2], np.empty(q.shape, q.dtype)
    for queries in cut(length, _QUERY_TILE):
        last = np.arange(len(cached) - length, len(cached))[queries, None]
        tile = q[:, :, queries]
        whole, mixed = OnlineSoftmax(tile.shape[:-1], q.dtype), np.zeros(tile.shape, q.dtype)
        seen = np.arange(max(int(last.min()) - behind, 0), int(last.max()) + 1)
        for keys in (seen[part] for part in cut(len(seen), _KEYS_A_PART)):
            k, v = _apart(cached[keys[0] : keys[-1] + 1], heads)[:, :, None]
            bias = np.multiply((keys < last - behind) | (keys > last), masked(q.dtype), dtype=q.dtype)
            part, block = OnlineSoftmax(tile.shape[:-1], q.dtype), tile @ k.mT
            part.step(block, bias=bias)
            ours, theirs = whole.merge(part)
            mixed = mixed * ours + (block @ v) * theirs
        out[:, :, queries] = mixed * whole.reciprocal()
    return out


def choose(
    logits: HostArray,
    words: HostArray,
    tokens: HostArray,
    log_probabilities: HostArray,
    choice: Choice,
    seen: HostArray | None,
) -> None:
    def work(rows: slice) -> None:
        for row in range(rows.start, rows.stop):
            scores = logits[row].astype(np.float32, copy=False)
            finite = np.isfinite(scores)
            if seen is not None:
                ids = np.flatnonzero(seen[row] & finite)
                logits[row, ids] = scores[ids] = _penalized(scores[ids], choice.penalty)
            if not finite.all():
                tokens[row], log_probabilities[row] = 0, np.nan
            elif choice.factor == 0:
                tokens[row], log_probabilities[row] = scores.argmax(), 0
            else:
                tokens[row], log_probabilities[row] = _drawn(scores, int(words[row]), choice)
            if seen is not None:
                seen[row, tokens[row]] = 1

    spread(work, row_pieces(logits.shape))


def _penalized(logits: HostArray, penalty: float) -> HostArray:
    return np.clip(np.where(logits < 0, logits * penalty, logits / penalty), -_LARGEST, _LARGEST)


def _drawn(logits: HostArray, word: int, choice: Choice) -> tuple[int, float]:
    ids = np.arange(len(logits))
    if choice.top_k:
        # A partition's own choice among ties depends on the processor, so it only finds the bar.
        contenders = np.flatnonzero(logits >= np.partition(logits, -choice.top_k)[-choice.top_k])
        ids = np.sort(_likeliest_first(contenders, logits)[: choice.top_k])
        logits = logits[ids]
    odds = _odds(logits, choice.factor)
    if choice.top_p:
        total = int(odds.sum())
        target = (total - 1) * choice.top_p >> 64
        # Those below this bar cannot make up the rest together, so they need no sorting.
        order = _likeliest_first(np.flatnonzero(odds >= (total - target) // len(odds)), logits)
        count = np.searchsorted(np.cumsum(odds[order]), target, side="right") + 1
        kept = np.sort(order[:count])
        ids, odds = ids[kept], odds[kept]
    if choice.least_odds:
        odds[odds < choice.least_odds] = 0
    mass = np.cumsum(odds)
    at = np.searchsorted(mass, int(mass[-1]) * word >> 64, side="right")
    return ids[at], np.log(odds[at] / mass[-1])


def _likeliest_first(ids: HostArray, logits: HostArray) -> HostArray:
    return ids[np.argsort(-logits[ids], kind="stable")]


def _odds(logits: HostArray, factor: float) -> HostArray:
    x = np.maximum((logits - logits.max()) * np.float32(factor), -63)
    whole = np.rint(x)
    x -= whole
    power = np.full_like(x, _SERIES[0])
    for term in _SERIES[1:]:
        power *= x
        power += term
    odds: HostArray = (power * 2**24).astype(np.int64) << 16 >> (-whole).astype(np.int64)
    return odds
