"""Text as people save it, and the text that comes with Python."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gpudrop.errors import InputError

PIECE_BYTES = 2**20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
    b"": "UTF-8",
}


def read_text(path: Path) -> Iterator[str]:
    """A file's text in pieces, with no byte-order mark and every line ending as `\\n`."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the text files in it, as in {path / '*.txt'}")
    blank = True
    try:
        with path.open("rb") as file:
            for piece in _decode(path, file):
                blank = blank and not piece.strip()
                yield piece
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if blank:
        raise InputError(f"{path} is empty: it holds no text")


def python_manual() -> Iterator[str]:
    """The help topics that Python ships, about 450 KB of English and code."""
    from pydoc_data.topics import topics  # slow to import, and seldom wanted

    return (f"{topics[name]}\n" for name in sorted(topics))


def _decode(path: Path, file: BinaryIO) -> Iterator[str]:
    raw = file.read(PIECE_BYTES)
    mark, encoding = next(item for item in _MARKS.items() if raw.startswith(item[0]))
    characters = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    raw, line = raw.removeprefix(mark), 1
    while True:
        try:
            piece = newlines.decode(characters.decode(raw, final=not raw), final=not raw)
        except UnicodeDecodeError as error:
            line += newlines.decode(error.object[: error.start].decode(encoding), final=True).count("\n")
            raise InputError(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {encoding} "
                f"({error.reason}); save the file as UTF-8 text"
            ) from None
        if "\0" in piece:
            line += piece.count("\n", 0, piece.index("\0"))
            raise InputError(
                f"{path}, line {line}: a NUL byte, so this is a binary file or UTF-16 with no byte-order mark; "
                "save the file as UTF-8 text"
            )
        yield piece
        if not raw:
            return
        raw, line = file.read(PIECE_BYTES), line + piece.count("\n")
