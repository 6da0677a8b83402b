"""Telling a person which of their records are not trained on as they stand."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from gpudrop.base.errors import InputError
from gpudrop.data.files import DataFile

_log = logging.getLogger(__name__)


class Tally(msgspec.Struct):
    """Of a file's `records`, those that were `cut` to the context, and those left out as `empty` of targets."""

    records: int = 0
    cut: int = 0
    empty: int = 0
    targets_cut: int = 0
    lengths: dict[int, int] = {}  # how many examples have each, before any cut
    notes: dict[str, tuple[int, int]] = {}  # how many records each is about, and the line of the first

    def note(self, note: str, line: int) -> None:
        count, first = self.notes.get(note, (0, line))
        self.notes[note] = count + 1, first


def warn(files: Sequence[DataFile], tallies: Sequence[Tally], context: int) -> None:
    """One warning of each kind, however many files there are."""
    counted = list(zip(files, tallies, strict=True))
    if cut := [(file, tally.cut, tally.records) for file, tally in counted if tally.cut]:
        _log.warning("%s were cut to the context of %s tokens", _share(cut), f"{context:,}")
    if empty := [(file, tally.empty, tally.records) for file, tally in counted if tally.empty]:
        within = f" in their first {context:,} tokens" * any(file.has_answers for file, _, _ in empty)
        _log.warning("%s had no targets%s, and are left out", _share(empty), within)
    noted, places = defaultdict(list), dict[str, str]()
    for file, tally in counted:
        for note, (count, line) in tally.notes.items():
            noted[note].append((file, count, tally.records))
            places.setdefault(note, file.place(line))
    for note, counts in noted.items():
        _log.warning("%s %s (first at %s)", _share(counts), note, places[note])


def no_targets(files: Sequence[DataFile], tallies: Sequence[Tally], context: int) -> InputError:
    name = files[0] if len(files) == 1 else "the data"
    if not any(file.has_answers for file in files):
        return InputError(f"{name} has no targets: every text in it is empty")
    if any(tally.targets_cut for tally in tallies):
        return InputError(
            f"{name} has no targets: no answer begins in the first {context:,} tokens of its record; "
            "give a larger --context"
        )
    notes = "".join(
        f"; records {note}" for note in dict.fromkeys(n for tally in tallies for n in tally.notes)
    )
    return InputError(
        f"{name} has no targets: no completion, and no message of the 'assistant' that is to be learned, begins in "
        f"the first {context:,} tokens of its record{notes}"
    )


def _share(counts: list[tuple[DataFile, int, int]]) -> str:
    files, some, records = zip(*counts, strict=True)
    where = files[0] if len(files) == 1 else f"{len(files):,} files, such as {files[0]},"
    return f"{sum(some):,} of {sum(records):,} records in {where}"
