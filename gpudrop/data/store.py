"""Data is encoded once, into files in the user's cache that are named for all that made them, and then mapped."""

import hashlib
import os
import shutil
import time
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from gpudrop.backend.dtypes import INT64, DType, HostArray
from gpudrop.base import disk
from gpudrop.base.errors import InputError
from gpudrop.base.records import digest
from gpudrop.data.corpus import PIECE, Corpus, pieces
from gpudrop.data.questions import read_questions
from gpudrop.data.read.files import DataFile, Progress, through, unwatched
from gpudrop.data.read.records import Form
from gpudrop.data.tokenize.documents import UNCUT, Encoder, Tally, no_targets, warn
from gpudrop.data.tokenize.template import ChatTemplate
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.version import __version__

# The revision of the rules by which files become tokens. Raise it with any change to the tokens that a file gives.
READING = 3

_MANIFEST = "manifest.json"
# A store goes when such a file of it is so many days old: its writer was killed, or nobody uses it.
_STALE_DAYS = {f"*{disk.PARTIAL}/tokens": 1, f"*/{_MANIFEST}": 30}


class Extent(msgspec.Struct):
    """One file's tokens, from `first` up to `end`, their hash, and that of its documents' lines and keys."""

    first: int
    end: int
    tally: Tally
    identity: str = ""
    lines: str = ""


@dataclass(frozen=True)
class Prepared:
    """There is one of the `extents` for each of the `files`, and one of the `lines` and `keys` for each document.

    A document's two keys are the hashes of its record's prompt and of the whole record, or zeros if it has none.
    """

    corpus: Corpus
    lines: HostArray
    keys: HostArray
    files: Sequence[DataFile]
    extents: list[Extent]
    _lines_before: list[int] = field(default_factory=lambda: [0], init=False)  # each piece of the tokens

    def documents(self, index: int) -> range:
        """Those of one of the files."""
        extent = self.extents[index]
        return range(*np.searchsorted(self.corpus.starts, [extent.first, extent.end]))

    def source(self, position: int, tokenizer: Tokenizer) -> tuple[str, int]:
        """The file and the line that a token came from."""
        index = bisect_right(self.extents, position, key=lambda extent: extent.end)
        file, first = self.files[index], self.extents[index].first
        if file.has_records:
            return str(file), int(self.lines[self.corpus.document(position)])
        if file.form == Form.TOKENS:
            return str(file), position - first + 1
        return str(file), self._line(position, tokenizer) - self._line(first, tokenizer) + 1

    def _line(self, position: int, tokenizer: Tokenizer) -> int:
        tokens, known, piece = self.corpus.tokens, self._lines_before, position // PIECE
        for ids in pieces(tokens[(len(known) - 1) * PIECE : piece * PIECE]):
            known.append(known[-1] + int(tokenizer.line_counts[ids].sum()))
        return known[piece] + int(tokenizer.line_counts[tokens[piece * PIECE : position]].sum())


class _Layout(NamedTuple):
    """A store is a file for each column, of bare numbers."""

    folder: Path
    columns: dict[str, DType]

    def mapped(self) -> tuple[Corpus, HostArray, HostArray]:
        arrays = {name: np.asarray(np.memmap(self.folder / name, t, "r")) for name, t in self.columns.items()}
        lines, keys = arrays.pop("lines"), arrays.pop("keys").reshape(-1, 2)
        return Corpus(**arrays), lines, keys


def prepare(
    files: Sequence[DataFile], tokenizer: Tokenizer, context: int | None, progress: Progress = unwatched
) -> Prepared:
    """The files' tokens, from the store if it has them whole. Examples are cut to the `context`, if there is one."""
    context = context or UNCUT
    examples = any(file.has_answers for file in files)
    sources = [
        (file.digest, file.path.suffix.lower(), file.layout, file.fields, file.encoding, file.header)
        for file in files
    ]
    made_by = [
        __version__,
        READING,
        msgspec.to_builtins(tokenizer.description.of_reading),
        tokenizer.vocab_size,
        examples * context,
    ]
    columns = {"tokens": np.min_scalar_type(tokenizer.vocab_size - 1), "starts": INT64, "lines": INT64}
    columns["keys"] = np.dtype(np.uint64)
    if examples:
        columns["learned"] = np.dtype(bool)
    if any(file.layout.has_pairs for file in files):
        columns["rejected"] = np.dtype(bool)
    layout = _Layout(disk.writable_cache(home()) / digest([sources, made_by]), columns)
    prepared = _open(layout, files)
    if prepared is None:
        try:
            prepared = _write(layout, files, tokenizer, context, progress)
        except OSError as error:
            raise InputError(
                f"cannot write the tokens to {layout.folder}: {error.strerror or error}; to make room, "
                f"the cached tokens in {layout.folder.parent} can be deleted"
            ) from error
    with suppress(OSError):
        os.utime(layout.folder / _MANIFEST)  # the time of its last use
    warn(files, [extent.tally for extent in prepared.extents], context)
    return prepared


