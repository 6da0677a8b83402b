"""Documents as one run of token ids, and the rows that are cut from it.

A corpus may be mapped from files larger than memory, so every pass over one goes in `pieces` and releases its pages.
"""

from __future__ import annotations

import hashlib
import itertools
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from gpudrop.backend.dtypes import INT32, INT64, HostArray
from gpudrop.backend.ops import IGNORE
from gpudrop.base.errors import InputError
from gpudrop.model.batch import Batch

PADDING = -1

_AT_ONCE = 2**12  # documents, in the search for repeats
_PROBES = 7
_PASSAGE = 256  # tokens, so many that they do not recur by chance
_ODD = np.uint64(0x9E3779B97F4A7C15)

PIECE = 2**18  # tokens


@dataclass(frozen=True, eq=False)
class Corpus:
    """`tokens` holds the documents end to end, and `starts` says where each begins.

    A corpus with examples, such as chats, says which tokens are `learned`. An example's first token is not,
    and all of a plain text's are. In a corpus of pairs a document has two examples, and the second is `rejected`.
    """

    tokens: HostArray
    starts: HostArray
    learned: HostArray | None = None
    rejected: HostArray | None = None

    @classmethod
    def load(cls, path: Path) -> Corpus:
        try:
            stored = load(path.read_bytes())
            tokens, starts = stored["tokens"], stored["starts"]
        except (OSError, SafetensorError, KeyError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        if (tokens.ndim, tokens.dtype.kind, starts.ndim, starts.dtype) != (1, "u", 1, INT64):
            raise InputError(f"cannot read {path}: it does not hold token ids and the starts of documents")
        return cls(tokens, starts, stored.get("learned"), stored.get("rejected"))

    def serialized(self) -> bytes:
        """What `load` reads."""
        return save({name: column[:] for name, column in self.columns.items()} | {"starts": self.starts})

    @property
    def columns(self) -> dict[str, HostArray]:
        """Those that it has with a value for each token."""
        columns = {"tokens": self.tokens, "learned": self.learned, "rejected": self.rejected}
        return {name: column for name, column in columns.items() if column is not None}

    def without_rejected(self) -> Corpus:
        """With no rejected answer's targets."""
        if self.learned is None or self.rejected is None:
            return self
        return replace(self, learned=self.learned[:] & ~self.rejected[:])

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def targets(self) -> int:
        """Every learned token is predicted, except the first of each document."""
        if self.learned is None:
            return len(self.tokens) - len(self.starts)
        count = 0
        for first, learned in zip(itertools.count(0, PIECE), pieces(self.learned)):
            starts = self.starts[slice(*np.searchsorted(self.starts, [first, first + PIECE]))]
            count += int(np.count_nonzero(learned) - np.count_nonzero(learned[starts - first]))
        return count

    @cached_property
    def identity(self) -> str:
        return self.identity_of(0, len(self))

    def identity_of(self, first: int, end: int) -> str:
        """A hash of some whole documents: their bounds, their tokens, and which of those are learned."""
        hashed = hashlib.sha256()
        within = self.starts[slice(*np.searchsorted(self.starts, [first, end]))]
        for starts in itertools.chain(pieces(within), [np.array([end])]):
            hashed.update((starts - first).astype("<i8").data)
        for column in self.columns.values():
            for piece in pieces(column, first, end):
                hashed.update(piece.data)
        return hashed.hexdigest()[:32]

    def document(self, position: int) -> int:
        """The number of the document that holds a token."""
        return int(np.searchsorted(self.starts, position, side="right")) - 1

    def bounds(self, document: int, count: int) -> HostArray:
        """Where up to `count` documents begin, from this one on, and then where the last of them ends."""
        return np.append(self.starts[document : document + count + 1], len(self))[: count + 1]

    def example_lengths(self) -> HostArray:
        """For each document, its length if it is an example, and 0 if it is plain text."""
        if self.learned is None:
            return np.zeros(len(self.starts), INT64)
        is_text = self.learned[self.starts]
        release(self.learned)
        return np.where(is_text, 0, np.diff(self.starts, append=len(self)))

    def batch(self, places: HostArray) -> Batch:
        """The tokens at some places, which may be `PADDING`, or may go on round the end."""
        real = places != PADDING
        inputs, documents = self._at(places)
        following, of_following = self._at(places + 1)
        predicted = real & (documents == of_following)
        if self.learned is not None:
            predicted &= self.learned[(places + 1) % len(self)]
        for column in self.columns.values():
            release(column)
        return Batch(
            np.where(real, inputs, 0),
            np.where(predicted, following, IGNORE),
            np.where(real, documents, PADDING),
        )

    def _at(self, places: HostArray) -> tuple[HostArray, HostArray]:
        """The tokens, and a label for the document of each. The answers of pair `n` have `2n` and `2n + 1`."""
        laps, positions = np.divmod(places, len(self))
        documents = np.searchsorted(self.starts, positions, side="right") + laps * len(self.starts)
        if self.rejected is not None:
            documents = 2 * (documents - 1) + self.rejected[positions]
        return self.tokens[positions].astype(INT32), documents


class Stretches:
    """Some stretches of a corpus, in order and apart, which are taken to lie end to end."""

    def __init__(self, firsts: HostArray, ends: HostArray) -> None:
        firsts, ends = firsts[firsts < ends], ends[firsts < ends]
        joined = np.flatnonzero(ends[:-1] == firsts[1:])
        self.firsts, self.ends = np.delete(firsts, joined + 1), np.delete(ends, joined)
        self._offsets = np.append(0, np.cumsum(self.ends - self.firsts))

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def between(self, first: int, end: int) -> Stretches:
        return Stretches(np.clip(self.firsts, first, end), np.clip(self.ends, first, end))

    def in_whole(self, positions: HostArray) -> HostArray:
        """Where in the whole corpus each of some of their own positions lies."""
        index = np.searchsorted(self._offsets, positions, side="right") - 1
        return np.asarray(positions + self.firsts[index] - self._offsets[index])

    def of(self, whole: Corpus) -> Corpus:
        """A stretch begins a document. No token is copied, as there may be more than fit in memory."""
        starts = np.union1d(whole.starts, self.firsts)
        index = np.searchsorted(self.ends, starts, side="right")
        is_inside = starts >= np.append(self.firsts, len(whole))[index]
        starts, index = starts[is_inside], index[is_inside]
        columns = {name: self._column(column) for name, column in whole.columns.items()}
        return Corpus(starts=starts - self.firsts[index] + self._offsets[index], **columns)

    def _column(self, column: HostArray) -> HostArray:
        if len(self.firsts) == 1:
            return column[self.firsts[0] : self.ends[0]]
        return cast(HostArray, _Gathered(column, self))


class _Gathered:
    """As much of an array as a corpus needs: its length, and the values at a slice or at some positions."""

    def __init__(self, base: HostArray, stretches: Stretches) -> None:
        self.base, self.dtype, self._stretches = base, base.dtype, stretches

    def __len__(self) -> int:
        return len(self._stretches)

    def __getitem__(self, positions: slice | HostArray) -> HostArray:
        if isinstance(positions, slice):
            positions = np.arange(*positions.indices(len(self)))
        return np.asarray(self.base[self._stretches.in_whole(positions)])


def pieces(array: HostArray, first: int = 0, end: int | None = None) -> Iterator[HostArray]:
    """The array in order, a piece at a time, without the pages that were read piling up in this process."""
    if end is None:
        end = len(array)
    for start in range(first, end, PIECE):
        yield array[start : min(start + PIECE, end)]
        release(array)


def release(array: HostArray) -> None:
    """Hand the pages of a mapped array back. Windows does so by itself."""
    owner: object = array
    while isinstance(owner, np.ndarray | _Gathered):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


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
    if end - first <= _AT_ONCE:  # too short to be worth releasing
        return hashlib.sha256(corpus.tokens[first:end].data).digest()
    hashed = hashlib.sha256()
    for piece in pieces(corpus.tokens, first, end):
        hashed.update(piece.data)
    return hashed.digest()
