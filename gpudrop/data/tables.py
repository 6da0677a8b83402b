"""The rows of a CSV or TSV file, each with the line on which it begins."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpudrop.base.errors import InputError
from gpudrop.data import paths
from gpudrop.data.jsonl import MOST_CHARACTERS

_DELIMITERS = ",;\t|"
_HEADER_LINES = 10  # a sheet's title, or Excel's `sep=`, may come first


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
    for delimiter in ("\t" if paths.suffix(path) == ".tsv" else ",") + _DELIMITERS:
        with suppress(InputError):
            for line, cells in _rows(path, first, delimiter):
                if suits(cells):
                    return Header(line, delimiter, cells)
                if sum(map(_is_filled, cells)) > 1:
                    break
    return None


def table_rows(path: Path, text: Iterable[str], header: Header) -> Iterator[tuple[int, object]]:
    """Empty rows are passed over, and so is the header where it comes again, as in files that were joined."""
    names, heading = header.names, _stripped(header.names)
    rows = _rows(path, _lines(path, text), header.delimiter, spaced=header.is_spaced)
    for line, cells in rows:
        if line > header.line and any(map(_is_filled, cells)) and _stripped(cells) != heading:
            if any(map(_is_filled, cells[len(names) :])):
                raise InputError(
                    f"{path}, line {line}: the row has {len(cells):,} cells and the header has {len(names):,}; "
                    f"put quotes round a cell that holds {header.delimiter!r}"
                )
            yield line, dict(zip(names, cells, strict=False))


def _rows(
    path: Path, lines: Iterable[str], delimiter: str, *, spaced: bool = False
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))  # there is one for the whole process
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True), 1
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


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _is_filled(cell: str) -> bool:
    return bool(cell.strip())
