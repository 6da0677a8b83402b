"""From the files, folders, globs and addresses that a person names to files of a known layout.

They come in the same order on every system. Its name and its first record tell what a file is.
"""

import glob
import itertools
import logging
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from gpudrop.base.errors import InputError
from gpudrop.data.read import formats, hub
from gpudrop.data.read.files import DataFile
from gpudrop.data.read.records import Fields, Form, Layout, has_layout, unknown
from gpudrop.data.read.sets import CARD, TRAINING, DataSet, no_data
from gpudrop.data.read.text import BlankError, check_encoding, read_text, read_whole, reading
from gpudrop.data.read.turns import as_object, missing

_BEGINNING = 2**12  # the characters that are looked at, to tell text from records
_PACKED = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".7z")
_NOT_TEXT = (".pdf", ".doc", ".docx", ".odt", ".ods", ".epub", ".xls", ".xlsx", ".pkl", ".pt", ".npz")
_POINTERS = {  # how each begins, and the command that fetches what it stands for
    b"version https://git-lfs.github.com/spec/": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}
_LIKE_JSON = (
    "is read as one plain text, though it begins as JSON; for it to be records, end its name in .jsonl"
)

_RUN = {"run.json", "metrics.jsonl"}  # a folder with these is one of our own runs, and not data
_SAVED = {"state.json", "dataset_info.json"}  # datasets' `save_to_disk` leaves these in each split

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finder:
    """Unless we `insist`, the `fields` are only for a file whose first record has them."""

    fields: Fields = field(default_factory=Fields)
    encoding: str | None = None
    insist: bool = True
    _listings: "dict[str, hub.Listing | _Listing]" = field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if self.fields.text and (self.fields.prompt or self.fields.completion):
            raise InputError("give --text-field, or else --prompt-field and --completion-field")
        if self.fields.prompt and self.fields.prompt == self.fields.completion:
            raise InputError("--prompt-field and --completion-field must name two different fields")

    def find(self, names: Iterable[str], splits: Sequence[str] = TRAINING) -> list[DataFile]:
        """Of a data set that has several splits, the first of these kinds of `splits`."""
        return [file for group in self.find_each(names, splits) for file in group]

    def find_each(self, names: Iterable[str], splits: Sequence[str] = TRAINING) -> list[list[DataFile]]:
        hints: dict[str, DataFile] = {}
        files = [[self._laid_out(file, hints) for file in self._files(name, splits)] for name in names]
        for hint, file in hints.items():
            _log.warning("%s %s", file, hint)
        return files

    def check_used(self, files: Sequence[DataFile]) -> None:
        """A field that no file can have is a mistake."""
        named = list(self.fields.named)
        if named and self.insist and not any(file.has_records for file in files):
            found = f"{files[0]} has none with that field" if files else "no data is given"
            raise InputError(f"--{named[0]}-field is for JSONL and other files of records, and {found}")

    def has_validation(self, name: str) -> bool:
        """Whether it is a data set with a split of that name."""
        data_set = self._listing(name).data_set
        return data_set is not None and data_set.has_validation

    def _listing(self, name: str) -> "hub.Listing | _Listing":
        if name not in self._listings and hub.is_address(name):
            self._listings[name] = hub.Listing(name)
        elif name not in self._listings:
            self._listings[name] = _Listing(name, self._is_table)
        return self._listings[name]

    def _files(self, name: str, splits: Sequence[str]) -> Iterator[DataFile]:
        listing = self._listing(name)
        if isinstance(listing, hub.Listing):
            found = listing.fetch(splits).items()
            return (DataFile(path, encoding=self.encoding, address=address) for address, path in found)
        return (DataFile(path, encoding=self.encoding) for path in listing.paths(splits))

    def _laid_out(self, file: DataFile, hints: dict[str, DataFile]) -> DataFile:
        """Each of the `hints` is given once, for the first file that calls for it."""
        _check_readable(file.path)
        suffix = formats.suffix(file.path)
        if suffix in formats.TOKENS:
            return replace(file, layout=Layout(Form.TOKENS))
        if suffix in formats.TABLES:
            header = self._header(file.path)
            if header is None and self.fields.settled:
                return file
            if header is None:
                raise _no_columns(file, self.fields if self.insist else self.fields.unnamed())
            file = replace(file, header=header)
        elif suffix not in (*formats.JSON, *formats.COLUMNAR):
            misnamed = self._misnamed(file, hints)
            if misnamed is None:
                return file
            file = misnamed
        file = replace(file, fields=self._fields_of(file))
        return replace(file, layout=file.find_layout())

    def _fields_of(self, file: DataFile) -> Fields:
        if file.header:
            for name in filter(self.fields.may_use, file.header.names):
                if file.header.names.count(name) > 1:
                    raise file.refusal(file.header.line, f"two columns are named {name!r}; rename one")
            for name in self.fields.named.values():
                if self.insist and not has_layout(file.header.names, Fields(text=name)):
                    raise file.refusal(file.header.line, missing(name, file.header.names))
        if self.fields.named and not self.insist:
            for _, first in itertools.islice(file.values(self.fields.may_use), 1):
                if not (isinstance(first, dict) and has_layout(first, self.fields)):
                    return self.fields.unnamed()
        return self.fields

    def _misnamed(self, file: DataFile, hints: dict[str, DataFile]) -> DataFile | None:
        """A file that is named as text, if it holds records: in JSON, or as a spreadsheet saves them as text."""
        beginning = next(file.text())[:_BEGINNING]
        if beginning.lstrip().startswith(("{", "[")):
            first, is_whole = _first_object(file)
            if first is not None and is_whole and self._suits(first):
                return file
            if first is not None:
                hints.setdefault(_LIKE_JSON, file)
        header = formats.find_header(file.path, [beginning.partition("\n")[0]], self._suits)
        if header and header.delimiter == "\t":
            return replace(file, header=header)
        return None

    def _is_table(self, path: Path) -> bool:
        """One that cannot be read is kept, to be refused with the cause."""
        with suppress(InputError):
            return self._header(path) is not None
        return True

    def _header(self, path: Path) -> formats.Header | None:
        return formats.find_header(path, read_text(path, encoding=self.encoding), self._suits)

    def _suits(self, names: Collection[str]) -> bool:
        """The usual fields count even if others are named, so that a misspelt one is refused."""
        return has_layout(names, self.fields) or has_layout(names, Fields())


