"""The kinds of data file, and a reader for each: JSON, CSV and TSV, Parquet and Arrow, and token ids.

Each reader holds little at a time. A record comes with the line on which it begins, or the number of its row.
"""

import csv
import itertools
import json
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gpudrop.backend.dtypes import DType, HostArray
from gpudrop.base.errors import InputError
from gpudrop.data.read.text import Seen, reading

TEXT = (".txt", ".text", ".md", ".rst")
JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
COLUMNAR = (".parquet", ".arrow")
TOKENS = (".bin", ".npy")
DATA = (*TEXT, *JSON, ".parquet", *TOKENS)  # what a folder gives, besides tables of records

MOST_CHARACTERS = 2**24  # of a record
MOST_DEPTH = 64

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_DECODER = json.JSONDecoder()

_DELIMITERS = ",;\t|"
_HEADER_LINES = 10  # a sheet's title, or Excel's `sep=`, may come first

_ROWS = 256  # of Parquet or Arrow, at a time

_PIECE = 2**19  # token ids, at a time
_LLMC_HEADER = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_OTHER_FORMATS = (b"PK\x03\x04", b"\x1f\x8b\x08", b"\x93NUMPY")  # torch.save or zip, gzip, and .npy


def suffix(path: Path) -> str:
    """The one that tells the format. A `.gz` or `.zst` may follow it, and so may the `.txt` that Notepad adds."""
    name = Path(path.name.lower().removesuffix(".gz").removesuffix(".zst"))
    inner = Path(name.stem).suffix
    if name.suffix == ".txt" and inner in (*JSON, *TABLES):
        return inner
    return name.suffix


def json_values(path: Path, text: Iterator[str]) -> Iterator[tuple[int, object]]:
    """Those of a JSONL file, or of a JSON array."""
    scanner = _Scanner(path, text)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.value()
            continue
        while not scanner.take("]"):
            yield scanner.value()
            if not scanner.take(",") and scanner.peek() != "]":
                raise scanner.refusal("the array needs a comma or its closing bracket here")


