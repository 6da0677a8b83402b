"""A run's data: found, given rows that hold its examples, and parted into training and validation tokens."""

import itertools
import logging
import math
import os
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base.errors import InputError
from gpudrop.base.records import Strict
from gpudrop.data.corpus import Corpus, Stretches
from gpudrop.data.mixing import Mix, Mixed
from gpudrop.data.order import Shuffled
from gpudrop.data.read import hub
from gpudrop.data.read.files import DataFile, Manual
from gpudrop.data.read.finding import Finder, may_exist
from gpudrop.data.read.sets import VALIDATION
from gpudrop.data.store import READING, Prepared
from gpudrop.data.tokenize.tokenizer import Description, Tokenizer

HeldOut = Literal["shares", "each", "tail", "files", "nothing"]

_CHANGES_SHOWN = 5
_OUTLIER = 4  # times the length that 99% of the examples are within
_MOST_LEFT_OUT = 0.01
_ENOUGH = 4096  # tokens to validate a source on, if that is at most a tenth of it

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
    """What is `held_out` is files, nothing, or the `val_fraction`: in shares of each kind, of each source, or the tail.

    `counts` are the files of each argument. An example that no row holds is cut if it `cuts`, and else left out.
    A `mix` has its tokens `by_source`, in training and in validation.
    """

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
    counts: tuple[int, ...] = ()
    cuts: bool = True
    mix: str | None = None
    by_source: tuple[tuple[int, int], ...] | None = None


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
    """The `training` tokens are the `kept` stretches of the `whole`, of which a `fraction` is held out.

    So many examples are `left_out` of both, as no row holds them.
    """

    whole: Prepared
    kept: Stretches
    training: Corpus
    validation: Corpus | None
    fraction: float | None
    left_out: int
    mix: Mix | None = None

    @classmethod
    def of(
        cls,
        whole: Prepared,
        context: int,
        held_out: HeldOut,
        fraction: float | None,
        counts: Sequence[int],
        mix: str | None = None,
    ) -> "Splits":
        corpus = whole.corpus
        ends = np.append(corpus.starts[1:], len(corpus))
        fits = corpus.example_lengths() <= context
        # Each document trains up to its cut, and validates from there.
        cuts = ends
        if fraction and held_out == "tail":
            cuts = _at_the_tail(corpus, ends, fraction)
        elif fraction and held_out == "shares":
            cuts = _in_shares(whole, ends, fits, fraction, counts)
        elif fraction and held_out == "each":
            cuts = _of_each(whole, ends, fits, fraction, counts)
        kept, held = Stretches(corpus.starts[fits], cuts[fits]), Stretches(cuts[fits], ends[fits])
        splits = cls(whole, kept, kept.of(corpus), None, fraction, int((~fits).sum()))
        if fraction and held_out not in ("files", "nothing"):
            splits = splits._replace(validation=held.of(corpus))
        if mix is not None:
            splits = splits._replace(mix=_mix_of(whole, kept, held, counts, mix))
        return splits

    def shuffled(self, *, rows: int, context: int, every: int, seed: int, alone: bool) -> Shuffled:
        if self.mix is None:
            return Shuffled(self.training, rows=rows, context=context, every=every, seed=seed, alone=alone)
        return Mixed(self.training, self.mix, rows=rows, context=context, every=every, seed=seed, alone=alone)

    def validations(self) -> list[Corpus]:
        """One for each source of a mix, if they gave it, and else the split as it is."""
        if self.validation is None:
            return []
        return in_sources(self.validation, self.mix.held_out if self.mix else ())

    def source(self, position: int, tokenizer: Tokenizer) -> tuple[str, int]:
        """The file and the line that a training token came from."""
        return self.whole.source(int(self.kept.in_whole(np.array(position))), tokenizer)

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
        if self.mix is not None:
            for number, source in enumerate(self.mix.training, 1):
                if not source.targets:
                    return f"DATA {number} of the mix has nothing left to train on"
        if self.validation is not None and not any(one.targets for one in self.validations()):
            fix = "a larger --val-fraction, or 0 for none" if self.fraction else "a longer --val file"
            return f"the validation split is too short to measure a loss on; give {fix}"
        return None


