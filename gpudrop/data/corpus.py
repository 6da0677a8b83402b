"""Documents as one run of token ids, and the rows that are cut from it."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from gpudrop.backend.dtypes import INT32, INT64, HostArray
from gpudrop.backend.ops import IGNORE
from gpudrop.data.mapped import pieces, release
from gpudrop.errors import InputError
from gpudrop.model.batch import Batch

_PADDING = -1


@dataclass(frozen=True, eq=False)
class Corpus:
    """`tokens` holds the documents end to end, and `starts` says where each begins.

    A corpus with examples, such as chats, says which tokens are `learned`. An example's first token is not,
    and all of a plain text's are.
    """

    tokens: HostArray
    starts: HostArray
    learned: HostArray | None = None
    _bounds: dict[int, HostArray] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def load(cls, path: Path) -> Corpus:
        try:
            stored = load(path.read_bytes())
            tokens, starts = stored["tokens"], stored["starts"]
        except (OSError, SafetensorError, KeyError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        if (tokens.ndim, tokens.dtype.kind, starts.ndim, starts.dtype) != (1, "u", 1, INT64):
            raise InputError(f"cannot read {path}: it does not hold token ids and the starts of documents")
        return cls(tokens, starts, stored.get("learned"))

    def serialized(self) -> bytes:
        """What `load` reads."""
        learned = {} if self.learned is None else {"learned": self.learned}
        return save({"tokens": self.tokens, "starts": self.starts, **learned})

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def targets(self) -> int:
        """Every learned token is predicted, except the first of each document."""
        if self.learned is None:
            return len(self.tokens) - len(self.starts)
        learned = sum(map(np.count_nonzero, pieces(self.learned)))
        return int(learned - sum(np.count_nonzero(self.learned[starts]) for starts in pieces(self.starts)))

    @cached_property
    def identity(self) -> str:
        return self.identity_of(0, len(self))

    def identity_of(self, first: int, end: int) -> str:
        """A hash of some whole documents: their bounds, their tokens, and which of those are learned."""
        hashed = hashlib.sha256()
        within = self.starts[slice(*np.searchsorted(self.starts, [first, end]))]
        for starts in itertools.chain(pieces(within), [np.array([end])]):
            hashed.update((starts - first).astype("<i8").data)
        for column in (self.tokens, *([] if self.learned is None else [self.learned])):
            for piece in pieces(column[first:end]):
                hashed.update(piece.data)
        return hashed.hexdigest()[:32]

    def document(self, position: int) -> int:
        """The number of the document that holds a token."""
        return int(np.searchsorted(self.starts, position, side="right")) - 1

    def split(self, at: int) -> tuple[Corpus, Corpus]:
        """The tokens before `at`, and the rest. An example is never split, but goes with the rest."""
        start = int(self.starts[self.document(at)])
        if self.learned is not None and not self.learned[start]:
            at = start
        before, after = (None, None) if self.learned is None else np.split(self.learned, [at])
        return (
            Corpus(self.tokens[:at], self.starts[: np.searchsorted(self.starts, at)], before),
            Corpus(self.tokens[at:], np.append(0, self.starts[self.document(at) + 1 :] - at), after),
        )

    def window_count(self, context: int) -> int:
        return -(-len(self) // context) if self.learned is None else len(self._packed(context)) - 1

    def batch(self, windows: HostArray, shape: tuple[int, int], shift: int = 0) -> Batch:
        """Some of the windows that tile the corpus, a row each, padded out to `shape`.

        The tiling begins at token `shift` and goes round the end, so that any shift covers each token once.
        With examples there is no shift, and a window ends early rather than part an answer from its prompt.
        """
        along, real = self._along(windows, shape, shift)
        laps, positions = np.divmod(along, len(self))
        tokens = self.tokens[positions].astype(INT32)
        documents = np.searchsorted(self.starts, positions, side="right") + laps * len(self.starts)
        predicted = real & (documents[:, 1:] == documents[:, :-1])
        if self.learned is not None:
            predicted &= self.learned[positions[:, 1:]]
            release(self.learned)
        release(self.tokens)
        return Batch(
            np.where(real, tokens[:, :-1], 0),
            np.where(predicted, tokens[:, 1:], IGNORE),
            np.where(real, documents[:, :-1], _PADDING),
        )

    def positions(self, windows: HostArray, shape: tuple[int, int], shift: int = 0) -> HostArray:
        """Where in the corpus each input of that `batch` lies."""
        return self._along(windows, shape, shift)[0][:, :-1] % len(self)

    def _along(self, windows: HostArray, shape: tuple[int, int], shift: int) -> tuple[HostArray, HostArray]:
        """The places of each row's inputs and last target, and which of the inputs are not padding."""
        rows, context = shape
        if self.learned is None:
            firsts, ends = windows * context + shift, np.full(len(windows), len(self) + shift)
        else:
            firsts, ends = self._packed(context)[windows], self._packed(context)[windows + 1]
        firsts, ends = (np.pad(places, (0, rows - len(windows)))[:, None] for places in (firsts, ends))
        along = firsts + np.arange(context + 1)
        return along, along[:, :-1] < ends

    def _packed(self, context: int) -> HostArray:
        """The bounds of windows that each take as many whole documents as fit, or else part of a long text."""

        def bounds() -> Iterator[int]:
            first = 0
            while first + context < len(self):
                yield first
                start = int(self.starts[self.document(first + context)])
                first = start if start > first else first + context
            yield from (first, len(self))

        if context not in self._bounds:
            self._bounds[context] = np.fromiter(bounds(), INT64)
        return self._bounds[context]