def has_key(text: Iterable[str], names: Iterable[str]) -> bool:
    """Whether one of the `names` is a key at any depth of some JSON. This is far quicker than parsing it."""
    key, held = re.compile(rf'" *(?i:{"|".join(names)}) *"\s*:'), ""
    for piece in text:
        held = held[-256:] + piece
        if key.search(held):
            return True
    return False


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MOST_DEPTH):
        inside = (
            one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)
        )
        level = [child for children in inside for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


class _Scanner:
    """It holds little more than one record, however long the file or its lines."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path, self._pieces = path, pieces
        self._text = ""
        self._at, self._line = 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or none at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            if space:
                self._move_to(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> tuple[int, object]:
        self.peek()
        value, end = self._decode()
        if end - self._at > MOST_CHARACTERS:
            raise self._too_long()
        if is_too_deep(value):
            raise self._too_deep()
        line = self._line
        self._move_to(end)
        return line, value

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self._path}, line {self._line}: {cause}")

    def _decode(self) -> tuple[object, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._too_deep() from None
            except json.JSONDecodeError as error:
                # No token spans two lines, so an error with a line's end after it is not for want of text.
                if self._text.find("\n", error.pos) < 0:
                    if len(self._text) - self._at > MOST_CHARACTERS:
                        if error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16:
                            raise self._too_long() from None
                    elif self._read_more():
                        continue
                raise self._broken(error) from None
            except ValueError:
                raise self.refusal("the record holds a number with thousands of digits") from None

    def _read_more(self) -> bool:
        """Several times what is held, so that a long record is parsed only a few times over."""
        held = self._text[self._at :]
        pieces, size = [], len(held)
        for piece in self._pieces:
            pieces.append(piece)
            size += len(piece)
            if size > min(4 * len(held), MOST_CHARACTERS):
                break
        if pieces:
            self._text, self._at = "".join([held, *pieces]), 0
        return bool(pieces)

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._at, place)
        self._at = place

    def _broken(self, error: json.JSONDecodeError) -> InputError:
        later = self._text.count("\n", self._at, error.pos)
        near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if later:
            cause += f" on line {self._line + later}"
        return self.refusal(f"this is not valid JSON ({cause}, near {near!r})")

    def _too_long(self) -> InputError:
        return self.refusal(f"the record is longer than {MOST_CHARACTERS:,} characters; split it")

    def _too_deep(self) -> InputError:
        return self.refusal(f"the record is nested more than {MOST_DEPTH} deep")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter, as a person types it. Otherwise a cell's spaces are its own."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def find_header(path: Path, text: Iterable[str], suits: Callable[[list[str]], bool]) -> Header | None:
    """The first row whose names are those of a layout, under any usual delimiter. Only titles may stand above it."""
    first = list(itertools.islice(_lines(path, text), _HEADER_LINES))
    for delimiter in ("\t" if suffix(path) == ".tsv" else ",") + _DELIMITERS:
        with suppress(InputError):
            for line, cells in _split_rows(path, first, delimiter):
                if suits(cells):
                    return Header(line, delimiter, cells)
                if sum(bool(cell.strip()) for cell in cells) > 1:
                    break
    return None


def likely_header(path: Path, text: Iterable[str]) -> tuple[Header, bool]:
    """That of a table of unknown names, under the delimiter that gives it the most rows of its own width.

    With it comes whether the file is plainly a table: its first rows all have several cells, but for a title.
    """
    first = list(itertools.islice(_lines(path, text), _HEADER_LINES))
    best, most, is_table = None, (0, 0), False
    for delimiter in ("\t" if suffix(path) == ".tsv" else ",") + _DELIMITERS:
        rows = []
        with suppress(InputError):
            for line, cells in _split_rows(path, first, delimiter):
                if any(cell.strip() for cell in cells):
                    rows.append(Header(line, delimiter, cells))
        table = list(itertools.dropwhile(lambda row: sum(map(bool, row.names)) < 2, rows))
        if not table:
            continue
        widths = [len(row.names) for row in table]
        fit = widths.count(widths[0]), -table[0].line
        if fit > most:
            best, most, is_table = table[0], fit, min(widths) > 1 and 2 * len(table) > len(rows)
    return best or find_header(path, first, any) or Header(1, ",", []), is_table


def table_rows(path: Path, text: Iterable[str], header: Header) -> Iterator[tuple[int, object]]:
    """Empty rows are passed over, and so is the header where it comes again, as in files that were joined."""
    names = header.names
    heading = [name.strip() for name in names]
    for line, cells in _split_rows(path, _lines(path, text), header.delimiter, spaced=header.is_spaced):
        stripped = [cell.strip() for cell in cells]
        if line > header.line and any(stripped) and stripped != heading:
            if any(stripped[len(names) :]):
                raise InputError(
                    f"{path}, line {line}: the row has {len(cells):,} cells and the header has {len(names):,}; "
                    f"put quotes round a cell that holds {header.delimiter!r}"
                )
            yield line, dict(zip(names, cells, strict=False))


def _split_rows(
    path: Path, lines: Iterable[str], delimiter: str, *, spaced: bool = False
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))  # there is one for the whole process
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: the row is not valid ({error}); "
            "a cell that begins with a quote must end with one, and double those inside it"
        ) from None


def _lines(path: Path, text: Iterable[str]) -> Iterator[str]:
    held, count = "", 0
    for piece in text:
        *whole, held = (held + piece).split("\n")
        yield from (line.removeprefix("\ufeff") + "\n" for line in whole)  # joined files keep their marks
        count += len(whole)
        if len(held) > MOST_CHARACTERS:
            raise InputError(
                f"{path}, line {count + 1}: it is longer than {MOST_CHARACTERS:,} characters; split it"
            )
    if held:
        yield held


def columnar_rows(path: Path, wanted: Callable[[str], bool], seen: Seen) -> Iterator[tuple[int, object]]:
    """Only the `wanted` columns are read. A file with none of them gives all its own, for a refusal to name."""
    kind, batches = "Parquet", _parquet
    if path.suffix.lower() == ".arrow":
        kind, batches = "Arrow", _arrow
    try:
        import pyarrow
    except ImportError:
        raise InputError(
            f'{path} is {kind}, which needs pyarrow; from gpudrop\'s folder run `pip install ".[parquet]"`'
        ) from None
    try:
        with path.open("rb") as file:
            rows = (row for batch in batches(file, wanted, seen) for row in _decoded(batch))
            yield from enumerate(rows, 1)
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as {kind}: {error}") from error


def _parquet(file: BinaryIO, wanted: Callable[[str], bool], seen: Seen) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    size, done = Path(file.name).stat().st_size, 0
    table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    columns = list(filter(wanted, table.schema_arrow.names))
    for batch in table.iter_batches(_ROWS, columns=columns or None, use_threads=False):
        yield batch
        done += len(batch)
        seen(size * done // table.metadata.num_rows)


def _arrow(file: BinaryIO, wanted: Callable[[str], bool], seen: Seen) -> Iterator[Any]:
    """`datasets` writes Arrow's stream format. Its file format is such a stream after 8 bytes of its own."""
    from pyarrow.ipc import open_stream

    if not file.read(8).startswith(b"ARROW1"):
        file.seek(0)
    stream = open_stream(file)
    columns = list(filter(wanted, stream.schema.names)) or stream.schema.names
    for batch in stream:
        yield from (batch.select(columns).slice(first, _ROWS) for first in range(0, len(batch), _ROWS))
        seen(file.tell())


def _decoded(batch: Any) -> Iterator[dict[str, object]]:
    decoders = {column.name: _decoder(column) for column in batch.schema}
    for row in batch.to_pylist():
        yield {name: None if value is None else decoders[name](value) for name, value in row.items()}


def _decoder(column: Any) -> Callable[[Any], object]:
    """From a value of this Arrow field that is not null, to what was stored.

    A column gives each object the fields of all, so one call would get nulls for the arguments of the others.
    And where values differ in kind, `datasets` encodes each of them, in a column of the type `Json`.
    """
    import pyarrow

    kind = column.type
    # An older pyarrow does not know the type, and leaves its name with the field.
    extension = (column.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    if getattr(kind, "extension_name", extension) == "arrow.json":
        return _from_json
    if pyarrow.types.is_struct(kind):
        decoders = {child.name: _decoder(child) for child in kind}
        return lambda value: {name: decoders[name](one) for name, one in value.items() if one is not None}
    if pyarrow.types.is_map(kind):
        item = _decoder(kind.item_field)
        return lambda value: {str(name): item(one) for name, one in value if one is not None}
    if hasattr(kind, "value_field"):
        item = _decoder(kind.value_field)
        return lambda value: [None if one is None else item(one) for one in value]
    return lambda value: value


def _from_json(text: str) -> object:
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if not is_too_deep(value):
            return value
    return text


def read_ids(path: Path, vocab_size: int, seen: Seen) -> Iterator[tuple[HostArray, bool]]:
    """The ids in pieces, each with whether it begins a row. Only a two-dimensional `.npy` has more than one.

    A `.bin` is nanoGPT's, of bare ids, or llm.c's, with its header.
    """
    with reading(path), path.open("rb") as file:
        size = path.stat().st_size
        if path.suffix.lower() == ".npy":
            dtype, count, row = _npy(path, file)
        else:
            dtype, count, row = _bin(path, file, size)
        if size - file.tell() != count * dtype.itemsize:
            raise InputError(f"{path} is damaged: its length is not that of {count:,} ids of {dtype.name}")
        if not count:
            raise InputError(f"{path} is empty: it holds no tokens")
        done = 0
        while done < count:
            ids = np.frombuffer(file.read(min(_PIECE, row - done % row) * dtype.itemsize), dtype)
            wrong = np.flatnonzero((ids < 0) | (ids >= vocab_size))
            if wrong.size:
                raise InputError(
                    f"{path}, token {done + wrong[0] + 1:,}: the id is {ids[wrong[0]]}, but the ids are 0 to "
                    f"{vocab_size - 1:,}; use the tokenizer that made the file"
                )
            yield ids, done % row == 0
            done += len(ids)
            seen(file.tell())


def _bin(path: Path, file: BinaryIO, size: int) -> tuple[DType, int, int]:
    """The type of the ids, their count, and how many are in a row."""
    head = file.read(_LLMC_HEADER)
    magic, version, count = struct.unpack_from("<3i", head.ljust(12))
    if (magic, version) in _LLMC_DTYPES:
        return np.dtype(_LLMC_DTYPES[magic, version]), count, count
    if magic in {known for known, _ in _LLMC_DTYPES}:
        raise InputError(f"{path} is an llm.c token file of version {version}, which gpudrop does not know")
    if head.startswith(_OTHER_FORMATS):
        raise InputError(f"{path} is an archive or a .npy under another name, not a file of bare token ids")
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    if len(halves) >= 32 and halves[1::2].max() < 4 <= halves[::2].max():  # every other id is all but zero
        raise InputError(
            f"{path} seems to hold ids of 32 bits or more, and a bare .bin has 16; save it as .npy"
        )
    file.seek(0)
    return np.dtype("<u2"), size // 2, size // 2


def _npy(path: Path, file: BinaryIO) -> tuple[DType, int, int]:
    npy = np.lib.format
    try:
        if npy.read_magic(file) == (1, 0):
            shape, by_column, dtype = npy.read_array_header_1_0(file)
        else:
            shape, by_column, dtype = npy.read_array_header_2_0(file)
    except (ValueError, SyntaxError, TokenError) as error:
        raise InputError(f"{path} is not a .npy file: {error}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
        held = f"{dtype.name} of shape {shape}"
        if by_column:
            held += " in Fortran order"
        raise InputError(f"{path} holds {held}; token ids are whole numbers, in one row or several")
    count = math.prod(shape)
    if shape[-1] == 1:  # a column is one run of ids
        return dtype, count, count
    return dtype, count, shape[-1]
