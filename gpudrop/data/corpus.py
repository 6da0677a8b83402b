"""Documents as one run of token ids, and the rows that are cut from it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from gpudrop.backend.dtypes import INT32, INT64, HostArray
from gpudrop.backend.ops import IGNORE
from gpudrop.data.text import read_text
from gpudrop.data.tokenizer import ByteTokenizer
from gpudrop.errors import InputError
from gpudrop.model.batch import Batch

_PADDING = -1


@dataclass(frozen=True, eq=False)
class Corpus:
    """`tokens` holds the documents end to end, and `starts` says where each begins."""

    tokens: HostArray
    starts: HostArray

    @classmethod
    def of(cls, documents: Iterable[Iterable[str]], tokenizer: ByteTokenizer) -> Corpus:
        """Each document comes as pieces of text."""
        encoded = [np.concatenate([tokenizer.encode(piece) for piece in pieces]) for pieces in documents]
        return cls(np.concatenate(encoded), np.cumsum([0, *map(len, encoded[:-1])], dtype=INT64))

    @classmethod
    def read(cls, paths: Iterable[str], tokenizer: ByteTokenizer) -> Corpus:
        """Each text file is a document."""
        return cls.of((read_text(Path(path)) for path in paths), tokenizer)

    @classmethod
    def load(cls, path: Path) -> Corpus:
        try:
            stored = load(path.read_bytes())
            tokens, starts = stored["tokens"], stored["starts"]
        except (OSError, SafetensorError, KeyError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        if (tokens.ndim, tokens.dtype.kind, starts.ndim, starts.dtype) != (1, "u", 1, INT64):
            raise InputError(f"cannot read {path}: it does not hold token ids and the starts of documents")
        return cls(tokens, starts)

    def serialized(self) -> bytes:
        """What `load` reads."""
        return save({"tokens": self.tokens, "starts": self.starts})

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def targets(self) -> int:
        """Every token is predicted, except the first of each document."""
        return len(self.tokens) - len(self.starts)

    @cached_property
    def identity(self) -> str:
        """A hash of the tokens and the documents' bounds."""
        hashed = hashlib.sha256(np.append(self.starts, len(self)).astype("<i8").tobytes())
        hashed.update(self.tokens.data)
        return hashed.hexdigest()[:32]

    def documents(self) -> Iterator[Corpus]:
        return (Corpus(tokens, self.starts[:1]) for tokens in np.split(self.tokens, self.starts[1:]))

    def split(self, at: int) -> tuple[Corpus, Corpus]:
        """The tokens before `at`, and the rest."""
        return (
            Corpus(self.tokens[:at], self.starts[self.starts < at]),
            Corpus(self.tokens[at:], np.append(0, self.starts[self.starts > at] - at)),
        )

    def window_count(self, context: int) -> int:
        return -(-len(self) // context)

    def batch(self, windows: HostArray, shape: tuple[int, int], shift: int = 0) -> Batch:
        """Some of the windows that tile the corpus, a row each, padded out to `shape`.

        The tiling begins at token `shift` and goes round the end, so that any shift covers each token once.
        """
        along = self._along(windows, shape)
        laps, positions = np.divmod(along + shift, len(self))
        tokens = self.tokens[positions].astype(INT32)
        documents = laps * len(self.starts) + np.searchsorted(self.starts, positions, side="right")
        real = along[:, :-1] < len(self)
        predicted = real & (documents[:, 1:] == documents[:, :-1])
        return Batch(
            np.where(real, tokens[:, :-1], 0),
            np.where(predicted, tokens[:, 1:], IGNORE),
            np.where(real, documents[:, :-1], _PADDING),
        )

    def positions(self, windows: HostArray, shape: tuple[int, int], shift: int = 0) -> HostArray:
        """Where in the corpus each input of that `batch` lies."""
        return np.asarray((self._along(windows, shape)[:, :-1] + shift) % len(self))

    def _along(self, windows: HostArray, shape: tuple[int, int]) -> HostArray:
        """How far along the tiling each row's inputs and last target are. Padding lies past its end."""
        rows, context = shape
        firsts = np.pad(windows * context, (0, rows - len(windows)), constant_values=len(self))
        return np.asarray(firsts[:, None] + np.arange(context + 1))
