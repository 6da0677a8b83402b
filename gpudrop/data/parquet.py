"""The rows of a Parquet file, a few at a time, each with its number."""

from collections.abc import Collection, Iterator
from pathlib import Path

from gpudrop.data.text import Seen
from gpudrop.errors import InputError

_ROWS = 256


def parquet_rows(path: Path, columns: Collection[str], seen: Seen) -> Iterator[tuple[int, object]]:
    """Only these `columns` are read. A file with none of them gives all its own, for a refusal to name."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f"{path} is Parquet, which needs pyarrow; from gpudrop's folder run `pip install '.[parquet]'`"
        ) from None
    try:
        with path.open("rb") as raw:
            file, number = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False), 0
            wanted = [name for name in file.schema_arrow.names if name in columns]
            for batch in file.iter_batches(_ROWS, columns=wanted or None, use_threads=False):
                yield from enumerate(batch.to_pylist(), number + 1)
                number += len(batch)
                seen(path.stat().st_size * number // file.metadata.num_rows)
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error
