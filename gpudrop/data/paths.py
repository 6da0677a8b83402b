"""From the files, folders and globs that a person names to files, in the same order on every system."""

import glob
import logging
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gpudrop.data.text import BlankError, read_text, reading
from gpudrop.errors import InputError

TEXT = (".txt", ".text", ".md", ".rst")
JSON = (".jsonl", ".ndjson", ".json")
PARQUET = (".parquet",)
TOKENS = (".bin", ".npy")
_DATA = (*TEXT, *JSON, *PARQUET, *TOKENS)
_RUN = {"run.json", "metrics.jsonl"}  # a folder with these is one of our own runs, and not data

_log = logging.getLogger(__name__)


def suffix(path: Path) -> str:
    """The one that tells the format, which a `.gz` may follow."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def may_exist(name: str) -> bool:
    return os.path.exists(name) or _as_glob(name) is not None


def expand(names: Iterable[str]) -> list[Path]:
    return [path for name in names for path in _files(name)]


def _files(name: str) -> list[Path]:
    path = Path(name)
    if os.path.isdir(name):
        return _chosen(path, _in_folder(path))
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
            f"there is no data in {name}: a folder gives its {', '.join(_DATA)} files, "
            "and a glob such as 'src/**/*.py' any that it matches"
        )
    return files


def _in_folder(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error

    others, walked = [], set()  # links can lead to a folder twice, or round in a circle
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in walked or set(names) >= _RUN:
            folders.clear()
            continue
        walked.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            if suffix(path) in _DATA and os.path.isfile(path):
                yield path
            else:
                others.append(path)
    if others:
        _log.warning(
            "files of other kinds in %s are left out: %d, such as %s", folder, len(others), min(others)
        )


def _is_blank(path: Path) -> bool:
    """A file that is bad in any other way is refused when its turn comes."""
    with suppress(InputError):
        try:
            return not any(piece.strip() for piece in read_text(path))
        except BlankError:
            return True
    return False
