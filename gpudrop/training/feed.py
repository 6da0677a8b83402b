"""Where a run's microbatches come from, and how it is validated. A subclass may make them with the weights."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Protocol

from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.watch import region
from gpudrop.base.errors import InputError
from gpudrop.base.phases import counting
from gpudrop.data.corpus import Corpus
from gpudrop.data.order import Shuffled, in_order
from gpudrop.data.read.files import Progress
from gpudrop.data.splits import Splits
from gpudrop.model.batch import Batch, prepacked
from gpudrop.training.passes import Evaluation


class FeedError(InputError):
    """The user's code failed between two updates, so the trainer is whole and can be saved."""


class Judge(Protocol):
    """A trainer, on one rank or many."""

    def evaluate(self, batches: Iterable[Batch]) -> Evaluation: ...

    def log_probabilities(self, batches: Iterable[Batch]) -> Iterator[HostArray]: ...


class Feed:
    """The rows of the data, as they are."""

    judged_by = "loss"  # the figure that a mix gives for each source

    def __init__(self, batches: Shuffled, splits: Splits, trainer: Judge) -> None:
        self.batches, self.splits, self.trainer = batches, splits, trainer
        self._read_ahead: dict[int, Batch] = {}

    def group(self, step: int) -> Iterator[Batch]:
        """The microbatches of an update. The weights are those from before it."""
        for index in self.batches.group(step):
            if index in self._read_ahead:
                yield self._read_ahead.pop(index)
            else:
                yield self.batches.microbatch(index)

    def read_ahead(self, step: int) -> None:
        """An update's other microbatches are each prepared while the device works on the one before."""
        index = self.batches.group(step).start
        with region("data"), suppress(Exception):  # it is raised when the batch is due, between updates
            self._read_ahead = {index: prepacked(self.batches.microbatch(index))}

    def consumed(self, step: int) -> int | None:
        """The microbatches of all the updates through this one, if the data alone decides that."""
        return self.batches.pace.after(step).microbatches

    def figures(self) -> dict[str, float]:
        """Its own, of the last group."""
        return {}

    def validate(self) -> Evaluation | None:
        """The sources of a mix count by their shares, as they do in training."""
        found, mix = list(self._evaluations()), self.splits.mix
        if mix is None or len(found) < 2:
            return next(iter(found), None)
        by_source = {source: one for source, one in enumerate(found) if one is not None}
        if not by_source:
            return None
        shares = [float(mix.shares[source]) for source in by_source]
        lines = [{"loss": one.loss, **one.figures} for one in by_source.values()]
        figures = {name: fmean([line[name] for line in lines], shares) for name in lines[0]}
        for source, line in zip(by_source, lines, strict=True):
            figures[f"{self.judged_by}/{source + 1}"] = line[self.judged_by]
        return Evaluation(figures.pop("loss"), sum(one.targets for one in by_source.values()), figures)

    def recall(self, folder: Path, *, must: bool) -> None:
        """Take up what a run has kept in its folder. It `must` be there if the weights are no longer the first."""

    def keep_in(self, folder: Path, progress: Progress) -> None:
        """From now on this is a run that trains, and holds the folder's lock."""

    def _evaluations(self) -> Iterator[Evaluation | None]:
        """For each part of the validation split. One with no target has none."""
        for corpus in self.splits.validations():
            yield self.trainer.evaluate(self._in_order(corpus)) if corpus.targets else None

    def _in_order(self, corpus: Corpus) -> Iterator[Batch]:
        return counting("batch", in_order(corpus, rows=self.batches.shape[0], context=self.batches.shape[1]))
