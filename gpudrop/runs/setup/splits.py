"""A run's data: found, read, held to what the run began with, and cut into training and validation tokens."""

import logging
import os
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import Run, read_validation
from gpudrop.checkpoints.record import Record, Source, Split
from gpudrop.data.corpus import Corpus, repeated
from gpudrop.data.read import hub
from gpudrop.data.read.files import DataFile, Manual, Progress
from gpudrop.data.read.finding import VALIDATION, Finder, may_exist
from gpudrop.data.read.records import Fields
from gpudrop.data.revision import may_read_otherwise
from gpudrop.data.store import Prepared, prepare
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.flags import DEFAULT_VAL_FRACTION, DEFAULT_VAL_TOKENS, Settings

_CHANGES_SHOWN = 5

_log = logging.getLogger(__name__)


class Files(NamedTuple):
    data: Sequence[DataFile]
    val: Sequence[DataFile]

    @property
    def all(self) -> list[DataFile]:
        return [*self.data, *self.val]

    def val_location(self, name: str) -> str:
        """What a run records of `--val`. On the Hub, that has the revision."""
        return (
            hub.pinned(name, self.val[0].address)
            if self.val and self.val[0].address
            else located(name, Path.cwd())
        )


class Splits(NamedTuple):
    """There is one of the `sources` for each file of the `whole`. `fraction` is the share held out.

    `problem` is why they cannot be trained on, if they cannot.
    """

    whole: Prepared
    training: Corpus
    validation: Corpus | None
    fraction: float | None
    sources: tuple[Source, ...]
    problem: str | None


def fields_of(settings: Settings) -> Fields:
    return Fields(settings.text_field, settings.prompt_field, settings.completion_field)


def finder(settings: Settings, *, branch: bool = False) -> Finder:
    """A branch may have its parent's fields, and data of another kind."""
    return Finder(fields_of(settings), settings.encoding, insist=not branch)


def is_there(name: str) -> bool:
    return hub.is_address(name) or may_exist(name)


def located(name: str, folder: Path) -> str:
    """Where some data lies, if a path counts from this `folder`."""
    return name if hub.is_address(name) else str(folder / name)


def find_data(settings: Settings, earlier: Run | None, *, branch: bool = False) -> Files:
    """An `earlier` run validates on its own copy of a `--val` file."""
    if earlier is not None and (gone := [path for path in settings.data if not is_there(path)]):
        raise InputError(f"the run's data is not at {gone[0]}; say where it is with --data")
    files = finder(settings, branch=branch)
    data = files.find(settings.data) or [Manual()]
    val = files.find([settings.val], VALIDATION) if settings.val is not None and not earlier else []
    files.check_used([*data, *val])
    return Files(_apart_from(val, data), val)


def read_splits(
    settings: Settings,
    files: Files,
    tokenizer: Tokenizer,
    context: int,
    earlier: Run | None,
    progress: Progress,
) -> Splits:
    """An `earlier` run must get the data that it had."""
    prepared = prepare(files.data, tokenizer, context, progress)
    whole = prepared.corpus
    sources = tuple(
        Source(file.path.name, Split(extent.end - extent.first, extent.identity))
        for file, extent in zip(files.data, prepared.extents, strict=True)
    )
    if earlier is not None:
        _check_unchanged(earlier.record, sources, files.data, tokenizer)

    training, validation, fraction = whole, None, settings.val_fraction
    if settings.val is None and fraction != 0:
        fraction = fraction or min(DEFAULT_VAL_FRACTION, DEFAULT_VAL_TOKENS / len(whole))
        training, validation = whole.split(int(len(whole) * (1 - fraction)))
    if earlier is not None and (settings.val is not None or sources != earlier.record.sources):
        validation = read_validation(earlier)
    elif settings.val is not None:
        validation = prepare(files.val, tokenizer, context, progress).corpus

    problem = _problem(whole, training, validation, context, fraction)
    if earlier is None and problem is None and validation is not None and files.data != files.val:
        _warn_of_repeats(validation, training)
    return Splits(prepared, training, validation, fraction, sources, problem)


def _problem(
    whole: Corpus, training: Corpus, validation: Corpus | None, context: int, fraction: float | None
) -> str | None:
    if whole.learned is not None and not training.targets:
        return "every record is held out to validate; give more records, or --val-fraction 0"
    if whole.learned is None and (len(training) <= context or not training.targets):
        held_out = f" after {len(whole) - len(training):,} are held out" if fraction else ""
        return (
            f"the data is too short: it has {len(training):,} tokens to train on{held_out}, and one row takes "
            f"{context + 1:,}; give more text, or a smaller --context"
        )
    if validation is not None and validation.targets < 1:
        fix = "a larger --val-fraction, or 0 for none" if fraction else "a longer --val file"
        return f"the validation split is too short to hold a target; give {fix}"
    return None


def _warn_of_repeats(validation: Corpus, training: Corpus) -> None:
    if count := repeated(validation, training):
        _log.warning(
            "%s of the %s held-out records are also in the training data, so the validation loss will look better "
            "than it is; take the duplicates out",
            f"{count:,}",
            f"{len(validation.starts):,}",
        )


def _apart_from(val: Sequence[DataFile], data: Sequence[DataFile]) -> Sequence[DataFile]:
    """The data without the `--val` files, which often lie in its folder."""
    held_out = {os.path.realpath(file.path) for file in val}
    rest = [file for file in data if os.path.realpath(file.path) not in held_out]
    if not rest:
        _log.warning("--val holds all of the data, so the validation loss is of what was trained on")
    elif len(rest) < len(data):
        _log.warning("files that --val names are left out of the training data: %d", len(data) - len(rest))
    return rest or data


def _check_unchanged(
    record: Record, now: tuple[Source, ...], files: Sequence[DataFile], tokenizer: Tokenizer
) -> None:
    """Other tokens that may be of gpudrop's own making are let through, and are then drift."""
    excused = [may_read_otherwise(file, tokenizer, record.reading) for file in files]
    if changes := changes_of(record.sources, now, excused):
        raise InputError(
            f"the data has changed: {changes}; give --data the run's own files, in their first order"
        )


def changes_of(before: tuple[Source, ...], now: tuple[Source, ...], excused: Sequence[bool] = ()) -> str:
    if len(before) != len(now):
        return f"the run read {_listed(before)}, and now {_listed(now)}"
    changes = [
        f"{old.name} had {old.content}, and {'now' if new.name == old.name else new.name} has {new.content}"
        for old, new, excuse in zip_longest(before, now, excused)
        if old.content != new.content and not excuse
    ]
    return _some(changes, "; ")


def _listed(sources: tuple[Source, ...]) -> str:
    names = _some([source.name for source in sources], ", ")
    return f"{len(sources):,} file{'s' * (len(sources) != 1)} ({names})"


def _some(items: list[str], between: str) -> str:
    return between.join(items[:_CHANGES_SHOWN]) + (" and more" if items[_CHANGES_SHOWN:] else "")
