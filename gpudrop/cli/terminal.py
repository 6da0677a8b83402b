"""Results go to standard output and the rest to standard error, as plain text that cannot drive a terminal.

Either can go away under a command: a reader leaves, a terminal closes, a disk fills.
"""

import errno
import io
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, Self, TextIO, cast

import msgspec

from gpudrop.base import phases
from gpudrop.base.errors import GpudropError

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
# Unicode's controls of direction, under which a line can read as another.
_CONTROLS |= {
    code: f"\\u{code:04x}" for code in (0x61C, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2066, 0x206A))
}

_EARLY = 3  # updates, after which the time that is left is known well enough to be told
_PLAIN_LINES = 10
_LINE_SECONDS = 20  # of silence, after which a meter's next figures get a plain line
_MOST_SILENCE = 25  # seconds, after which a line comes with no new figures
_PATIENCE = 5  # seconds, after which a pipe hears of work that is usually quick
_BAR_WIDTH = 60
_SLOW_MEGABYTES = 4  # less data is read before a bar could be seen
_UNREAD = (errno.EPIPE, errno.EINVAL) if os.name == "nt" else (errno.EPIPE,)

_noted_at = time.monotonic()


class OutputError(GpudropError):
    """A result could not be written."""


class UnreadError(OutputError):
    """The reader of the results has left, as `head` does."""


def result(text: str) -> None:
    _deliver(f"{text}\n")


def json_result(value: object) -> None:
    """In ASCII, which any output can encode."""
    result(json.dumps(json.loads(msgspec.json.encode(value)), separators=(",", ":")))


def stream(pieces: Iterable[str]) -> None:
    """A result that is shown as it comes."""
    try:
        for piece in pieces:
            _deliver(piece)
    finally:
        _deliver("\n")


def note(text: str) -> None:
    global _noted_at
    _noted_at = time.monotonic()
    _write(sys.stderr, f"{text}\n")


def _silence() -> float:
    return time.monotonic() - _noted_at


@contextmanager
def never_silent() -> Iterator[None]:
    """Within it a pipe hears what is being done, however long that takes. A terminal has its bar."""
    ended = threading.Event()

    def tell() -> None:
        wait: float = _MOST_SILENCE
        while not ended.wait(wait):
            if _silence() >= _MOST_SILENCE:
                now = phases.current()
                place = ", ".join(filter(None, [now.name, now.reached]))
                note(f"{place}  {_duration(time.monotonic() - now.began)} so far")
            wait = _MOST_SILENCE - _silence()

    if sys.stderr.isatty():
        yield
        return
    teller = threading.Thread(target=tell, daemon=True)
    teller.start()
    try:
        yield
    finally:
        ended.set()
        teller.join()


@contextmanager
def waiting(doing: str) -> Iterator[None]:
    """For work of unknown length: a spinner in a terminal, and anywhere else a line once it has taken a while."""
    from rich.console import Console

    console = Console(stderr=True)
    if console.is_interactive:
        with console.status(doing, spinner="line"):
            yield
        return
    first = threading.Timer(_PATIENCE, note, [f"{doing}, which can take minutes for a large job"])
    first.start()
    try:
        with phases.phase(doing), never_silent():
            yield
    finally:
        first.cancel()
        first.join()


def note_device(device: str) -> None:
    """Say what `--device` came to and, if `auto` found no GPU, why."""
    from gpudrop.backend.select import select, why_no_cuda

    reason = device == "auto" and why_no_cuda()
    line = f"Device: {select(device).description}"
    if reason:
        line += f", because {reason}"
    note(line)


def _deliver(text: str) -> None:
    try:
        _write(sys.stdout, text)
    except OSError as error:
        if error.errno in _UNREAD:
            raise UnreadError(f"standard output cannot be written: {error.strerror}") from error
        raise OutputError(f"standard output cannot be written: {error.strerror}") from error


def _write(file: TextIO, text: str) -> None:
    encoding = file.encoding or "utf-8"
    file.write(text.translate(_CONTROLS).encode(encoding, "backslashreplace").decode(encoding))
    file.flush()


def figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.4f}"


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def columns(rows: Iterable[Sequence[object]]) -> list[str]:
    """Rows as indented lines whose cells line up."""
    from rich.cells import cell_len, set_cell_size  # a Chinese character is two wide

    cells = [["  none" if cell is None else f"  {cell}" for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return ["".join(map(set_cell_size, row, widths)).rstrip() for row in cells]


class Meter:
    """Progress on standard error: a live bar in a terminal, and a few plain lines anywhere else.

    It shows nothing before `start`, so that a refusal stands alone.
    """

    def __init__(self, unit: str, announce: Callable[[], None] = lambda: None) -> None:
        from rich.console import Console  # too slow to import for `--help`
        from rich.live import Live

        self._unit, self._announce = unit, announce
        self._live = Live(console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._total = self._before = self._lines = 0
        self._began = time.perf_counter()

    def follow(self, done: int, total: int) -> None:
        """For a function's `progress`, which begins with 0."""
        if done:
            self.show(done)
        elif not self._total:
            self._announce()
            self.start(total)

    def start(self, total: int, before: int = 0) -> None:
        """`before` of the `total` were done already."""
        self._total, self._before = total, before
        self._began = time.perf_counter()
        self._lines = before * _PLAIN_LINES // max(total, 1)
        if self._live.console.is_interactive:
            self._live.start()

    def show(self, done: int, figures: str = "") -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        elapsed = time.perf_counter() - self._began
        left = _duration(elapsed / (done - self._before) * (self._total - done))
        place = f"{self._unit} {done:,}/{self._total:,}  {left} left"
        due = done * _PLAIN_LINES // self._total
        is_early = done - self._before == _EARLY and self._unit == "Update"
        if self._live.is_started:
            self._live.update(Group(Text(place), Text(figures), ProgressBar(self._total, done, _BAR_WIDTH)))
        elif due > self._lines or is_early or _silence() >= _LINE_SECONDS:
            self._lines = due
            note(f"{place}  {figures}".rstrip())

    def stop(self) -> None:
        self._live.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class ReadingMeter(Meter):
    def __init__(self) -> None:
        super().__init__("Reading MB")

    def show_bytes(self, done: int, total: int) -> None:
        if total >> 20 < _SLOW_MEGABYTES:
            return
        if not done:
            self.start(total >> 20)
        elif done >> 20:
            self.show(done >> 20)


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}:{minutes:02}:{seconds:02}"
    return f"{minutes}:{seconds:02}"


@contextmanager
def showing_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("gpudrop"), _Warnings()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"Warning: {record.getMessage()}")


@contextmanager
def outlasting_the_streams() -> Iterator[None]:
    """Within it no write to standard error fails, whoever makes it, and a lost write changes no exit status."""
    with ExitStack() as stack:
        nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
        # A stream that was closed at the start is None.
        out, err = sys.stdout or nowhere, sys.stderr or nowhere
        for stream in (out, err):
            stack.callback(_drop_unwritten, stream, nowhere)
            # Windows gives a pipe or a file a code page, which lacks most characters and which `chat` does not read.
            if os.name == "nt" and isinstance(stream, io.TextIOWrapper) and not os.getenv("PYTHONIOENCODING"):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
        with redirect_stdout(out), redirect_stderr(cast(TextIO, _Lossy(err))):
            yield


class _Lossy:
    """It tries every write, since a full disk may have room again."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _drop_unwritten(stream: TextIO, nowhere: TextIO) -> None:
    """Python tries it again at exit, and makes the status 120 if that fails."""
    try:
        stream.flush()
    except OSError:
        os.dup2(nowhere.fileno(), stream.fileno())
