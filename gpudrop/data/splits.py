"""A run's data: found, read, and parted into training and validation tokens."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from gpudrop.base.records import Strict
from gpudrop.data.corpus import Corpus
from gpudrop.data.read import hub
from gpudrop.data.read.files import DataFile, Manual
from gpudrop.data.read.finding import VALIDATION, Finder, may_exist
from gpudrop.data.read.records import Fields
from gpudrop.data.store import Prepared
from gpudrop.data.tokenize.tokenizer import Description

HeldOut = Literal["tail", "files", "nothing"]

_CHANGES_SHOWN = 5

_log = logging.getLogger(__name__)


class Split(Strict, frozen=True):
    tokens: int
    identity: str

    @classmethod
    def of(cls, corpus: Corpus) -> "Split":
        return cls(len(corpus), corpus.identity)

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens with hash {self.identity}"


class Source(Strict, frozen=True):
    """One file of the data: its tokens, and a hash of its bytes if that is known. The name is for people to read."""

    name: str
    content: Split
    file: str | None = None


class DataRecipe(Strict, frozen=True, kw_only=True):
    """What is `held_out` is the `val_fraction` at the data's tail, files of its own, or nothing."""

    tokenizer: Description
    text_field: str | None
    prompt_field: str | None
    completion_field: str | None
    ignore: list[str] | None = None
    encoding: str | None
    reading: int  # the revision of the rules by which its files became tokens
    held_out: HeldOut
    val_fraction: float | None
    training: Split
    validation: Split | None

    @property
    def fields(self) -> Fields:
        return Fields(self.text_field, self.prompt_field, self.completion_field, tuple(self.ignore or ()))


class Files(NamedTuple):
    """`counts` says how many of the `data` files came from each argument, in order. One may have given none."""

    data: Sequence[DataFile]
    counts: tuple[int, ...]
    val: Sequence[DataFile] = ()

    @classmethod
    def of(cls, groups: Sequence[Sequence[DataFile]], val: Sequence[DataFile] = ()) -> "Files":
        return cls([file for group in groups for file in group], tuple(map(len, groups)), val)

    @classmethod
    def find(cls, finder: Finder, data: Sequence[str], val: str | None = None) -> "Files":
        """With no data, Python's manual. Files of `val` often lie in the data's folder, and are left out of it."""
        groups = finder.find_each(data) or [[Manual()]]
        found = cls.of(groups)
        if val is None:
            finder.check_used(found.data)
            return found
        held_out = finder.find([val], VALIDATION)
        finder.check_used([*found.data, *held_out])
        real_paths = {os.path.realpath(file.path) for file in held_out}
        kept = [[file for file in group if os.path.realpath(file.path) not in real_paths] for group in groups]
        rest = cls.of(kept, held_out)
        if not rest.data:
            _log.warning("--val holds all of the data, so the validation loss is of what was trained on")
            return cls.of(groups, held_out)
        left_out = len(found.data) - len(rest.data)
        if left_out:
            _log.warning("files that --val names are left out of the training data: %d", left_out)
        return rest

    @property
    def all(self) -> list[DataFile]:
        return [*self.data, *self.val]

    def val_location(self, name: str) -> str:
        """What a run records of `--val`. On the Hub, that has the revision."""
        if self.val and self.val[0].address:
            return hub.pinned(name, self.val[0].address)
        return located(name, Path.cwd())


class Splits(NamedTuple):
    """`fraction` is the share of the `whole` that is held out at its tail."""

    whole: Prepared
    training: Corpus
    validation: Corpus | None
    fraction: float | None

    @classmethod
    def of(cls, whole: Prepared, fraction: float | None) -> "Splits":
        if not fraction:
            return cls(whole, whole.corpus, None, fraction)
        training, validation = whole.corpus.split(int(len(whole.corpus) * (1 - fraction)))
        return cls(whole, training, validation, fraction)

    def problem(self, context: int) -> str | None:
        """Why they cannot be trained on, if they cannot."""
        whole, training = self.whole.corpus, self.training
        if whole.learned is not None and not training.targets:
            return "every record is held out to validate; give more records, or --val-fraction 0"
        if whole.learned is None and (len(training) <= context or not training.targets):
            has = f"{len(training):,} tokens to train on"
            if self.fraction:
                has += f" after {len(whole) - len(training):,} are held out"
            return (
                f"the data is too short: it has {has}, and one row takes {context + 1:,}; "
                "give more text, or a smaller --context"
            )
        if self.validation is not None and self.validation.targets < 1:
            fix = "a larger --val-fraction, or 0 for none" if self.fraction else "a longer --val file"
            return f"the validation split is too short to hold a target; give {fix}"
        return None


def is_there(name: str) -> bool:
    return hub.is_address(name) or may_exist(name)


def located(name: str, folder: Path) -> str:
    """Where some data lies, if a path counts from this `folder`."""
    if hub.is_address(name):
        return name
    return str(folder / name)


def sources_of(whole: Prepared) -> tuple[Source, ...]:
    return tuple(
        Source(file.path.name, Split(extent.end - extent.first, extent.identity), file.digest)
        for file, extent in zip(whole.files, whole.extents, strict=True)
    )


def changes_between(before: Sequence[Source], now: Sequence[Source]) -> str:
    """In words, which are none if each file gives the tokens that it did."""
    if len(before) != len(now):
        return f"the run read {_listed(before)}, and now {_listed(now)}"
    changes = []
    for old, new in zip(before, now, strict=True):
        if old.content != new.content:
            subject = "now" if new.name == old.name else new.name
            changes.append(f"{old.name} had {old.content}, and {subject} has {new.content}")
    return _some(changes, "; ")


def _listed(sources: Sequence[Source]) -> str:
    names = _some([source.name for source in sources], ", ")
    if len(sources) == 1:
        return f"1 file ({names})"
    return f"{len(sources):,} files ({names})"


def _some(items: list[str], between: str) -> str:
    if len(items) > _CHANGES_SHOWN:
        return between.join(items[:_CHANGES_SHOWN]) + " and more"
    return between.join(items)
