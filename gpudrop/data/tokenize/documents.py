"""From a file to documents of token ids: where each begins and ends, and which of its tokens are learned.

A `Tally` counts the records that are not trained on as they stand, so that a person can be told.
"""

import hashlib
import itertools
import json
import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, cast

import msgspec
import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base.errors import InputError
from gpudrop.data.chat.messages import Chat, Part, Rendered, Written
from gpudrop.data.read.files import DataFile
from gpudrop.data.read.formats import read_ids
from gpudrop.data.read.records import EMPTY_ANSWER, Completion, Content, Form, Pair
from gpudrop.data.read.text import Seen, unseen
from gpudrop.data.tokenize.template import ChatError, ChatTemplate, batched
from gpudrop.data.tokenize.tokenizer import Piece, Tokenizer, split_text

UNCUT = 2**40  # a context that holds any record
BATCH_CHARACTERS = 2**18
_NO_KEYS = bytes(16)
_canonical = json.JSONEncoder(sort_keys=True, default=str).encode
# What a template may drop, by its name for `--ignore`. With the last, any of it may go.
_PARTS = {
    "system": "system message",
    "tools": "tools",
    "calls": "calls or their results",
    "reasoning": "reasoning",
}
_WHATEVER_IS_DROPPED = "dropped"

_log = logging.getLogger(__name__)


class Chunk(NamedTuple):
    """Ids that begin a document on `line`, or with None go on with one. By default all are `learned`."""

    ids: HostArray
    line: int | None = None
    learned: HostArray | None = None
    keys: bytes = _NO_KEYS
    is_rejected: bool = False


class _Part(NamedTuple):
    piece: Piece
    line: int
    ends_record: bool
    keys: bytes = _NO_KEYS


def keys_of(record: Content) -> bytes:
    """Eight bytes of a hash of its prompt, and eight of one of all of it. A completion has those of the same chat."""
    if isinstance(record, str):
        return hashlib.sha256(record.encode()).digest()[:8] * 2
    if isinstance(record, Completion):
        record = record.as_chat()
    first = min(record.answers, default=len(record.messages))
    hashed = hashlib.sha256(_canonical(record.messages[:first]).encode())
    prompt = hashed.digest()[:8]
    hashed.update(_canonical([record.messages[first:], record.tools]).encode())
    return prompt + hashed.digest()[:8]