def context_for(corpora: Sequence[Corpus], usual: int, most: int, *, power_of_two: bool = False) -> int:
    """The length of a row that holds every example but outliers, and is no shorter than the `usual` one."""
    lengths = np.sort(np.concatenate([corpus.example_lengths() for corpus in corpora]))
    lengths = lengths[lengths > 0]
    if not lengths.size:
        return usual
    most = max(most, usual)
    if (lengths > most).mean() > _MOST_LEFT_OUT:
        advice = f"to cut the examples to that, give --context {most}{cost_of_cutting(corpora, most)}"
        if _targets_cut(corpora[0], most).sum() == corpora[0].targets:
            advice = (
                "no answer begins within that, so shorten the prompts, choose a model with a longer context, "
                f"or take this one beyond its own with --context {lengths[-1]}"
            )
        raise InputError(
            f"the longest example has {lengths[-1]:,} tokens, and the model was made for {most:,}; {advice}"
        )
    common = lengths[math.ceil(0.99 * len(lengths)) - 1]
    needed = int(lengths[lengths <= min(_OUTLIER * common, most)][-1])
    if needed <= usual:
        return usual
    if power_of_two:
        return min(1 << (needed - 1).bit_length(), most)
    return min(-(-needed // 64) * 64, most)


def cost_of_cutting(corpora: Sequence[Corpus], context: int) -> str:
    """As the end of a sentence that advises this context."""
    lost = np.concatenate([_targets_cut(corpus, context) for corpus in corpora])
    if not lost.size:
        return ""
    examples = sum(int((corpus.example_lengths() > 0).sum()) for corpus in corpora)
    share = lost.sum() / sum(corpus.targets for corpus in corpora)
    return f", which cuts {lost.size:,} of the {examples:,} examples and {share:.0%} of the targets"


def _targets_cut(corpus: Corpus, context: int) -> HostArray:
    """For each example that is longer than the context."""
    lengths, lost = corpus.example_lengths(), []
    for start, length in zip(corpus.starts[lengths > context], lengths[lengths > context], strict=True):
        assert corpus.learned is not None
        lost.append(corpus.learned[start + context : start + length].sum())
    return np.array(lost, np.int64)


def within(corpus: Corpus, context: int) -> Corpus:
    """Without the examples that no row of this length holds."""
    fits = corpus.example_lengths() <= context
    warn_of_outliers(int((~fits).sum()), context)
    return Stretches(corpus.starts[fits], np.append(corpus.starts[1:], len(corpus))[fits]).of(corpus)


def warn_of_outliers(count: int, context: int) -> None:
    if count:
        _log.warning(
            "examples that are left out, as they are longer than the context of %s tokens: %s",
            f"{context:,}",
            f"{count:,}",
        )


def _at_the_tail(corpus: Corpus, ends: HostArray, fraction: float) -> HostArray:
    """An example is never parted, but goes with the tail."""
    at = int(len(corpus) * (1 - fraction))
    if corpus.example_lengths()[corpus.document(at)]:
        at = int(corpus.starts[corpus.document(at)])
    return np.asarray(np.clip(at, corpus.starts, ends))


def _in_shares(
    whole: Prepared, ends: HostArray, among: HostArray, fraction: float, counts: Sequence[int]
) -> HostArray:
    """Each argument's plain text gives its tail. All records give their share together, however they lie in files."""
    starts, cuts = whole.corpus.starts, ends.copy()
    is_record = np.zeros(len(starts), bool)
    for index, file in enumerate(whole.files):
        own = whole.documents(index)
        is_record[own.start : own.stop] = file.has_records
    is_record &= among

    def take_tail(documents: HostArray, trained: int) -> None:
        lengths = ends[documents] - starts[documents]
        cuts[documents] = starts[documents] + np.clip(trained - (np.cumsum(lengths) - lengths), 0, lengths)

    for documents in _by_argument(whole, counts):
        texts = documents[among[documents] & ~is_record[documents]]
        take_tail(texts, int((ends[texts] - starts[texts]).sum() * (1 - fraction)))

    records = np.flatnonzero(is_record)
    if records.size:
        lengths = ends[records] - starts[records]
        share = int(fraction * lengths.sum())
        held = records[_by_hash(whole.keys[records], lengths, share)]
        cuts[held] = starts[held]
        size = int((ends[held] - starts[held]).sum())
        if size > share and not whole.corpus.example_lengths()[held].any():  # a long text gives only its tail
            take_tail(held, size - share)
    return cuts


def _of_each(
    whole: Prepared, ends: HostArray, fits: HostArray, fraction: float, counts: Sequence[int]
) -> HostArray:
    """Each argument gives its own share. A record or a prompt that one holds out is held out of the others too."""
    starts, cuts, shared = whole.corpus.starts, ends.copy(), np.zeros(len(ends), bool)
    for documents in _by_argument(whole, counts):
        among = np.zeros_like(fits)
        among[documents] = fits[documents]
        tokens = max(int((ends - starts)[among].sum()), 1)
        own = _in_shares(whole, ends, among, max(fraction, min(_ENOUGH / tokens, 0.1)), counts)
        cuts[documents] = own[documents]
        for keys in whole.keys.T:
            held = np.setdiff1d(keys[among & (own < ends)], keys[among & (own == ends)])
            shared |= ~among & np.isin(keys, held[held != 0])
    return np.where(shared & (cuts == ends), starts, cuts)


def _by_argument(whole: Prepared, counts: Sequence[int]) -> list[HostArray]:
    """The documents of each that has files."""
    files = itertools.pairwise([0, *itertools.accumulate(filter(None, counts))])
    return [np.arange(whole.documents(first).start, whole.documents(end - 1).stop) for first, end in files]


def in_sources(validation: Corpus, held_out: Sequence[int]) -> list[Corpus]:
    """Cut by the tokens that each source of a mix holds out, if any does."""
    if not any(held_out):
        return [validation]
    bounds = itertools.pairwise([0, *itertools.accumulate(held_out)])
    return [Stretches(np.array([first]), np.array([end])).of(validation) for first, end in bounds]


def shares_of(mix: str) -> list[Fraction]:
    shares = list(map(Fraction, mix.split(",")))
    return [share / sum(shares) for share in shares]


def _mix_of(whole: Prepared, kept: Stretches, held: Stretches, counts: Sequence[int], mix: str) -> Mix:
    shares = shares_of(mix)
    if len(shares) != len(counts):
        raise InputError(
            f"the mix has {len(shares)} shares for {len(counts)} DATA; give --mix one for each, or --mix none"
        )
    ends = [0, *(extent.end for extent in whole.extents)]
    ends = [ends[files] for files in itertools.accumulate(counts)]
    bounds = list(itertools.pairwise([0, *ends]))
    return Mix(
        shares,
        ends,
        [kept.between(*own).of(whole.corpus) for own in bounds],
        [len(held.between(*own)) for own in bounds],
    )


def _by_hash(keys: HostArray, lengths: HostArray, share: int) -> HostArray:
    """Which documents are held out: those of the lowest hashes, up to a `share` of tokens, and at least one record.

    Records with one prompt go together, unless together they are over the share.
    """
    prompts, records = keys.T
    _, group = np.unique(prompts, return_inverse=True)
    is_large = np.bincount(group, lengths)[group] > share
    hashes = np.where(is_large, records, prompts)
    if (hashes == hashes[0]).all():  # one record, many times over
        hashes = np.arange(len(hashes))
    _, unit = np.unique(hashes, return_inverse=True)
    sizes = np.bincount(unit, lengths)
    is_held = (sizes <= share) & (np.cumsum(sizes * (sizes <= share)) <= share)
    if not is_held.any():
        is_held[sizes.argmin()] = True
    return np.asarray(is_held[unit])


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


def changes_since(before: Sequence[Source], reading: int, whole: Prepared) -> str:
    """How the files differ from those that a run read under that revision, in words, if they do.

    A file that is as it was has not changed, even if it gives other tokens. That is drift.
    """
    now = sources_of(whole)
    if len(before) != len(now):
        return f"the run read {_listed(before)}, and now {_listed(now)}"
    changes = []
    for old, new, file in zip(before, now, whole.files, strict=True):
        # With no hash there is no telling. But only records are read by rules that change.
        may_be_unchanged = (
            old.file is None and reading < READING and file.has_records and old.name == new.name
        )
        if old.content != new.content and old.file != new.file and not may_be_unchanged:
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
