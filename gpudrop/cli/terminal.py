"""Results go to standard output and the rest to standard error, as plain text that cannot drive a terminal."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from gpudrop.base.errors import GpudropError

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


class OutputError(GpudropError):
    """A result could not be written."""


class UnreadError(OutputError):
    """The reader of the results has left, as `head` does."""


def result(text: str) -> None:
    _deliver(f"{text}\n")


def stream(pieces: Iterable[str]) -> None:
    """A result that is shown as it comes."""
    try:
        for piece in pieces:
            _deliver(piece)
    finally:
        _deliver("\n")


def note(text: str) -> None:
    _write(sys.stderr, f"{text}\n")


def note_device(device: str) -> None:
    """Say what `--device` came to and, if `auto` found no GPU, why."""
    from gpudrop.backend.select import select, why_no_cuda

    reason = why_no_cuda() if device == "auto" else None
    note(f"Device: {select(device).description}" + (f", because {reason}" if reason else ""))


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


def figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.4f}"


def columns(rows: Iterable[Sequence[object]]) -> list[str]:
    """Rows as indented lines whose cells line up."""
    from rich.cells import cell_len  # a Chinese character is two wide

    cells = [["none" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return [
        "".join(
            f"  {cell}{' ' * (width - cell_len(cell))}" for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    ]


def _deliver(text: str) -> None:
    try:
        _write(sys.stdout, text)
    except OSError as error:
        kind = UnreadError if isinstance(error, BrokenPipeError) else OutputError
        raise kind(f"standard output cannot be written: {error.strerror}") from error


def _write(file: TextIO, text: str) -> None:
    encoding = file.encoding or "utf-8"
    file.write(text.translate(_CONTROLS).encode(encoding, "backslashreplace").decode(encoding))
    file.flush()