class Encoder:
    """Encodes one file, and keeps its `tally`."""

    def __init__(self, file: DataFile, tokenizer: Tokenizer, template: ChatTemplate, context: int) -> None:
        self._file, self._tokenizer, self._template, self._context = file, tokenizer, template, context
        self._opening = np.array(tokenizer.opening, np.uint32)
        self._ending = np.array(tokenizer.ending, np.uint32)
        self.tally = Tally()

    def chunks(self, seen: Seen) -> Iterator[Chunk]:
        if self._file.form == Form.TOKENS:
            return self._token_file(seen)
        if self._file.has_answers:
            return self._examples(seen)
        return self._texts(self._parts(seen))

    def prompt(self, prompt: HostArray, line: int) -> Chunk:
        """A document in which one target holds the place of the answer, which makes it an example."""
        ids = np.append(prompt, self._tokenizer.end or 0)
        self.tally.records += 1
        self.tally.count([len(prompt)], 1, 0)
        keys = hashlib.sha256(ids.astype("<u4").data).digest()[:8] * 2
        return Chunk(ids, line, np.arange(len(ids)) == len(prompt), keys)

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
            yield from (_Part(self._unopened(piece), 1, False) for piece in split_text(self._file.text(seen)))
            return
        for line, text in self._file.records(seen):
            if not isinstance(text, str):
                continue
            pieces = list(map(self._unopened, split_text([self._unended(text)])))
            self.tally.records += 1
            self.tally.empty += not pieces
            keys = keys_of(text)
            yield from (_Part(piece, line, piece is pieces[-1], keys) for piece in pieces)

    def _unopened(self, piece: Piece) -> Piece:
        """Without a first token of its own, as every document is given one."""
        if piece.continues:
            return piece
        return Piece(piece.text.removeprefix(self._tokenizer.opening_text))

    def _unended(self, text: str) -> str:
        """Without an end token of its own, as every record is given one."""
        end, stripped = self._tokenizer.end_text, text.rstrip()
        if end and stripped.endswith(end):
            return stripped.removesuffix(end)
        return text

    def _texts(self, parts: Iterable[_Part]) -> Iterator[Chunk]:
        """A document begins at its first token, as some tokenizers make none of spaces."""
        begun = False
        for batch in batched(parts, lambda part: len(part.piece.text) + 64, BATCH_CHARACTERS):
            for part, ids in zip(batch, self._tokenizer.encode_pieces([p.piece for p in batch]), strict=True):
                begun &= part.piece.continues
                if len(ids) and begun:
                    yield Chunk(ids)
                elif len(ids):
                    yield Chunk(np.append(self._opening, ids), part.line, keys=part.keys)
                    begun = True
                if part.ends_record and begun:
                    yield Chunk(self._ending)
                self.tally.empty += part.ends_record and not begun

    def _examples(self, seen: Seen) -> Iterator[Chunk]:
        """Any texts that the file has among them come after them all."""
        tally, records = self.tally, Examples(self._tokenizer, self._template, self._context)
        for found in records.of(self._file, seen):
            examples = [one for one in found if not self._says_nothing(one)]
            notes = list(found[0].notes)
            if len(examples) < len(found):
                notes.append(EMPTY_ANSWER)
            for note in dict.fromkeys(notes):
                tally.note(note, found[0].line)
            tally.records += 1
            if self._file.layout.has_pairs:
                yield from self._pair(examples)
            else:
                yield from self._each(examples)
        if records.met_text:
            for chunk in self._texts(self._parts(unseen)):
                tally.texts += chunk.line is not None
                yield chunk

    def _each(self, examples: "list[Example]") -> Iterator[Chunk]:
        kept = [(one, end) for one in examples if (end := one.kept(self._context))]
        beyond = sum(int(one.learned[self._context :].sum()) for one in examples)
        self.tally.count([len(one.ids) for one in examples], len(kept), beyond)
        for example, end in kept:
            yield Chunk(example.ids[:end], example.line, example.learned[:end], example.keys)

    def _pair(self, examples: "list[Example]") -> Iterator[Chunk]:
        """One document, so that a row holds both. If it must be cut, each has half a row and what the other leaves."""
        if len(examples) < 2:
            self.tally.count([], 0, 0)
            return
        chosen, rejected = examples
        room = max(self._context // 2, self._context - len(rejected.ids))
        first = chosen.kept(room)
        second = rejected.kept(self._context - first)
        beyond = int(chosen.learned[first:].sum() + rejected.learned[second:].sum())
        self.tally.count([len(chosen.ids) + len(rejected.ids)], int(bool(first and second)), beyond)
        if first and second:
            yield Chunk(chosen.ids[:first], chosen.line, chosen.learned[:first], chosen.keys)
            yield Chunk(rejected.ids[:second], None, rejected.learned[:second], is_rejected=True)

    def _says_nothing(self, example: "Example") -> bool:
        targets = example.ids[example.learned]
        return len(targets) == 1 and targets[0] in self._tokenizer.stops


class Example(NamedTuple):
    """The `ids` go as far as the last answer, and each `ends` at a place in the `text`. Nothing is cut yet."""

    line: int
    text: str
    ids: HostArray
    ends: HostArray
    learned: HostArray
    notes: tuple[str, ...]
    keys: bytes = _NO_KEYS

    def kept(self, context: int) -> int:
        """How many of the ids are trained on: those up to the last target that a row can hold."""
        targets = np.flatnonzero(self.learned[:context])
        return int(targets[-1]) + 1 if targets.size else 0


class Examples:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, context: int) -> None:
        self._tokenizer, self._template, self._context = tokenizer, template, context
        self.met_text = False  # a record that is no example

    def of(self, file: DataFile, seen: Seen = unseen) -> Iterator[list[Example]]:
        """Those of each record. A pair has two."""
        waiting: deque[bytes] = deque()

        def records() -> Iterator[tuple[int, Content]]:
            for line, record in file.records(seen):
                if isinstance(record, str):
                    self.met_text = True
                    continue
                contents = list(record) if isinstance(record, Pair) else [record]
                waiting.append(keys_of(contents[0]))
                yield from ((line, content) for content in contents)

        found = self._of(file, records())
        for examples in found:
            if file.layout.has_pairs:
                examples += next(found)
                if len(examples) > 2:
                    raise file.refusal(
                        examples[0].line, "the template makes several examples of an answer of this pair"
                    )
            keys = waiting.popleft()
            yield [example._replace(keys=keys) for example in examples]

    def _of(self, file: DataFile, records: Iterable[tuple[int, Content]]) -> Iterator[list[Example]]:
        """A completion begins as any document does, and a chat as its template has it."""
        if file.form == Form.PAIRS and self._tokenizer.conventions.template is not None:
            records = ((line, one.as_chat() if isinstance(one, Completion) else one) for line, one in records)
        for kind, some in itertools.groupby(records, lambda record: type(record[1])):
            if kind is Chat:
                chats = self._chats(file, cast(Iterable[tuple[int, Chat]], some))
                yield from self._encoded(chats, opened=False)
            else:
                joined = ((line, self._joined(cast(Completion, record))) for line, record in some)
                yield from self._encoded(joined, opened=True)

    def _chats(self, file: DataFile, chats: Iterable[tuple[int, Chat]]) -> Iterator[tuple[int, Written]]:
        try:
            for line, written in self._template.with_answers(chats, self._reach):
                if written.dropped and _WHATEVER_IS_DROPPED not in file.fields.ignore:
                    raise file.refusal(line, self._dropping(written.dropped))
                yield line, written
        except ChatError as error:
            raise file.refusal(error.line, error) from None

    def _dropping(self, parts: Sequence[Part]) -> InputError:
        kinds = list(dict.fromkeys(part.kind for part in parts))
        what = " and ".join(_PARTS.get(kind, f"message of the {kind}") for kind in kinds)
        if not _PARTS.keys() >= set(kinds):
            kinds = [_WHATEVER_IS_DROPPED]
        flags = " ".join(f"--ignore {kind}" for kind in kinds)
        asking = ""
        if "reasoning" in kinds and "enable_thinking" in (self._tokenizer.conventions.template or ""):
            asking = "ask it for reasoning with `--template-option enable_thinking=true`, "
        return InputError(
            f"{self._tokenizer.template_name} drops this record's {what}; {asking}give a template that does "
            f"not with --chat-template FILE, or train without that by adding `{flags}`"
        )

    def _joined(self, record: Completion) -> Written:
        prompt, completion = record
        if not completion.strip():
            return Written([Rendered(prompt[: self._reach])], (EMPTY_ANSWER,))
        if completion.rstrip().endswith(self._tokenizer.stop_texts):
            completion = completion.rstrip()
        text = (prompt + completion).removeprefix(self._tokenizer.opening_text)
        return Written([Rendered(text[: self._reach], [(max(len(text) - len(completion), 0), len(text))])])

    def _encoded(self, records: Iterable[tuple[int, Written]], *, opened: bool) -> Iterator[list[Example]]:
        """A token is learned if it ends in an answer."""
        for batch in batched(records, _characters, BATCH_CHARACTERS):
            texts = [_trained(rendered) for _, written in batch for rendered in written.examples]
            encoded = iter(self._tokenizer.encode_with_ends(texts))
            for line, written in batch:
                examples = []
                for rendered in written.examples:
                    ids, ends = self._as_prompted(rendered, *next(encoded))
                    learned = np.zeros(len(ids), bool)
                    for start, end in rendered.answers:
                        learned |= (start < ends) & (ends <= end)
                    example = Example(line, rendered.text, ids, ends, learned, written.notes)
                    if rendered.answers:
                        example = self._ended(example, rendered.answers[-1][1])
                    if opened:
                        example = self._opened(example)
                    example.learned[:1] = False  # nothing comes before it
                    examples.append(example)
                yield examples

    def _as_prompted(
        self, rendered: Rendered, ids: HostArray, ends: HostArray
    ) -> tuple[HostArray, HostArray]:
        """A prompt must have the tokens that it has by itself, so it is encoded apart where its answer changed them.

        That is if a token spans the two, or if the last of the prompt's closing spaces was parted from the others.
        """
        text, cuts = _trained(rendered), list(rendered.cuts)
        for start, _ in rendered.answers:
            is_parted = text[max(start - 2, 0) : start].isspace() and start - 1 in ends
            if 0 < start < len(text) and (is_parted or start not in ends):
                cuts.append(start)
        if cuts:
            return self._tokenizer.encode_in_parts(text, cuts)
        return ids, ends

    def _ended(self, example: Example, end: int) -> Example:
        """With an end token where the last answer ends, unless that has one."""
        text, token = example.text[:end], self._tokenizer.end
        last = example.ids[example.learned & (example.ends >= len(text.rstrip()))]
        if token is None or not set(last.tolist()).isdisjoint(self._tokenizer.stops):
            return example
        text += self._tokenizer.end_text
        return example._replace(
            text=text,
            ids=np.append(example.ids, token),
            ends=np.append(example.ends, len(text)),
            learned=np.append(example.learned, True),
        )

    def _opened(self, example: Example) -> Example:
        opening, text = np.array(self._tokenizer.opening, np.uint32), self._tokenizer.opening_text
        return example._replace(
            text=text + example.text,
            ids=np.append(opening, example.ids),
            ends=np.append(np.zeros(len(opening), int), example.ends) + len(text),
            learned=np.append(np.zeros(len(opening), bool), example.learned),
        )

    @cached_property
    def _reach(self) -> int:
        """More characters than a row can hold, so that the rest of a long record need not be encoded."""
        return (self._context + 1) * max(int(self._tokenizer.byte_counts.max()), 128)