def _no_columns(file: DataFile, fields: Fields) -> InputError:
    header, is_table = formats.likely_header(file.path, file.text())
    cause = str(unknown(header.names, fields))
    if not is_table:
        cause += f"; if it is prose and no table, rename it {file.path.name.partition('.')[0]}.txt"
    return file.refusal(header.line, cause)


def may_exist(name: str) -> bool:
    return os.path.exists(name) or _as_glob(name) is not None


class _Listing:
    """What a path names: a file, the files of a glob, or a folder, which is a `data_set`.

    A folder gives a CSV or TSV file only if it `is_table`.
    """

    def __init__(self, name: str, is_table: Callable[[Path], bool]) -> None:
        self._name, self._is_table = name, is_table
        self._saved: set[Path] = set()
        self.data_set: DataSet | None = None
        if not os.path.isdir(name):
            return
        folder, card = Path(name), ""
        with reading(folder):
            sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in self._walk(folder)}
        if CARD in sizes:
            with reading(folder / CARD):
                card = (folder / CARD).read_text("utf-8-sig", errors="replace")
        self.data_set = DataSet(str(folder), sizes, lambda within: self._is_data(folder / within), card)

    def paths(self, splits: Sequence[str]) -> list[Path]:
        path = Path(self._name)
        if self.data_set is not None:
            return [path / within for within in self.data_set.files(splits)]
        found = _as_glob(self._name)
        if found:
            root, pattern = found
            matches = (root / match for match in glob.glob(pattern, root_dir=root, recursive=True))
            files = [match for match in matches if os.path.isfile(match) and not _is_blank(match)]
            if not files:
                raise no_data(path)
            return sorted(files, key=lambda file: file.parts)
        with reading(path):
            if not stat.S_ISREG(os.stat(self._name).st_mode):
                raise InputError(
                    f"{path} is not an ordinary file, and data is read more than once; save it first"
                )
        return [path]

    def _walk(self, folder: Path) -> Iterator[Path]:
        """All but what is hidden or blank, and runs."""

        def refuse(error: OSError) -> None:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error

        walked = set()  # links can lead to a folder twice, or round in a circle
        for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
            real = os.path.realpath(parent)
            if real in walked or set(names) >= _RUN:
                folders.clear()
                continue
            walked.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            if set(names) >= _SAVED:
                saved = _saved(Path(parent))
                self._saved.update(saved)
                yield from saved
                continue
            for path in (Path(parent, name) for name in names if not name.startswith(".")):
                if os.path.isfile(path) and not (_has_a_data_suffix(path) and _is_blank(path)):
                    yield path

    def _is_data(self, path: Path) -> bool:
        if formats.suffix(path) in formats.TABLES and path.suffix.lower() not in formats.TEXT:
            return self._is_table(path)
        return _has_a_data_suffix(path) or path in self._saved


def _has_a_data_suffix(path: Path) -> bool:
    return formats.suffix(path) in (*formats.DATA, *formats.TABLES) or path.suffix.lower() in formats.TEXT


def _as_glob(name: str) -> tuple[Path, str] | None:
    """A folder and a pattern within it. What exists stands for itself, whatever marks its name has."""
    if os.path.lexists(name):
        return None
    root = next(filter(os.path.isdir, Path(name).parents), None)
    if root is None:
        return None
    pattern = str(Path(name).relative_to(root))
    if not any(mark in pattern for mark in "*?["):
        return None
    return root, pattern


def _is_blank(path: Path) -> bool:
    """A file that is bad in any other way is refused when its turn comes."""
    with suppress(InputError):
        try:
            return not any(piece.strip() for piece in read_text(path))
        except BlankError:
            return True
    return False


def _saved(folder: Path) -> list[Path]:
    """The folder may hold other Arrow files too, which the library has cached there."""
    try:
        listed = msgspec.json.decode(read_whole(folder / "state.json"), type=_State).files
    except msgspec.DecodeError as error:
        raise InputError(f"cannot read {folder / 'state.json'}: {error}") from None
    return [folder / Path(file.filename).name for file in listed]


class _SavedFile(msgspec.Struct):
    filename: str


class _State(msgspec.Struct):
    files: list[_SavedFile] = msgspec.field(name="_data_files")


def _check_readable(path: Path) -> None:
    suffix = formats.suffix(path)
    if suffix in _PACKED or (
        suffix in (*formats.TOKENS, *formats.COLUMNAR) and suffix != path.suffix.lower()
    ):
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
