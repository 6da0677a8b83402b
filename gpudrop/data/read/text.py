"""Text as people save it, and the text that comes with Python."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpudrop.base.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Seen = Callable[[int], None]  # is told how many of a file's bytes have been read

PIECE_BYTES = 2**20
_MOST_WHOLE = 2**27
_GZIP = b"\x1f\x8b"
_ZSTANDARD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # the second as pzstd begins
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}


class BlankError(InputError):
    """A file holds nothing but spaces."""


def unseen(done: int) -> None:
    """The progress that nobody follows."""


def read_text(path: Path, seen: Seen = unseen, encoding: str | None = None) -> Iterator[str]:
    """A file's text in pieces, unpacked, with lines ending as `\\n`. A byte-order mark wins over the `encoding`."""
    blank = True
    with reading(path), path.open("rb") as file:
        for piece in _decode(path, _unpacked(file), encoding):
            blank = blank and not piece.strip()
            yield piece
            seen(file.tell() if file.seekable() else 0)
    if blank:
        raise BlankError(f"{path} is empty: it holds no text")


def read_whole(path: Path, most: int = _MOST_WHOLE) -> str:
    """The text of a file of settings, which may have up to `most` characters."""
    text = ""
    for piece in read_text(path):
        text += piece
        if len(text) > most:
            raise InputError(f"{path} is longer than {most:,} characters")
    return text


def python_manual() -> Iterator[str]:
    """The help topics that Python ships, about 450 KB of English and code."""
    from pydoc_data.topics import topics  # slow to import, and seldom wanted

    return (f"{topics[name]}\n" for name in sorted(topics))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error, zstd.ZstdError) as error:
        kind = "Zstandard" if path.suffix.lower() == ".zst" else "gzip"
        raise InputError(f"{path} is a damaged {kind} file: {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(f"--encoding must name a text encoding, such as cp1252, not {encoding!r}") from None


def check_characters(text: str) -> str:
    """Half of a surrogate pair can come from a JSON escape or from a command line."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text holds {text[error.start]!r}, which is not a character") from None
    return text


def _unpacked(file: io.BufferedReader) -> io.BufferedIOBase:
    if file.peek(4).startswith(_ZSTANDARD):
        return zstd.ZstdFile(file)
    if file.peek(2).startswith(_GZIP):
        return gzip.GzipFile(fileobj=file)
    return file


def _decode(path: Path, file: io.BufferedIOBase, given: str | None) -> Iterator[str]:
    raw = file.read(PIECE_BYTES)
    mark = next(filter(raw.startswith, _MARKS), b"")
    encoding = _MARKS.get(mark, given or "UTF-8")
    characters = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    raw, line = raw.removeprefix(mark), 1
    while True:
        try:
            piece = newlines.decode(characters.decode(raw, final=not raw), final=not raw)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            line += newlines.decode(before, final=True).count("\n")
            advice = "save the file as UTF-8 text"
            if not mark:
                advice += ", or for data give its --encoding, such as cp1252"
            raise InputError(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {encoding} "
                f"({error.reason}); {advice}"
            ) from None
        except UnicodeError as error:
            raise InputError(f"{path} is not valid {encoding}: {error}") from None
        if "\0" in piece:
            line += piece.count("\n", 0, piece.index("\0"))
            raise InputError(
                f"{path}, line {line}: a NUL byte, so this is a binary file or UTF-16 with no byte-order mark; "
                "save the file as UTF-8 text"
            )
        yield piece
        if not raw:
            return
        line += piece.count("\n")
        raw = file.read(PIECE_BYTES)
