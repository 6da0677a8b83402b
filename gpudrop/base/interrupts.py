"""Ctrl-C and the other signals to stop: held back while state is half changed, or until an update is saved."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver an interrupt that comes inside the block when the block ends."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # only the main thread is ever interrupted, and only by a Python handler
        return
    held: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for number in held:
            handler(number, None)


# Windows has no SIGHUP, and only it has SIGBREAK, which is Ctrl-Break.
_STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]


@contextmanager
def catching_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """One that is ignored, as SIGHUP is under `nohup`, stays so."""
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():  # no other is ever interrupted
            for number in _STOPS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    handlers.callback(signal.signal, number, signal.signal(number, handler))
        yield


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
    """Hold the first signal back until the block ends: then Ctrl-C is a `KeyboardInterrupt`, and the others exit."""
    request = StopRequest()
    with catching_stop_signals(request.receive):
        yield request
    if request.signal == signal.SIGINT:
        raise KeyboardInterrupt
    if request.signal is not None:
        raise SystemExit(128 + request.signal)
