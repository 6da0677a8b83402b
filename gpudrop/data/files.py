"""The files of a data set, each of a known form."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpudrop.data import paths
from gpudrop.data.jsonl import json_values
from gpudrop.data.parquet import parquet_rows
from gpudrop.data.records import FIELDS, Content, Form, content, form_of
from gpudrop.data.text import Seen, python_manual, read_text, reading
from gpudrop.errors import InputError

_PACKED = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z")
_NOT_TEXT = (".pdf", ".doc", ".docx", ".odt", ".epub", ".xls", ".xlsx", ".arrow", ".pkl", ".pt", ".npz")
_TABLES = (".csv", ".tsv")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataFile:
    path: Path
    form: Form = Form.TEXT
    text_field: str | None = None

    @classmethod
    def of(cls, path: Path, text_field: str | None, *, insist: bool = True) -> DataFile:
        """The name tells the format, and the first record what the records hold.

        Unless we `insist`, the `text_field` is only for a file whose first record has it.
        """
        suffix = paths.suffix(path)
        if suffix in _PACKED or (suffix in (*paths.TOKENS, *paths.PARQUET) and path.suffix.lower() == ".gz"):
            raise InputError(f"{path} must be unpacked first: only text and JSON are read packed, from gzip")
        if suffix in _NOT_TEXT:
            raise InputError(f"{path} is in a format that gpudrop does not read; save it as text or JSONL")
        if suffix in _TABLES:
            _log.warning("%s is read as one plain text; for rows to be records, save it as JSONL", path)
        if suffix not in (*paths.JSON, *paths.PARQUET):
            return cls(path, Form.TOKENS if suffix in paths.TOKENS else Form.TEXT)
        file = cls(path, Form.DOCUMENTS, text_field)
        for line, record in file._values(lambda done: None):
            if text_field and not insist and isinstance(record, dict) and text_field not in record:
                return cls.of(path, None)
            try:
                return replace(file, form=form_of(record, text_field))
            except InputError as error:
                raise file.refusal(line, error) from None
        raise InputError(f"{path} is empty: it holds no records")

    @property
    def has_records(self) -> bool:
        return self.form not in (Form.TEXT, Form.TOKENS)

    @property
    def has_answers(self) -> bool:
        return self.form in (Form.COMPLETIONS, Form.CHATS)

    def size(self) -> int:
        with reading(self.path):
            return self.path.stat().st_size

    def digest(self) -> str:
        with reading(self.path), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def text(self, seen: Seen) -> Iterator[str]:
        return read_text(self.path, seen)

    def records(self, seen: Seen) -> Iterator[tuple[int, Content]]:
        """Each with its line, or in Parquet its row."""
        for line, record in self._values(seen):
            try:
                found = content(record, self.form, self.text_field)
            except InputError as error:
                raise self.refusal(line, error) from None
            yield line, found

    def refusal(self, line: int, cause: InputError) -> InputError:
        return InputError(f"{self.path}, {'row' if self._is_parquet else 'line'} {line}: {cause}")

    @property
    def _is_parquet(self) -> bool:
        return paths.suffix(self.path) in paths.PARQUET

    def _values(self, seen: Seen) -> Iterator[tuple[int, object]]:
        if self._is_parquet:
            return parquet_rows(self.path, [self.text_field] if self.text_field else FIELDS, seen)
        return json_values(self.path, self.text(seen))


@dataclass(frozen=True)
class Manual(DataFile):
    """The data when there is none."""

    path: Path = Path("the manual that comes with Python")

    def size(self) -> int:
        return sum(map(len, python_manual()))

    def digest(self) -> str:
        return hashlib.sha256("".join(python_manual()).encode()).hexdigest()

    def text(self, seen: Seen) -> Iterator[str]:
        return python_manual()


def find_files(names: Iterable[str], text_field: str | None, *, insist: bool = True) -> list[DataFile]:
    return [DataFile.of(path, text_field, insist=insist) for path in paths.expand(names)]


def check_text_field(text_field: str | None, files: Sequence[DataFile]) -> None:
    """A field that no file can have is a mistake."""
    if text_field and not any(file.has_records for file in files):
        found = f"{files[0].path} is named as none of them" if files else "no data is given"
        raise InputError(f"--text-field is for JSONL, JSON and Parquet, and {found}")
