"""One file of a data set and its contents, and the progress through several."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from gpudrop.base import shell
from gpudrop.base.errors import InputError
from gpudrop.data.read import formats
from gpudrop.data.read.records import ANSWERING, ASKING, Content, Fields, Form, Layout, Pair, Record
from gpudrop.data.read.text import Seen, python_manual, read_text, reading, unseen
from gpudrop.data.read.turns import as_object

Progress = Callable[[int, int], None]  # is told the work done and its total, and 0 at the start of each pass

SOME_PAIRS = (
    "only some records have a chosen and a rejected answer; to learn the chosen ones, give --objective sft"
)
_TELLING = 100  # so many first records show how a file writes its answers


@dataclass(frozen=True)
class DataFile:
    """A table has a `header`. A file from the Hub has an `address` there, and its `path` is in the client's cache.

    Its records may differ. The `layout` is that of the first one that has an answer, or else that of the first.
    """

    path: Path
    layout: Layout = field(default=Layout(Form.TEXT))
    encoding: str | None = None
    header: formats.Header | None = None
    address: str | None = None
    fields: Fields = field(default=Fields())

    @property
    def form(self) -> Form:
        return self.layout.form

    @property
    def has_records(self) -> bool:
        return self.form not in (Form.TEXT, Form.TOKENS)

    @property
    def has_answers(self) -> bool:
        return self.has_records and self.form != Form.DOCUMENTS

    @property
    def is_asked(self) -> bool:
        """Whether a model is to give the answers."""
        return self.fields.objective == ASKING

    @property
    def location(self) -> str:
        """A name for it from any working folder."""
        return self.address or str(self.path.absolute())

    def __str__(self) -> str:
        return self.address or str(self.path)

    def size(self) -> int:
        with reading(self.path):
            return self.path.stat().st_size

    @cached_property
    def digest(self) -> str:
        with reading(self.path), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def text(self, seen: Seen = unseen) -> Iterator[str]:
        return read_text(self.path, seen, self.encoding)

    def records(self, seen: Seen = unseen) -> Iterator[tuple[int, Content | Pair]]:
        """Each with its line, or in Parquet and Arrow its row."""
        for line, stored in self.values(self.fields.may_use, seen):
            try:
                found = self._read(Record(stored, self.fields))
            except InputError as error:
                raise self.refusal(line, error) from None
            yield line, found

    def _read(self, record: Record) -> Content | Pair:
        """A pair that lacks an answer is left out and counted, as an empty text is."""
        if self.layout.has_pairs and record.layout.has_pairs:
            return record.pair() or ""
        found = record.content()
        if record.layout.has_pairs or (self.layout.has_pairs and found and not record.lacks_chosen):
            raise InputError(SOME_PAIRS)
        if self.layout.has_pairs:
            return ""
        if not (self.has_answers or isinstance(found, str)):
            raise InputError("the record has an answer, and those before it are texts; put it first")
        return found

    def find_layout(self) -> Layout:
        """A file that begins with a text is read on only if the name of an answer occurs in it."""
        first = None
        for line, stored in self.values(self.fields.may_use):
            try:
                record = Record(stored, self.fields)
                if first is None:
                    record.content()  # most refusals need no more of the file
            except InputError as error:
                raise self.refusal(line, error) from None
            if record.shares_its_prompt and not self.fields.settled:
                self._check_no_prompt(line)
            if record.may_be_whole:
                self._check_whole(line, record)
            if record.layout.form != Form.DOCUMENTS:
                return record.layout
            if first is None:
                first = record.layout
                if self.fields.text or not self._may_have_answers(as_object(stored, "a record")):
                    break
        if first is None:
            raise InputError(f"{self} is empty: it holds no records")
        return first

    def _check_no_prompt(self, line: int) -> None:
        """Pairs would be learned without a prompt that stands beside them under a name of its own."""
        unread: dict[str, None] = {}
        for at, stored in itertools.islice(self.values(lambda name: True), _TELLING):
            try:
                record = Record(stored, self.fields)
            except InputError as error:
                raise self.refusal(at, error) from None
            if record.shares_its_prompt:
                unread |= dict.fromkeys(record.unread_texts())
        if unread:
            names = [shell.quoted(name.strip()) for name in unread]
            raise self.refusal(
                line,
                f"'chosen' and 'rejected' have no prompt, and {' or '.join(map(repr, unread))} may be it; "
                f"give --prompt-field {names[0] if len(names) == 1 else 'NAME'}, "
                f"or if the two texts are whole, --ignore {' --ignore '.join(names)}",
            )

    def _check_whole(self, line: int, first: Record) -> None:
        """Among other answers, one that begins with its prompt only quotes that."""
        for at, stored in itertools.islice(self.values(self.fields.may_use), _TELLING):
            try:
                if not Record(stored, self.fields).may_be_whole:
                    return
            except InputError as error:
                raise self.refusal(at, error) from None
        prompt, answer = first.layout.fields[:2]
        raise self.refusal(
            line,
            f"each {answer!r} begins with its {prompt!r}; if it is the whole text, call the two 'prompt' and "
            "'completion', or if a model is to repeat the prompt, "
            f"give --completion-field {shell.quoted(answer.strip())}",
        )

    def _may_have_answers(self, columns: Iterable[str]) -> bool:
        if self.header is not None:
            columns = self.header.names
        elif not self._is_columnar:
            return formats.has_key(self.text(), ANSWERING)
        return any(name.strip().lower() in ANSWERING for name in columns)

    def values(self, wanted: Callable[[str], bool], seen: Seen = unseen) -> Iterator[tuple[int, object]]:
        """The records as they are stored. Fields that are not `wanted` may be left out."""
        if self._is_columnar:
            return formats.columnar_rows(self.path, wanted, seen)
        if self.header is not None:
            return formats.table_rows(self.path, self.text(seen), self.header)
        return formats.json_values(self.path, self.text(seen))

    def place(self, line: int) -> str:
        return f"{'row' if self._is_columnar else 'line'} {line}"

    def refusal(self, line: int, cause: object) -> InputError:
        return InputError(f"{self}, {self.place(line)}: {cause}")

    @property
    def _is_columnar(self) -> bool:
        return formats.suffix(self.path) in formats.COLUMNAR


@dataclass(frozen=True)
class Manual(DataFile):
    """The data when there is none."""

    path: Path = Path("the manual that comes with Python")

    def size(self) -> int:
        return sum(map(len, python_manual()))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256("".join(python_manual()).encode()).hexdigest()

    def text(self, seen: Seen = unseen) -> Iterator[str]:
        return python_manual()


def unwatched(done: int, total: int) -> None:
    """The progress that nobody follows."""


def through(files: Sequence[DataFile], progress: Progress) -> Iterator[tuple[DataFile, Seen]]:
    """Each file, with what its reader reports to."""
    *firsts, total = itertools.accumulate((file.size() for file in files), initial=0)

    def seen(first: int, done: int) -> None:
        if done:
            progress(first + done, total)

    progress(0, total)
    for file, first in zip(files, firsts, strict=True):
        yield file, partial(seen, first)
