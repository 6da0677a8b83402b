"""From a file to token ids: where documents begin and end, and which tokens are learned."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.data.chat import ChatTemplate, Message, Span
from gpudrop.data.cutting import cut
from gpudrop.data.files import DataFile
from gpudrop.data.records import Completion, Form
from gpudrop.data.tally import Tally
from gpudrop.data.text import Seen
from gpudrop.data.tokenfiles import read_ids
from gpudrop.data.tokenizer import Piece, Tokenizer, check_characters
from gpudrop.errors import InputError

_BATCH_CHARACTERS = 2**18


class Chunk(NamedTuple):
    """Ids that begin a document on `line`, or with None go on with one. By default all are `learned`."""

    ids: HostArray
    line: int | None = None
    learned: HostArray | None = None


class _Part(NamedTuple):
    piece: Piece
    line: int
    ends_record: bool


class Encoder:
    """Encodes one file, and keeps its `tally`."""

    def __init__(self, file: DataFile, tokenizer: Tokenizer, context: int) -> None:
        self._file, self._tokenizer, self._context = file, tokenizer, context
        self._opening = np.array(tokenizer.opening, np.uint32)
        self._ending = np.array([] if tokenizer.end is None else [tokenizer.end], np.uint32)
        self.tally = Tally()

    def chunks(self, seen: Seen) -> Iterator[Chunk]:
        if self._file.form == Form.TOKENS:
            return self._token_file(seen)
        if self._file.has_answers:
            return self._examples(seen)
        return self._texts(self._parts(seen))

    def _token_file(self, seen: Seen) -> Iterator[Chunk]:
        """A document begins after each end token."""
        end, ended = self._tokenizer.end, False
        for ids, begins_row in read_ids(self._file.path, self._tokenizer.vocab_size, seen):
            ended |= begins_row
            for part in np.split(ids, np.flatnonzero(ids[:-1] == end) + 1):
                yield Chunk(part, 1 if ended else None)
                ended = bool(part[-1] == end)

    def _parts(self, seen: Seen) -> Iterator[_Part]:
        if not self._file.has_records:
            yield from (_Part(piece, 1, False) for piece in cut(self._file.text(seen)))
            return
        for line, text in self._file.records(seen):
            pieces = list(cut([str(text)]))
            self.tally.records += 1
            self.tally.empty += not pieces
            yield from (_Part(piece, line, piece is pieces[-1]) for piece in pieces)

    def _texts(self, parts: Iterable[_Part]) -> Iterator[Chunk]:
        """A document begins at its first token, as some tokenizers make none of spaces."""
        begun = False
        for batch in _batched(parts):
            for part, ids in zip(batch, self._tokenizer.encode_pieces([p.piece for p in batch]), strict=True):
                begun &= part.piece.continues
                if len(ids):
                    yield Chunk(ids) if begun else Chunk(np.append(self._opening, ids), part.line)
                    begun = True
                if part.ends_record and begun:
                    yield Chunk(self._ending)
                self.tally.empty += part.ends_record and not begun

    def _examples(self, seen: Seen) -> Iterator[Chunk]:
        for line, record in self._file.records(seen):
            assert not isinstance(record, str)
            try:
                ids, learned = (
                    self._completion(record) if isinstance(record, Completion) else self._chat(record)
                )
            except InputError as error:
                raise self._file.refusal(line, error) from None
            learned[:1] = False
            self.tally.records += 1
            if not (targets := np.flatnonzero(learned[: self._context])).size:
                self.tally.empty += 1
                continue
            self.tally.cut += bool(learned[self._context :].any())
            yield Chunk(ids[: targets[-1] + 1], line, learned[: targets[-1] + 1])

    def _completion(self, record: Completion) -> tuple[HostArray, HostArray]:
        text = record.prompt + record.completion
        ids, learned = self._marked(text, [(len(record.prompt), len(text))])
        return np.append(self._opening, ids), np.pad(learned, (len(self._opening), 0))

    def _chat(self, messages: list[Message]) -> tuple[HostArray, HostArray]:
        if all(message["role"] != "assistant" for message in messages):
            return np.zeros(0, np.uint32), np.zeros(0, bool)
        text, answers = self._template.with_answers(messages, self._reach)
        return self._marked(check_characters(text), answers)

    def _marked(self, text: str, answers: list[Span]) -> tuple[HostArray, HostArray]:
        """The text is encoded whole, and a token is learned if it ends in an answer. An end token comes last."""
        ids, ends = self._tokenizer.encode_with_ends(text[: min(answers[-1][1], self._reach)])
        learned = np.zeros(len(ids), bool)
        for start, end in answers:
            learned |= (start < ends) & (ends <= end)
        if np.isin(ids[-1:][learned[-1:]], self._tokenizer.stops).any():
            return ids, learned
        return np.append(ids, self._ending), np.pad(learned, (0, len(self._ending)), constant_values=True)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer.conventions)

    @cached_property
    def _reach(self) -> int:
        """More characters than a row can hold, so that the rest of a long record need not be encoded."""
        return (self._context + 1) * max(int(self._tokenizer.byte_counts.max()), 128)


def _batched(parts: Iterable[_Part]) -> Iterator[list[_Part]]:
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        if (size := size + len(part.piece.text) + 64) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