def _trained(rendered: Rendered) -> str:
    """As far as its last answer."""
    return rendered.text[: max((end for _, end in rendered.answers), default=0)]


def _characters(record: tuple[int, Written]) -> int:
    return sum(len(example.text) + 64 for example in record[1].examples)


class Tally(msgspec.Struct):
    """Of a file's `records`, those that were `cut` to the context, and those left out as `empty` of targets.

    Chats that take more than one example have `added` so many.
    """

    records: int = 0
    cut: int = 0
    empty: int = 0
    added: int = 0
    targets_cut: int = 0
    texts: int = 0  # the documents that follow its examples
    lengths: dict[int, int] = {}  # how many examples have each, before any cut
    notes: dict[str, tuple[int, int]] = {}  # how many records each is about, and the line of the first

    def count(self, lengths: Sequence[int], kept: int, beyond: int) -> None:
        """Of a record's documents so many are `kept`, and so many of their targets lie `beyond` the context."""
        self.empty += not kept
        self.cut += bool(kept and beyond)
        self.added += max(kept - 1, 0)
        self.targets_cut += beyond
        for length in filter(None, lengths):
            self.lengths[length] = self.lengths.get(length, 0) + 1

    def note(self, note: str, line: int) -> None:
        count, first = self.notes.get(note, (0, line))
        self.notes[note] = count + 1, first


