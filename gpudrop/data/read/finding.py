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
from gpudrop.data.read.records import Fields, Form, Layout, as_object, has_layout, layout_of, passed_over
from gpudrop.data.read.text import BlankError, check_encoding, read_text, read_whole, reading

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

_RUN = {"run.json", "metrics.jsonl"}  # a folder with these is one of our own runs, and not data
# `save_to_disk` of the library datasets leaves the first for each split, and the second above them.
_SAVED = {"state.json", "dataset_info.json"}
_SAVED_SPLITS = "dataset_dict.json"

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

    def _files(self, name: str, splits: Sequence[str]) -> Iterator[DataFile]:
        if hub.is_address(name):
            found = hub.fetch(name, splits).items()
            return (DataFile(path, encoding=self.encoding, address=address) for address, path in found)
        return (DataFile(path, encoding=self.encoding) for path in expand([name], splits, self._is_table))

    def _laid_out(self, file: DataFile, hints: dict[str, DataFile]) -> DataFile:
        """Each of the `hints` is given once, for the first file that calls for it."""
        _check_readable(file.path)
        suffix = formats.suffix(file.path)
        if suffix in formats.TOKENS:
            return replace(file, layout=Layout(Form.TOKENS))
        if suffix in formats.TABLES:
            header = self._header(file.path)
            if header is None:
                hints.setdefault(_NO_COLUMNS, file)
                return file
            file = replace(file, header=header)
        elif suffix not in (*formats.JSON, *formats.COLUMNAR):
            misnamed = self._misnamed(file, hints)
            if misnamed is None:
                return file
            file = misnamed
        return replace(file, layout=self._layout(file, hints))

    def _layout(self, file: DataFile, hints: dict[str, DataFile]) -> Layout:
        first = next(file.values(self.fields.may_use), None)
        if first is None:
            raise InputError(f"{file} is empty: it holds no records")
        line, record = first
        try:
            if file.header:
                line, names = file.header.line, file.header.names
            else:
                names = list(as_object(record, "a record"))
            if self.insist or has_layout(names, self.fields):
                layout = layout_of(names, self.fields)
            else:
                layout = layout_of(names, Fields())
            for name in layout.fields:
                if names.count(name) > 1:
                    raise InputError(f"two columns are named {name!r}; rename one")
        except InputError as error:
            raise file.refusal(line, error) from None
        hint = passed_over(names, layout)
        if hint and not self.fields.named:
            hints.setdefault(hint, file)
        return layout._replace(ignore=self.fields.ignore)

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


def may_exist(name: str) -> bool:
    return os.path.exists(name) or _as_glob(name) is not None


def expand(
    names: Iterable[str], splits: Sequence[str] = (), is_table: Callable[[Path], bool] = bool
) -> list[Path]:
    """A folder gives a CSV or TSV file only if it `is_table`, and of a saved data set the first of these `splits`."""
    return [path for name in names for path in _paths(name, splits, is_table)]


def _paths(name: str, splits: Sequence[str], is_table: Callable[[Path], bool]) -> list[Path]:
    path = Path(name)
    if os.path.isdir(name):
        return _chosen(path, _in_folder(path, splits, is_table))
    found = _as_glob(name)
    if found:
        root, pattern = found
        matches = (root / match for match in glob.glob(pattern, root_dir=root, recursive=True))
        return _chosen(path, (match for match in matches if os.path.isfile(match)))
    with reading(path):
        if not stat.S_ISREG(os.stat(name).st_mode):
            raise InputError(
                f"{path} is not an ordinary file, and data is read more than once; save it first"
            )
    return [path]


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


def _chosen(name: Path, found: Iterable[Path]) -> list[Path]:
    files = sorted((path for path in found if not _is_blank(path)), key=lambda path: path.parts)
    if not files:
        raise InputError(
            f"there is no data in {name}: a folder gives its {', '.join(formats.DATA)} files and its tables, "
            "and a glob such as 'src/**/*.py' any that it matches"
        )
    return files


def _is_blank(path: Path) -> bool:
    """A file that is bad in any other way is refused when its turn comes."""
    with suppress(InputError):
        try:
            return not any(piece.strip() for piece in read_text(path))
        except BlankError:
            return True
    return False


def _in_folder(folder: Path, splits: Sequence[str], is_table: Callable[[Path], bool]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error

    def is_data(path: Path) -> bool:
        if formats.suffix(path) in formats.DATA or path.suffix.lower() in formats.TEXT:
            return True
        return formats.suffix(path) in formats.TABLES and is_table(path)

    others = []
    walked = set()  # links can lead to a folder twice, or round in a circle
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in walked or set(names) >= _RUN:
            folders.clear()
            continue
        walked.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if _SAVED_SPLITS in names:
            folders[:] = _one_split(parent, folders, splits)
        elif set(names) >= _SAVED:
            yield from _saved(Path(parent))
        else:
            for path in (Path(parent, name) for name in names if not name.startswith(".")):
                if os.path.isfile(path) and is_data(path):
                    yield path
                else:
                    others.append(path)
    if others:
        hint = "files of other kinds in %s are left out: %d, such as %s"
        _log.warning(hint, folder, len(others), min(others))


def _one_split(parent: str, folders: list[str], splits: Sequence[str]) -> list[str]:
    chosen = next(([split] for split in splits if split in folders), folders)
    others = ", ".join(folder for folder in folders if folder not in chosen)
    if others:
        hint = "of the splits in %s, %s is read and the others are left out: %s"
        _log.warning(hint, parent, *chosen, others)
    return chosen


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
