"""Files that a crash leaves old or new but never torn, and errors that name the path and the cause."""

import errno
import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import FileLock, Timeout

from gpudrop.base.errors import InputError

PARTIAL = ".partial"  # ends the name of whatever is not yet whole, or no longer
_JSON_BYTES = 2**26
# How Windows and some mounted drives say that they do not sync folders.
_NO_SYNC = {errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM}

Value = TypeVar("Value")


@contextmanager
def failing_to(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {verb} {path}: {error.strerror or error}") from error


def sync_file(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the names in a folder last through a power cut, where the system can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    with failing_to("write", path):
        try:
            partial.write_bytes(content)
            sync_file(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(path.parent)


def encode_json(value: object) -> bytes:
    """The standard library writes it, as it can spell a path that is not valid UTF-8."""
    return json.dumps(msgspec.to_builtins(value), indent=2).encode() + b"\n"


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


LOCK = "run.lock"
_NO_LOCKS = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP}

_log = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path, refusal: str | None = None) -> Iterator[None]:
    with ExitStack() as held:
        with failing_to("lock", folder / LOCK):
            try:
                held.enter_context(FileLock(folder / LOCK, timeout=0))
            except Timeout:
                raise InputError(
                    refusal or f"{folder} is in use: another process is training that run"
                ) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                _log.warning("the drive of %s has no locks, so take care to start no second writer", folder)
        yield
