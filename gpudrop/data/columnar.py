"""The rows of a Parquet or Arrow file, a few at a time, each with its number."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from gpudrop.base.errors import InputError
from gpudrop.data.text import Seen

_ROWS = 256


def columnar_rows(path: Path, wanted: Callable[[str], bool], seen: Seen) -> Iterator[tuple[int, object]]:
    """Only the `wanted` columns are read. A file with none of them gives all its own, for a refusal to name."""
    kind, batches = ("Arrow", _arrow) if path.suffix.lower() == ".arrow" else ("Parquet", _parquet)
    try:
        import pyarrow
    except ImportError:
        raise InputError(
            f"{path} is {kind}, which needs pyarrow; from gpudrop's folder run `pip install '.[parquet]'`"
        ) from None
    try:
        with path.open("rb") as file:
            rows = (row for batch in batches(file, wanted, seen) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield number, {name: _without_gaps(value) for name, value in row.items()}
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


def _without_gaps(value: object) -> object:
    """A column gives each object the fields of all, so one call would get nulls for the arguments of the others."""
    if isinstance(value, dict):
        return {name: _without_gaps(one) for name, one in value.items() if one is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value
