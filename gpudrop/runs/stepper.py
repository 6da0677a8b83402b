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
from gpudrop.checkpoints.journal import Metrics
from gpudrop.checkpoints.stored import warn_of_float16
from gpudrop.data.order import in_order
from gpudrop.data.packing import Packing
from gpudrop.memory.traffic import idleness
from gpudrop.model.batch import Batch, prepacked
from gpudrop.parallel.leader import Leader
from gpudrop.runs.setup.job import Job
from gpudrop.runs.setup.survey import survey
from gpudrop.training.trainer import Trainer

if TYPE_CHECKING:
    from gpudrop.parallel.world import World

_log = logging.getLogger(__name__)


class Stepper:
    """Its `trainer` starts as it is before update 1, on all the `ranks`. A `blank` one awaits a snapshot's weights."""

    def __init__(self, job: Job, ranks: "World | None" = None, *, blank: bool = False) -> None:
        self.job, spec, backend = job, job.spec, job.backend
        weights = job.source.frozen_base() if blank else job.source.weights()
        free = survey(ranks, backend, spec)
        warn_of_float16(job.record.base.family if job.record.base else None, spec.dtype)
        if free is not None:
            leaner = job.sizing.within_free_memory(free)
            spec = dataclasses.replace(spec, recompute=leaner.recompute, offload=leaner.offload)
        if advice := idleness(spec) or job.sizing.hint:
            _log.warning("%s", advice)
        self.trainer: Trainer | Leader = (
            spec.trainer(backend, weights) if ranks is None else Leader(ranks, spec, backend, weights)
        )
        self._read_ahead: dict[int, Batch] = {}

    def group(self, step: int) -> Iterator[Batch]:
        """The microbatches of an update."""
        for index in self.job.batches.group(step):
            yield (
                self._read_ahead.pop(index)
                if index in self._read_ahead
                else self.job.batches.microbatch(index)
            )

    def update(self, group: Iterable[Batch]) -> Metrics:
        """Make the next update from its microbatches, and return its line for the journal."""
        began, trainer, inputs = time.perf_counter(), self.trainer, []

        def counted(batch: Batch) -> Batch:
            inputs.append(int((batch.documents >= 0).sum()))
            return batch

        with trainer.meanwhile(partial(self._prepare_first_of, trainer.updates + 2)):
            (update,) = trainer.epoch(map(counted, group))
        return Metrics(
            step=update.step,
            epoch=self.job.batches.epoch(update.step),
            loss=_finite(update.loss) if update.count else None,
            grad_norm=_finite(update.grad_norm),
            lr=update.lr,
            tokens=trainer.targets,
            inputs=sum(inputs) if self.job.record.packing == Packing.BEST_FIT else UNSET,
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
    return value if math.isfinite(value) else None