def warn(files: Sequence[DataFile], tallies: Sequence[Tally], context: int) -> None:
    """One warning of each kind, however many files there are."""
    counted = list(zip(files, tallies, strict=True))
    cut = [(file, tally.cut, tally.records) for file, tally in counted if tally.cut]
    if cut:
        _log.warning("%s were cut to the context of %s tokens", _share(cut), f"{context:,}")
    empty = [(file, tally.empty, tally.records) for file, tally in counted if tally.empty]
    if any(tally.empty and tally.targets_cut for tally in tallies):
        _log.warning(
            "%s had nothing to learn in their first %s tokens, and are left out",
            _share(empty),
            f"{context:,}",
        )
    elif empty:
        _log.warning("%s had nothing to learn, and are left out", _share(empty))
    noted = defaultdict(list)
    places: dict[str, str] = {}
    for file, tally in counted:
        for note, (count, line) in tally.notes.items():
            noted[note].append((file, count, tally.records))
            places.setdefault(note, file.place(line))
    for note, counts in noted.items():
        _log.warning("%s %s (first at %s)", _share(counts), note, places[note])


def no_targets(files: Sequence[DataFile], tallies: Sequence[Tally], context: int) -> InputError:
    name = files[0] if len(files) == 1 else "the data"
    if not any(file.has_answers for file in files):
        return InputError(f"{name} has nothing to learn: every text in it is empty")
    if any(tally.targets_cut for tally in tallies):
        return InputError(
            f"{name} has nothing to learn: no answer begins in the first {context:,} "
            "tokens of its record; give a larger --context"
        )
    noted = dict.fromkeys(note for tally in tallies for note in tally.notes)
    notes = "".join(f"; records {note}" for note in noted)
    where = "is in it"
    if context != UNCUT:
        where = f"begins in the first {context:,} tokens of its record"
    return InputError(
        f"{name} has nothing to learn: no completion, and no message of the "
        f"'assistant' that is to be learned, {where}{notes}"
    )


def _share(counts: list[tuple[DataFile, int, int]]) -> str:
    files, some, records = zip(*counts, strict=True)
    where = files[0] if len(files) == 1 else f"{len(files):,} files, such as {files[0]},"
    return f"{sum(some):,} of {sum(records):,} records in {where}"
