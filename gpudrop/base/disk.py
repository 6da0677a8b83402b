"""The one way to the disk. What is written here is old or new after a crash, and never torn.

A file or a folder is filled under a partial name of its own, synced, renamed, and its new name is synced. It then
*lasts* through a power cut. `docs/internals/disk.md` says who relies on what, and how that is tested.
"""

import atexit
import errno
import filecmp
import glob
import json
import logging
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import platformdirs

from gpudrop.base.errors import InputError

PARTIAL = ".partial"  # ends the name of whatever is not yet whole, or no longer
LOCK = "run.lock"
_ANY_TAG = "[0-9a-f]" * 8
_JSON_BYTES = 2**26
# How Windows and some mounted drives say that they do not sync folders, or have no locks.
_NO_SYNC = {errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM}
_NO_LOCKS = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP}
# Windows renames nothing that is open, and its virus scanner and its indexer open each new file for a moment.
_PATIENCE = 10 if os.name == "nt" else 0  # seconds

Value = TypeVar("Value")

_log = logging.getLogger(__name__)


@contextmanager
def failing_to(verb: str, path: Path) -> Iterator[None]:
    """Turn an `OSError` into an error that names the path and the cause."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {verb} {path}: {error.strerror or error}") from error


def read_json(path: Path, kind: type[Value]) -> Value:
    with failing_to("read", path):
        if not path.is_file():
            raise InputError(f"cannot read {path}: there is no such file")
        if path.stat().st_size > _JSON_BYTES:
            raise InputError(f"cannot read {path}: it is larger than {_JSON_BYTES:,} bytes")
        text = path.read_bytes()
    try:
        stored: Any = json.loads(text)
        return msgspec.convert(stored, kind)
    except (ValueError, OverflowError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def encode_json(value: object) -> bytes:
    """The standard library writes it, as it can spell a path that is not valid UTF-8."""
    return json.dumps(msgspec.to_builtins(value), indent=2).encode() + b"\n"


# Writing


def write_whole(path: Path, content: bytes, mode: int = 0o666) -> None:
    with failing_to("write", path), whole_file(path) as partial:
        partial.touch(mode)
        partial.write_bytes(content)


@contextmanager
def whole_file(path: Path, *, lasting: bool = True) -> Iterator[Path]:
    """A file to write, which then replaces `path`. A cache that checks what it reads need not be `lasting`."""
    partial = _partial(path)
    try:
        yield partial
        if lasting:
            sync(partial)
        _patiently(partial.replace, path)
    finally:
        partial.unlink(missing_ok=True)
    if lasting:
        sync(path.parent)


@contextmanager
def whole_folder(path: Path, *, lasting: bool = True, mode: int = 0o777) -> Iterator[Path]:
    """A folder to fill with files, which then gets the new name `path`."""
    partial = _partial(path)
    partial.mkdir(mode)
    try:
        yield partial
        if lasting:
            for file in partial.iterdir():
                sync(file)
            sync(partial)
        _patiently(partial.rename, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if lasting:
        sync(path.parent)


class Held:
    """A file that is held open, so that it can be kept though another process has deleted it since."""

    def __init__(self, path: Path) -> None:
        with failing_to("read", path):
            self._path, self._file = path.absolute(), path.open("rb")
        weakref.finalize(self, self._file.close)

    def keep_in(self, folder: Path) -> None:
        """As the one file of a new folder: a hard link, which takes no room, or failing that a copy."""
        status = os.fstat(self._file.fileno())
        with whole_folder(folder) as partial:
            kept = partial / self._path.name
            with suppress(OSError):
                # One that we may not write cannot be synced.
                if os.path.samestat(status, self._path.stat()) and os.access(self._path, os.W_OK):
                    os.link(self._path, kept)
                    return
            kept.touch(status.st_mode & 0o666 | 0o600)
            self._file.seek(0)
            with kept.open("wb") as copy:
                shutil.copyfileobj(self._file, copy)


def make_folder(folder: Path) -> None:
    """With its parents. One that is there is made to last too, as whoever made it may not have."""
    new_parents = [parent for parent in folder.parents if not parent.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in (folder, *new_parents):
        sync(each.parent)


def append(path: Path, content: bytes) -> None:
    """Readers see it at once, and it outlives this process. Until a `sync`, a power cut may tear it."""
    with failing_to("write", path), path.open("ab") as file:
        file.write(content)


def sync(path: Path) -> None:
    """Make a file's bytes last, or the names in a folder where the system can."""
    if not path.is_dir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise


def _patiently(rename: Callable[[Path], object], path: Path) -> None:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            rename(path)
            return
        time.sleep(0.02)
    rename(path)


