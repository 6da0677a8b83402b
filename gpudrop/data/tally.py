"""Telling a person which of their records are not trained on whole."""

import logging
from collections.abc import Sequence

import msgspec

from gpudrop.data.files import DataFile
from gpudrop.errors import InputError

_log = logging.getLogger(__name__)


class Tally(msgspec.Struct):
    """Of a file's `records`, those that were `cut` to the context, and those left out as `empty` of targets."""

    records: int = 0
    cut: int = 0
    empty: int = 0


def warn(files: Sequence[DataFile], tallies: Sequence[Tally], context: int) -> None:
    """One warning of each kind, however many files there are."""
    counted = list(zip(files, tallies, strict=True))
    if cut := [(file, tally.cut, tally.records) for file, tally in counted if tally.cut]:
        _log.warning("%s were cut to the context of %s tokens", _share(cut), f"{context:,}")
    if empty := [(file, tally.empty, tally.records) for file, tally in counted if tally.empty]:
        within = f" in their first {context:,} tokens" * any(file.has_answers for file, _, _ in empty)
        _log.warning("%s had no targets%s, and are left out", _share(empty), within)


def no_targets(files: Sequence[DataFile], context: int) -> InputError:
    name = files[0].path if len(files) == 1 else "the data"
    if any(file.has_answers for file in files):
        return InputError(
            f"{name} has no targets: no completion, and no message with the role 'assistant', begins in the first "
            f"{context:,} tokens of its record; give a larger --context"
        )
    return InputError(f"{name} has no targets: every text in it is empty")


def _share(counts: list[tuple[DataFile, int, int]]) -> str:
    files, some, records = zip(*counts, strict=True)
    where = files[0].path if len(files) == 1 else f"{len(files):,} files, such as {files[0].path},"
    return f"{sum(some):,} of {sum(records):,} records in {where}"
