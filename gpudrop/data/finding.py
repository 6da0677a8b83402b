"""From the names that a person gives to files of a known layout. Its name and its first record tell what a file is."""

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpudrop.base.errors import InputError
from gpudrop.data import hub, paths
from gpudrop.data.files import DataFile
from gpudrop.data.layouts import Fields, Form, Layout, has_layout, layout_of, passed_over
from gpudrop.data.records import as_object
from gpudrop.data.tables import Header, find_header
from gpudrop.data.text import check_encoding, read_text, reading

TRAINING = ("train", "training")
VALIDATION = ("validation", "valid", "val", "dev", "test")

_BEGINNING = 2**12  # the characters that are looked at, to tell text from records
_PACKED = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".7z")
_NOT_TEXT = (".pdf", ".doc", ".docx", ".odt", ".ods", ".epub", ".xls", ".xlsx", ".pkl", ".pt", ".npz")
_POINTERS = {  # how each begins, and the command that fetches what it stands for
    b"version https://git-lfs.github.com/spec/": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}
_NO_COLUMNS = (
    "is read as one plain text, as it has no column of a usual name; for its rows to be records, "
    "give --text-field, or --prompt-field and --completion-field"
)
_LIKE_JSON = (
    "is read as one plain text, though it begins as JSON; for it to be records, end its name in .jsonl"
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finder:
    """Unless we `insist`, the `fields` are only for a file whose first record has them."""

    fields: Fields = field(default_factory=Fields)
    encoding: str | None = None
    insist: bool = True

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if self.fields.text and (self.fields.prompt or self.fields.completion):
            raise InputError("give --text-field, or else --prompt-field and --completion-field")
        if self.fields.prompt and self.fields.prompt == self.fields.completion:
            raise InputError("--prompt-field and --completion-field must name two different fields")

    def find(self, names: Iterable[str], splits: Sequence[str] = TRAINING) -> list[DataFile]:
        """Of a data set that has several `splits`, the first of these."""
        hints: dict[str, DataFile] = {}
        files = [self._laid_out(file, hints) for name in names for file in self._files(name, splits)]
        for hint, file in hints.items():
            _log.warning("%s %s", file, hint)
        return files

    def check_used(self, files: Sequence[DataFile]) -> None:
        """A field that no file can have is a mistake."""
        named = [part for part, name in self.fields._asdict().items() if name and self.insist]
        if named and not any(file.has_records for file in files):
            found = f"{files[0]} has none with that field" if files else "no data is given"
            raise InputError(f"--{named[0]}-field is for JSONL and other files of records, and {found}")

    def _files(self, name: str, splits: Sequence[str]) -> Iterator[DataFile]:
        if hub.is_address(name):
            found = hub.fetch(name, splits).items()
            return (DataFile(path, encoding=self.encoding, address=address) for address, path in found)
        return (
            DataFile(path, encoding=self.encoding) for path in paths.expand([name], splits, self._is_table)
        )

    def _laid_out(self, file: DataFile, hints: dict[str, DataFile]) -> DataFile:
        """Each of the `hints` is given once, for the first file that calls for it."""
        _check_readable(file.path)
        suffix = paths.suffix(file.path)
        if suffix in paths.TOKENS:
            return replace(file, layout=Layout(Form.TOKENS))
        if suffix in paths.TABLES:
            if (header := self._header(file.path)) is None:
                hints.setdefault(_NO_COLUMNS, file)
                return file
            file = replace(file, header=header)
        elif suffix not in (*paths.JSON, *paths.COLUMNAR):
            if (misnamed := self._misnamed(file, hints)) is None:
                return file
            file = misnamed
        return replace(file, layout=self._layout(file, hints))

    def _layout(self, file: DataFile, hints: dict[str, DataFile]) -> Layout:
        if (first := next(file.values(self.fields.may_use), None)) is None:
            raise InputError(f"{file} is empty: it holds no records")
        line, record = first
        try:
            names = file.header.names if file.header else list(as_object(record, "a record"))
            layout = layout_of(
                names, self.fields if self.insist or has_layout(names, self.fields) else Fields()
            )
            if twice := [name for name in layout.fields if names.count(name) > 1]:
                raise InputError(f"two columns are named {twice[0]!r}; rename one")
        except InputError as error:
            raise file.refusal(file.header.line if file.header else line, error) from None
        if not any(self.fields) and (hint := passed_over(names, layout)):
            hints.setdefault(hint, file)
        return layout

    def _misnamed(self, file: DataFile, hints: dict[str, DataFile]) -> DataFile | None:
        """A file that is named as text, if it holds records: in JSON, or as a spreadsheet saves them as text."""
        beginning = next(file.text())[:_BEGINNING]
        if beginning.lstrip().startswith(("{", "[")):
            first, is_whole = _first_object(file)
            if first is not None and is_whole and self._suits(first):
                return file
            if first is not None:
                hints.setdefault(_LIKE_JSON, file)
        header = find_header(file.path, [beginning.partition("\n")[0]], self._suits)
        return replace(file, header=header) if header and header.delimiter == "\t" else None

    def _is_table(self, path: Path) -> bool:
        """One that cannot be read is kept, to be refused with the cause."""
        with suppress(InputError):
            return self._header(path) is not None
        return True

    def _header(self, path: Path) -> Header | None:
        return find_header(path, read_text(path, encoding=self.encoding), self._suits)

    def _suits(self, names: Collection[str]) -> bool:
        """The usual fields count even if others are named, so that a misspelt one is refused."""
        return has_layout(names, self.fields) or has_layout(names, Fields())


def _check_readable(path: Path) -> None:
    suffix = paths.suffix(path)
    if suffix in _PACKED or (suffix in (*paths.TOKENS, *paths.COLUMNAR) and suffix != path.suffix.lower()):
        raise InputError(
            f"{path} must be unpacked first: only text, JSON and tables are read packed, from gzip or Zstandard"
        )
    if suffix in _NOT_TEXT:
        raise InputError(
            f"{path} is in a format that gpudrop does not read; save it as text or JSONL, or a sheet as CSV"
        )
    with reading(path), path.open("rb") as file:
        head = file.read(64).removeprefix(b"\xef\xbb\xbf")
    for beginning, (kind, command) in _POINTERS.items():
        if head.startswith(beginning):
            raise InputError(
                f"{path} is a {kind} pointer, and not the data itself; fetch that with `{command}`"
            )


def _first_object(file: DataFile) -> tuple[dict[str, object] | None, bool]:
    """The JSON object that a text begins with, if any, and whether another one or the end comes next."""
    first = None
    try:
        for _, value in itertools.islice(file.values(bool), 2):
            first = first or as_object(value, "a record")
    except InputError:
        return first, False
    return first, True
