"""A limit on waits within NCCL, which has none of its own and cannot be interrupted."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpudrop.base.errors import DeviceError, InputError

_VARIABLE = "GPUDROP_NCCL_TIMEOUT"
_USUAL_SECONDS = "600"


class TimeLimit:
    """`abort` is called from another thread, and ends the process."""

    def __init__(self, abort: Callable[[DeviceError], object]) -> None:
        self._abort = abort
        given = os.environ.get(_VARIABLE) or _USUAL_SECONDS
        try:
            self._seconds = float(given)
        except ValueError:
            self._seconds = math.nan
        if not self._seconds > 0:
            raise InputError(f"{_VARIABLE} must be a number of seconds above 0, not {given!r}")

    @contextmanager
    def on(self, what: str) -> Iterator[None]:
        error = DeviceError(
            f"NCCL took over {self._seconds:g} seconds to {what}; NCCL_DEBUG=INFO shows its routes, "
            f"NCCL_P2P_DISABLE=1 avoids the direct one between cards, and {_VARIABLE} allows more seconds"
        )
        timer = threading.Timer(min(self._seconds, threading.TIMEOUT_MAX), self._abort, [error])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