def _partial(path: Path) -> Path:
    """No two writers share one."""
    return path.with_name(f"{path.name}.{os.urandom(4).hex()}{PARTIAL}")


# Removing


def remove(path: Path) -> None:
    """For good, if it is there. A folder loses its name first, so that no half of it is ever found."""
    partial = _partial(path)
    if path.is_dir():
        path.rename(partial)
    elif os.path.lexists(path):
        path.unlink()
    else:
        return
    sync(path.parent)
    _delete(partial)


def set_aside(path: Path, aside: Path) -> None:
    """Give it another name, in place of whatever has that. A power cut may undo this."""
    _delete(aside)
    _patiently(path.rename, aside)


def sweep(folder: Path, pattern: str = "*") -> None:
    """Delete what dead writers left in a folder. The caller knows that no living one is at work there."""
    for leftover in folder.glob(pattern + PARTIAL):
        with suppress(PermissionError):  # Windows, while something reads it; it is in nobody's way
            _delete(leftover)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


# One writer at a time


@contextmanager
def locked(folder: Path, refusal: str | None = None) -> Iterator[None]:
    """Be a folder's only writer, or be refused."""
    with _lock(folder / LOCK, refusal or f"{folder} is in use: another process is training that run"):
        with failing_to("clean", folder):
            sweep(folder, f"*.{_ANY_TAG}")
        yield


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Wait to be a file's only writer, in a folder that is not ours alone."""
    lock = path.with_name(f"{path.name}.lock")
    with _lock(lock, None):
        try:
            sweep(path.parent, f"{glob.escape(path.name)}*")
            yield
        finally:
            with suppress(OSError):  # Windows deletes no open file, and there the library does it
                lock.unlink()


@contextmanager
def _lock(file: Path, refusal: str | None) -> Iterator[None]:
    """With no `refusal`, it waits."""
    from filelock import FileLock, Timeout  # it imports asyncio, which is slow

    with ExitStack() as held:
        with failing_to("lock", file):
            try:
                held.enter_context(FileLock(file).acquire(blocking=refusal is None))
            except Timeout:
                raise InputError(refusal) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                _log.warning(
                    "the drive of %s has no locks, so take care to start no second writer", file.parent
                )
        yield


class Staging:
    """Files that are written apart, and then join a folder that may be someone else's, replacing nothing.

    They are written in `folder`, inside the `work` folder, which lies where they are to go.
    """

    def __init__(self, place: Path, name: str) -> None:
        self.work = place / (name + PARTIAL)
        self.folder = self.work / "files"

    @property
    def is_unfinished(self) -> bool:
        """Whether a writer is at work or has died. Some of its files may be in place."""
        return self.work.is_dir()

    @contextmanager
    def held(self, refusal: str) -> Iterator[None]:
        """If this finishes a dead writer's work and fails too, the work stays unfinished."""
        stays = self.is_unfinished
        make_folder(self.work)
        with ExitStack() as lock:
            lock.enter_context(locked(self.work, refusal))
            try:
                _delete(self.folder)
                self.folder.mkdir()
                yield
                stays = False
            finally:
                shutil.rmtree(self.folder, ignore_errors=True)
                lock.close()  # Windows deletes no open file
                if not stays:
                    shutil.rmtree(self.work, ignore_errors=True)

    def publish(self, last: Collection[str]) -> None:
        """Move files and folders into place: those named `last` once the others last, and none if that fails.

        One that is there with the same bytes is left. One with other bytes is a `FileExistsError`.
        """
        place, new = self.work.parent, []
        for file in sorted(self.folder.iterdir()):
            if not os.path.lexists(place / file.name):
                for each in (*file.glob("*"), file):
                    sync(each)
                new.append(file.name)
            elif not _is_copy(place / file.name, file):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(place / file.name))
        with ExitStack() as undo:

            def move(names: list[str]) -> None:
                for name in names:
                    _patiently((self.folder / name).rename, place / name)
                    undo.callback(_delete, place / name)

            move([name for name in new if name not in last])
            sync(place)
            move([name for name in new if name in last])
            sync(place)
            undo.pop_all()


def _is_copy(path: Path, original: Path) -> bool:
    if original.is_dir() and path.is_dir():
        names = {*os.listdir(original), *os.listdir(path)}
        return all(_is_copy(path / name, original / name) for name in names)
    return path.is_file() and original.is_file() and filecmp.cmp(path, original, shallow=False)


# The user's cache


def user_cache(name: str) -> Path:
    return Path(platformdirs.user_cache_dir("gpudrop")) / name


def writable_cache(folder: Path) -> Path:
    """That folder, or one for this process alone if it cannot be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        _log.warning("the cache will not be kept, as %s cannot be written: %s", folder, error.strerror)
        folder = Path(tempfile.mkdtemp(prefix="gpudrop-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
