"""A job with its trainer: it makes the updates and the validations that a run's journal records."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec import UNSET

from gpudrop.backend.watch import region
from gpudrop.base.errors import SnapshotError
from gpudrop.checkpoints.folder import Run
from gpudrop.checkpoints.journal import Metrics
from gpudrop.checkpoints.snapshot_files import read_snapshot
from gpudrop.checkpoints.snapshots import Snapshots
from gpudrop.checkpoints.stored import warn_of_float16
from gpudrop.data.order import in_order
from gpudrop.memory.traffic import idleness
from gpudrop.model.batch import Batch, prepacked
from gpudrop.model.weight import Values
from gpudrop.parallel.leader import Leader
from gpudrop.runs.branch import state_at_fork
from gpudrop.runs.environment import survey
from gpudrop.runs.job import Job
from gpudrop.training.trainer import Trainer

if TYPE_CHECKING:
    from gpudrop.parallel.world import World

_log = logging.getLogger(__name__)


class Stepper:
    """The one place where a run's trainer is built, for one process or for all the `ranks`."""

    def __init__(self, job: Job, weights: Values, ranks: "World | None" = None) -> None:
        self.job, spec, backend = job, job.placement.spec, job.backend
        free = survey(ranks, backend, spec)
        if free is not None:
            spec = job.placement.within_free_memory(free)
        if job.recipe.model.base is not None:
            warn_of_float16(job.recipe.model.base.family, spec.dtype)
        idle = idleness(spec)
        if idle:
            _log.warning("%s", idle)
        self.trainer: Trainer | Leader
        if ranks is None:
            self.trainer = spec.trainer(backend, weights)
        else:
            self.trainer = Leader(ranks, spec, backend, weights)
        self._read_ahead: dict[int, Batch] = {}

    @classmethod
    def started(cls, job: Job, ranks: "World | None" = None) -> "Stepper":
        """As it is before the run's first update."""
        if job.recipe.parent is None:
            return cls(job, job.first_weights(), ranks)
        stepper = cls(job, job.frozen_weights(), ranks)
        stepper.trainer.restore(state_at_fork(job.recipe.parent, job.noted.run, stepper.trainer.state()))
        return stepper

    @classmethod
    def restored(cls, job: Job, run: Run, step: int | None, ranks: "World | None" = None) -> "Stepper":
        """As it was at the snapshot of an update or, with None, at the start. `check_record` has passed that one."""
        if step is None:
            return cls.started(job, ranks)
        stepper, folder = cls(job, job.frozen_weights(), ranks), Snapshots(run).path(step)
        state = read_snapshot(folder, job.recipe, like=stepper.trainer.state())
        consumed, then = job.batches.pace.after(step).microbatches, run.record.environment_of(step)
        rows_changed = any(then.get(name) != value for name, value in job.rows.items())
        if rows_changed:  # which is drift, and the updates so far would have taken other microbatches
            state = dataclasses.replace(state, batches=consumed, data_cursor=consumed)
        try:
            if state.updates != (step,) or step > run.record.steps:
                raise SnapshotError(f"it is not the state after update {step:,} of this run")
            if state.batches != consumed:
                raise SnapshotError(
                    f"wrong batch cursor: its updates take {consumed:,}, not {state.batches:,}"
                )
            stepper.trainer.restore(state)
        except SnapshotError as error:
            raise SnapshotError(f"cannot use the snapshot {folder}: {error}") from error
        return stepper

    def group(self, step: int) -> Iterator[Batch]:
        """The microbatches of an update."""
        for index in self.job.batches.group(step):
            if index in self._read_ahead:
                yield self._read_ahead.pop(index)
            else:
                yield self.job.batches.microbatch(index)

    def update(self, group: Iterable[Batch]) -> Metrics:
        """Make the next update from its microbatches, and return its line for the journal."""
        began, trainer, inputs = time.perf_counter(), self.trainer, []

        def counted(batch: Batch) -> Batch:
            inputs.append(int((batch.documents >= 0).sum()))
            return batch

        # This is update `updates + 1`. Its microbatches are an "epoch" to the trainer, which closes a short one too.
        with trainer.meanwhile(partial(self._prepare_first_of, trainer.updates + 2)):
            (update,) = trainer.epoch(map(counted, group))
        return Metrics(
            step=update.step,
            epoch=self.job.batches.epoch(update.step),
            loss=_finite(update.loss) if update.count else None,
            grad_norm=_finite(update.grad_norm),
            lr=update.lr,
            tokens=trainer.targets,
            inputs=UNSET if self.job.splits.training.learned is None else sum(inputs),
            dropout_cursor=trainer.dropout.cursor,
            fingerprint=trainer.fingerprint(),
            skipped=update.skipped,
            loss_scale=trainer.loss_scale,
            seconds=round(time.perf_counter() - began, 6),
        )

    def validate(self) -> float | None:
        """The loss over the validation split, if there is one."""
        if self.job.splits.validation is None:
            return None
        rows, context = self.job.batches.shape
        return self.trainer.evaluate(in_order(self.job.splits.validation, rows=rows, context=context)).loss

    def _prepare_first_of(self, step: int) -> None:
        """An update's other microbatches are each prepared while the device works on the one before."""
        index = self.job.batches.group(step).start
        with region("data"), suppress(Exception):  # it is raised when the batch is due, between updates
            self._read_ahead = {index: prepacked(self.job.batches.microbatch(index))}


def _finite(value: float) -> float | None:
    if math.isfinite(value):
        return value
    return None
