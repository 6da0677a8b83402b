"""One writer a folder. The system lets go of the lock when its process ends, however that comes about."""

import errno
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from gpudrop.errors import InputError
from gpudrop.runs.storage.disk import failing_to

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