def home() -> Path:
    return disk.user_cache("tokens")


def _open(layout: _Layout, files: Sequence[DataFile]) -> Prepared | None:
    """None if the store is missing or damaged."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        extents = msgspec.json.decode((layout.folder / _MANIFEST).read_bytes(), type=list[Extent])
        corpus, lines, keys = layout.mapped()
        if len(extents) != len(files) or extents[-1].end != len(corpus):
            return None
        if not len(lines) == len(keys) == len(corpus.starts):
            return None
        if all(_hashes(corpus, lines, keys, extent) == (extent.identity, extent.lines) for extent in extents):
            return Prepared(corpus, lines, keys, files, extents)
    return None


def _write(
    layout: _Layout, files: Sequence[DataFile], tokenizer: Tokenizer, context: int, progress: Progress
) -> Prepared:
    """The store gets its name when it is whole, so processes that make the same one need no lock."""
    _sweep(layout.folder.parent)
    try:
        with disk.whole_folder(layout.folder, lasting=False, mode=0o700) as folder:
            partial = layout._replace(folder=folder)
            extents = _write_columns(partial, files, tokenizer, context, progress)
            if not extents[-1].end:
                raise no_targets(files, [extent.tally for extent in extents], context)
            _write_manifest(partial, extents)
            if layout.folder.exists() and _open(layout, files) is None:
                shutil.rmtree(layout.folder)
    except OSError:
        theirs = _open(layout, files)  # another process may have got there first
        if theirs is None:
            raise
        return theirs
    return Prepared(*layout.mapped(), files, extents)


def _hashes(corpus: Corpus, lines: HostArray, keys: HostArray, extent: Extent) -> tuple[str, str]:
    first, end = np.searchsorted(corpus.starts, [extent.first, extent.end])
    hashed = hashlib.sha256()
    for column in (lines[first:end], keys[first:end].reshape(-1)):
        for piece in pieces(column):
            hashed.update(piece.data)
    return corpus.identity_of(extent.first, extent.end), hashed.hexdigest()[:32]


def _sweep(cache: Path) -> None:
    for pattern, days in _STALE_DAYS.items():
        for file in cache.glob(pattern):
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > days * 24 * 3600:
                    # Windows deletes nothing that is mapped, so a store that is in use there stays whole.
                    (file.parent / "tokens").unlink(missing_ok=True)
                    shutil.rmtree(file.parent)


def _write_manifest(layout: _Layout, extents: list[Extent]) -> None:
    """The mapping ends with this call, as Windows renames nothing that is mapped."""
    corpus, lines, keys = layout.mapped()
    for extent in extents:
        extent.identity, extent.lines = _hashes(corpus, lines, keys, extent)
    (layout.folder / _MANIFEST).write_bytes(msgspec.json.encode(extents))


def _write_columns(
    layout: _Layout, files: Sequence[DataFile], tokenizer: Tokenizer, context: int, progress: Progress
) -> list[Extent]:
    extents, count = [], 0
    with ExitStack() as stack, ChatTemplate(tokenizer) as template:
        outputs = {name: stack.enter_context((layout.folder / name).open("wb")) for name in layout.columns}

        def append(name: str, values: HostArray | int) -> None:
            outputs[name].write(np.asarray(values).astype(layout.columns[name]).tobytes())

        for file, seen in through(files, progress):
            encoder, first = Encoder(file, tokenizer, template, context), count
            if file.is_asked:
                chunks = iter(
                    [encoder.prompt(one.ids, one.line) for one in read_questions([file], tokenizer)]
                )
            else:
                chunks = encoder.chunks(seen)
            for ids, line, learned, keys, is_rejected in chunks:
                if line is not None:
                    append("starts", count)
                    append("lines", line)
                    outputs["keys"].write(keys)
                if "learned" in outputs:
                    append("learned", np.ones(len(ids), bool) if learned is None else learned)
                if "rejected" in outputs:
                    append("rejected", np.full(len(ids), is_rejected))
                append("tokens", ids)
                count += len(ids)
            extents.append(Extent(first, count, encoder.tally))
    return extents
