"""Where a run's microbatches come from, and how it is validated. A subclass may make them with the weights."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.watch import region
from gpudrop.base.errors import InputError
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
        if self.splits.validation is None:
            return None
        rows, context = self.batches.shape
        return self.trainer.evaluate(in_order(self.splits.validation, rows=rows, context=context))

    def recall(self, folder: Path, *, must: bool) -> None:
        """Take up what a run has kept in its folder. It `must` be there if the weights are no longer the first."""

    def keep_in(self, folder: Path, progress: Progress) -> None:
        """From now on this is a run that trains, and holds the folder's lock."""
