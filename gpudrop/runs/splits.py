"""A run's data: read, held to what the run began with, and cut into training and validation tokens."""

import os
from pathlib import Path
from typing import NamedTuple

from gpudrop.data.corpus import Corpus
from gpudrop.data.text import python_manual
from gpudrop.data.tokenizer import ByteTokenizer
from gpudrop.errors import InputError
from gpudrop.runs.folder import Run, read_validation
from gpudrop.runs.record import Source, Split
from gpudrop.runs.settings import DEFAULT_VAL_FRACTION, DEFAULT_VAL_TOKENS, Settings

MANUAL = "the manual that comes with Python"


class Splits(NamedTuple):
    """There is one of the `sources` for each document of the data. `fraction` is the share held out."""

    training: Corpus
    validation: Corpus | None
    fraction: float | None
    sources: tuple[Source, ...]


def read_splits(settings: Settings, tokenizer: ByteTokenizer, context: int, earlier: Run | None) -> Splits:
    """An `earlier` run must get the data that it had, and validates on its own copy of a `--val` file."""
    if earlier is not None and (gone := [path for path in settings.data if not os.path.exists(path)]):
        raise InputError(f"the run's data is not at {gone[0]}; say where it is with --data")
    whole = (
        Corpus.read(settings.data, tokenizer) if settings.data else Corpus.of([python_manual()], tokenizer)
    )
    names = [Path(path).name for path in settings.data] or [MANUAL]
    sources = tuple(Source(name, Split.of(text)) for name, text in zip(names, whole.documents(), strict=True))
    if earlier is not None:
        _check_unchanged(earlier.record.sources, sources)

    training, validation, fraction = whole, None, settings.val_fraction
    if settings.val is not None:
        validation = Corpus.read([settings.val], tokenizer) if earlier is None else read_validation(earlier)
    elif fraction != 0:
        fraction = fraction or min(DEFAULT_VAL_FRACTION, DEFAULT_VAL_TOKENS / len(whole))
        training, validation = whole.split(int(len(whole) * (1 - fraction)))

    if training.targets < context:
        held_out = f" after {len(whole) - len(training):,} are held out" if fraction else ""
        raise InputError(
            f"the data is too short: it has {len(training):,} tokens to train on{held_out}, and one row takes "
            f"{context + 1:,}; give more text, or a smaller --context"
        )
    if validation is not None and validation.targets < 1:
        fix = "a larger --val-fraction, or 0 for none" if fraction else "a longer --val file"
        raise InputError(f"the validation split is too short to hold a target; give {fix}")
    return Splits(training, validation, fraction, sources)


def _check_unchanged(before: tuple[Source, ...], now: tuple[Source, ...]) -> None:
    if len(before) != len(now):
        changes = [f"the run read {_listed(before)}, and now {_listed(now)}"]
    else:
        changes = [
            f"{old.name} had {old.content}, and {'now' if new.name == old.name else new.name} has {new.content}"
            for old, new in zip(before, now, strict=True)
            if old.content != new.content
        ]
    if changes:
        raise InputError(
            f"the data has changed: {'; '.join(changes)}; give --data the run's own files, in their first order"
        )


def _listed(sources: tuple[Source, ...]) -> str:
    return (
        f"{len(sources):,} file{'s' * (len(sources) != 1)} ({', '.join(source.name for source in sources)})"
    )
