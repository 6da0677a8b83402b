"""Finding the documents or the text of one corpus in another."""

import hashlib
from collections.abc import Iterator

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.data.corpus import Corpus
from gpudrop.data.mapped import PIECE, pieces, release

_AT_ONCE = 2**12
_PROBES = 7
_PASSAGE = 256  # tokens, so many that they do not recur by chance
_ODD = np.uint64(0x9E3779B97F4A7C15)


def repeated(some: Corpus, others: Corpus) -> int:
    """How many of `some` documents are also among the `others`. Only those that look alike are read whole."""
    looks = np.unique(np.concatenate([_looks(some, bounds) for bounds in _stretches(some)]))
    wanted = [_hash(some, *bounds[n : n + 2]) for bounds in _stretches(some) for n in range(len(bounds) - 1)]
    missing = set(wanted)
    for bounds in _stretches(others):
        theirs = _looks(others, bounds)
        alike = looks[np.searchsorted(looks, theirs) % len(looks)] == theirs
        missing -= {_hash(others, *bounds[n : n + 2]) for n in np.flatnonzero(alike)}
    return sum(one not in missing for one in wanted)


def overlaps(some: Corpus, others: Corpus) -> bool:
    """Whether the beginning or the middle of `some` is also among the `others`."""
    starts = 0, max(len(some) // 2 - _PASSAGE, 0)
    passages = [some.tokens[at : at + _PASSAGE].astype(others.tokens.dtype).tobytes() for at in starts]
    for first in range(0, len(others), PIECE):
        piece = others.tokens[first : first + PIECE + _PASSAGE].tobytes()
        release(others.tokens)
        if any(passage in piece for passage in passages):
            return True
    return False


def _stretches(corpus: Corpus) -> Iterator[HostArray]:
    for document in range(0, len(corpus.starts), _AT_ONCE):
        yield corpus.bounds(document, _AT_ONCE)
        release(corpus.tokens)


def _looks(corpus: Corpus, bounds: HostArray) -> HostArray:
    """A number for each document, made of its length and a few of its tokens."""
    lengths = np.diff(bounds)
    looks = lengths.astype(np.uint64)
    for probe in range(1, _PROBES + 1):
        looks = looks * _ODD + corpus.tokens[bounds[:-1] + lengths * probe // (_PROBES + 1)].astype(np.uint64)
    return looks


def _hash(corpus: Corpus, first: int, end: int) -> bytes:
    hashed, tokens = hashlib.sha256(), corpus.tokens[first:end]
    for piece in pieces(tokens) if len(tokens) > _AT_ONCE else [tokens]:
        hashed.update(piece.data)
    return hashed.digest()
