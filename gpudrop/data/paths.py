"""From the files, folders and globs that a person names to files, in the same order on every system."""

import glob
import logging
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from gpudrop.base.errors import InputError
from gpudrop.data.text import BlankError, read_text, read_whole, reading

TEXT = (".txt", ".text", ".md", ".rst")
JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
COLUMNAR = (".parquet", ".arrow")
TOKENS = (".bin", ".npy")
DATA = (*TEXT, *JSON, ".parquet", *TOKENS)  # what a folder gives, besides tables of records
_RUN = {"run.json", "metrics.jsonl"}  # a folder with these is one of our own runs, and not data
_SAVED = {
    "state.json",
    "dataset_info.json",
}  # `save_to_disk` of the library datasets leaves these for each split,
_SAVED_SPLITS = "dataset_dict.json"  # and this above them

_log = logging.getLogger(__name__)


def suffix(path: Path) -> str:
    """The one that tells the format. A `.gz` or `.zst` may follow it, and so may the `.txt` that Notepad adds."""
    name = Path(path.name.lower().removesuffix(".gz").removesuffix(".zst"))
    inner = Path(name.stem).suffix
    return inner if name.suffix == ".txt" and inner in (*JSON, *TABLES) else name.suffix


def may_exist(name: str) -> bool:
    return os.path.exists(name) or _as_glob(name) is not None


def expand(
    names: Iterable[str], splits: Sequence[str] = (), is_table: Callable[[Path], bool] = bool
) -> list[Path]:
    """A folder gives a CSV or TSV file only if it `is_table`, and of a saved data set the first of these `splits`."""
    return [path for name in names for path in _files(name, splits, is_table)]


def _files(name: str, splits: Sequence[str], is_table: Callable[[Path], bool]) -> list[Path]:
    path = Path(name)
    if os.path.isdir(name):
        return _chosen(path, _in_folder(path, splits, is_table))
    if found := _as_glob(name):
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
    pattern = str(Path(name).relative_to(root)) if root else ""
    return (root, pattern) if root and any(mark in pattern for mark in "*?[") else None


def _chosen(name: Path, found: Iterable[Path]) -> list[Path]:
    files = sorted((path for path in found if not _is_blank(path)), key=lambda path: path.parts)
    if not files:
        raise InputError(
            f"there is no data in {name}: a folder gives its {', '.join(DATA)} files and its tables, "
            "and a glob such as 'src/**/*.py' any that it matches"
        )
    return files


def _in_folder(folder: Path, splits: Sequence[str], is_table: Callable[[Path], bool]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error

    def is_data(path: Path) -> bool:
        return (
            suffix(path) in DATA or path.suffix.lower() in TEXT or (suffix(path) in TABLES and is_table(path))
        )

    others, walked = [], set()  # links can lead to a folder twice, or round in a circle
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in walked or set(names) >= _RUN:
            folders.clear()
            continue
        walked.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if _SAVED_SPLITS in names:
            folders[:] = _one_split(parent, folders, splits)
            continue
        if set(names) >= _SAVED:
            yield from _saved(Path(parent))
            continue
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            if os.path.isfile(path) and is_data(path):
                yield path
            else:
                others.append(path)
    if others:
        _log.warning(
            "files of other kinds in %s are left out: %d, such as %s", folder, len(others), min(others)
        )


def _one_split(parent: str, folders: list[str], splits: Sequence[str]) -> list[str]:
    chosen = next(([split] for split in splits if split in folders), folders)
    if others := [folder for folder in folders if folder not in chosen]:
        _log.warning(
            "of the splits in %s, %s is read and the others are left out: %s",
            parent,
            *chosen,
            ", ".join(others),
        )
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


def _is_blank(path: Path) -> bool:
    """A file that is bad in any other way is refused when its turn comes."""
    with suppress(InputError):
        try:
            return not any(piece.strip() for piece in read_text(path))
        except BlankError:
            return True
    return False
