"""A job with its trainer: it makes the updates that a run's journal records."""

import dataclasses
import logging
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, cast

from msgspec import UNSET

from gpudrop.base.errors import SnapshotError
from gpudrop.checkpoints.folder import Run
from gpudrop.checkpoints.journal import Metrics, finite
from gpudrop.checkpoints.snapshot_files import read_snapshot
from gpudrop.checkpoints.snapshots import Snapshots
from gpudrop.checkpoints.stored import warn_of_float16
from gpudrop.memory.traffic import idleness
from gpudrop.model.batch import Batch
from gpudrop.model.decoder import Decoder
from gpudrop.model.network import Network
from gpudrop.model.weight import Values
from gpudrop.parallel.leader import Leader
from gpudrop.runs.branch import state_at_fork
from gpudrop.runs.environment import survey
from gpudrop.runs.job import Job
from gpudrop.runs.rollouts import Rollouts
from gpudrop.training.dpo import DPO, Pairs
from gpudrop.training.feed import Feed
from gpudrop.training.grpo import GRPO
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
        self.feed = self._feed()

    @property
    def network(self) -> Network:
        """This process's, with the current weights."""
        if isinstance(self.trainer, Leader):
            return self.trainer.member.model.network
        return cast(Decoder, self.trainer.model).network

    def _feed(self) -> Feed:
        job, trainer, objective = self.job, self.trainer, self.job.placement.spec.objective
        if isinstance(objective, DPO):
            return Pairs(job.batches, job.splits, trainer)
        if not isinstance(objective, GRPO):
            return Feed(job.batches, job.splits, trainer)
        return Rollouts(
            job.batches,
            job.splits,
            trainer,
            objective=objective,
            network=self.network,
            tokenizer=job.tokenizer,
            seed=job.recipe.seed,
            exam=job.exam,
        )

    @classmethod
    def started(cls, job: Job, ranks: "World | None" = None) -> "Stepper":
        """As it is before the run's first update."""
        if job.recipe.parent is None:
            return cls(job, job.first_weights(), ranks)
        stepper = cls(job, job.frozen_weights(), ranks)
        parent, state = state_at_fork(job.recipe.parent, job.noted.run, stepper.trainer.state())
        stepper.trainer.restore(state)
        stepper.feed.recall(parent.folder, must=False)
        return stepper

    @classmethod
    def restored(cls, job: Job, run: Run, step: int | None, ranks: "World | None" = None) -> "Stepper":
        """As it was at the snapshot of an update or, with None, at the start. `check_record` has passed that one."""
        if step is None:
            stepper = cls.started(job, ranks)
            stepper.feed.recall(run.folder, must=False)
            return stepper
        stepper, folder = cls(job, job.frozen_weights(), ranks), Snapshots(run).path(step)
        state = read_snapshot(folder, job.recipe, like=stepper.trainer.state())
        consumed, then = stepper.feed.consumed(step), run.record.environment_of(step)
        if consumed is None:
            consumed = state.batches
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
        stepper.feed.recall(run.folder, must=True)
        return stepper

    def group(self, step: int) -> Iterator[Batch]:
        """The microbatches of an update."""
        return self.feed.group(step)

    def update(self, group: Iterable[Batch]) -> Metrics:
        """Make the next update from its microbatches, and return its line for the journal."""
        began, trainer, inputs = time.perf_counter(), self.trainer, []

        def counted(batch: Batch) -> Batch:
            inputs.append(int((batch.documents >= 0).sum()))
            return batch

        # This is update `updates + 1`. Its microbatches are an "epoch" to the trainer, which closes a short one too.
        with trainer.meanwhile(partial(self.feed.read_ahead, trainer.updates + 2)):
            (update,) = trainer.epoch(map(counted, group))
        figures = self.feed.figures()
        if update.count:
            figures |= update.figures
        return Metrics(
            step=update.step,
            epoch=self.job.batches.epoch(update.step),
            loss=finite(update.loss) if update.count else None,
            grad_norm=finite(update.grad_norm),
            lr=update.lr,
            tokens=trainer.targets,
            inputs=UNSET if self.job.splits.training.learned is None else sum(inputs),
            dropout_cursor=trainer.dropout.cursor,
            fingerprint=trainer.fingerprint(),
            skipped=update.skipped,
            loss_scale=trainer.loss_scale,
            seconds=round(time.perf_counter() - began, 6),
            figures={name: finite(value) for name, value in figures.items()},
        )
