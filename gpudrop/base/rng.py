"""Counter-based random words (SplitMix64): word `c` of a stream is a function of its key and `c` alone."""

import math
import struct
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from gpudrop.base import checks
from gpudrop.base.errors import InputError

GAMMA = 0x9E3779B97F4A7C15
LAST = 2**64 - 1

_PIECE = 2**16  # words mixed at a time, so that the passes over them stay in cache
_RAMP = np.arange(1, _PIECE + 1, dtype=np.uint64) * np.uint64(GAMMA)


class Purpose(IntEnum):
    """What a stream is for. Each has its own key, so no draw for one moves another."""

    INITIALIZATION = 1
    CORPUS_ORDER = 2
    PACKING = 3
    DROPOUT = 4
    SAMPLING = 5
    EVALUATION_BOOTSTRAP = 6


def mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble `z` in place, and return it."""
    z ^= z >> 30
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> 27
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> 31
    return z


def words(key: int, cursor: int, count: int) -> NDArray[np.uint64]:
    """The words `cursor` to `cursor + count - 1` of the stream `key`."""
    out = np.empty(count, np.uint64)
    for start in range(0, count, _PIECE):
        piece = out[start : start + _PIECE]
        mix(np.add(_RAMP[: piece.size], np.uint64((key + GAMMA * (cursor + start)) & LAST), out=piece))
    return out


def word(key: int, cursor: int) -> int:
    return int(words(key, cursor, 1)[0])


def key(seed: int, purpose: Purpose) -> int:
    return word(seed ^ (GAMMA * purpose & LAST), 0)


def threshold(p: float) -> int:
    """The least word whose unit value is at least `p`, for `p` in [0, 1)."""
    return math.ceil(p * 2**53) << 11


def cursor_at(position: int, p: float) -> NDArray[np.uint64]:
    """A `cursor` as ops take it: the position, the threshold of `p`, and `1 / (1 - p)` as a double and as a float."""
    return np.frombuffer(struct.pack("=QQdf4x", position, threshold(p), *[1 / (1 - p)] * 2), np.uint64)


def attention_side(length: int) -> int:
    """The mask of one head's probabilities takes the square of this many words."""
    return -(-length // 16) * 8


def attention_kept(
    key: int, firsts: NDArray[np.uint64], threshold: int, length: int, queries: slice, keys: slice
) -> NDArray[np.bool_]:
    """`[..., queries, keys]`: which of those probabilities are kept, in the heads whose words begin at `firsts`.

    Positions eight apart in a run of 16 are a pair. A word decides the cells of a pair of queries and one of keys.
    """
    rows, columns = (
        np.arange(span.start // 16 * 8, attention_side(span.stop), dtype=np.uint64).reshape(-1, 8)
        for span in (queries, keys)
    )
    # The words lie key by key, as the CPU's scores do.
    within = columns[:, :, None, None] + rows * np.uint64(attention_side(length)) + np.uint64(1)
    starts = np.add(np.multiply(firsts, np.uint64(GAMMA)), np.uint64(key))
    states = starts[..., None, None, None, None] + within * np.uint64(GAMMA)
    reached = mix(states).view("<u2") >= threshold >> 48
    kept = np.empty((*firsts.shape, len(columns), 2, 8, len(rows), 2, 8), bool)
    for quarter in range(4):
        kept[..., quarter % 2, :, :, quarter // 2, :] = reached[..., quarter::4]
    whole = kept.reshape(*firsts.shape, 2 * columns.size, 2 * rows.size).mT
    return whole[..., queries.start % 16 :, keys.start % 16 :][
        ..., : queries.stop - queries.start, : keys.stop - keys.start
    ]


def check_word(name: str, value: object) -> int:
    """Return a seed or a cursor, if it fits 64 unsigned bits."""
    return checks.whole(name, value, least=0, most=LAST)


def check_range(cursor: int, count: int) -> None:
    """A cursor never wraps, since it would hand out the same words again."""
    if cursor + count > LAST:
        raise InputError(f"cannot draw {count:,} words at cursor {cursor:,}: the stream ends at 2^64 - 1")


class Generator:
    """A stream of random words with its own cursor. There is no global one."""

    def __init__(self, seed: int, *, cursor: int = 0) -> None:
        self.seed = check_word("seed", seed)
        self.cursor = check_word("cursor", cursor)

    @classmethod
    def for_purpose(cls, seed: int, purpose: Purpose, *, cursor: int = 0) -> "Generator":
        return cls(key(check_word("seed", seed), purpose), cursor=cursor)

    def take(self, count: int) -> int:
        """Move past `count` words, and return the cursor of the first."""
        count = checks.whole("count", count, least=0)
        check_range(self.cursor, count)
        self.cursor += count
        return self.cursor - count

    def words(self, count: int) -> NDArray[np.uint64]:
        """The next `count` words."""
        return words(self.seed, self.take(count), count)

    def uniform(self, count: int) -> NDArray[np.float64]:
        """The next `count` values in [0, 1), each from the top 53 bits of a word."""
        return (self.words(count) >> 11).astype(np.float64) / 2.0**53

    def __repr__(self) -> str:
        return f"Generator({self.seed}, cursor={self.cursor})"
