"""Ctrl-C and SIGTERM as requests to stop when the update in hand is saved."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_log = logging.getLogger(__name__)


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._acknowledged = False

    def receive(self, number: int, frame: object) -> None:
        if self.signal is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or number

    def acknowledge(self) -> None:
        """A handler cannot do this, as it may have interrupted another write to the terminal."""
        if self.signal is not None and not self._acknowledged:
            self._acknowledged = True
            _log.warning("stopping once this update is saved; Ctrl-C now leaves at once, without saving")


@contextmanager
def stopping_gently() -> Iterator[StopRequest]:
    """Hold the first signal back until the block ends: then Ctrl-C is a `KeyboardInterrupt`, and SIGTERM exits."""
    request = StopRequest()
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():  # no other is ever interrupted
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    handlers.callback(signal.signal, number, signal.signal(number, request.receive))
        yield request
    if request.signal == signal.SIGINT:
        raise KeyboardInterrupt
    if request.signal is not None:
        raise SystemExit(128 + request.signal)
