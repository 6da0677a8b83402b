"""The training loop: an update, a line in the journal, and in the end a saved model."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from gpudrop.errors import NonFiniteError
from gpudrop.model.decoder import Decoder
from gpudrop.runs.folder import JOURNAL, Run, check_unused, create_run, discard_run
from gpudrop.runs.job import Job
from gpudrop.runs.journal import Journal, Metrics
from gpudrop.runs.settings import AnyPath, Paths, Settings
from gpudrop.selfcheck.check import require_sound_kernels
from gpudrop.training.group import Update
from gpudrop.training.interrupts import uninterrupted
from gpudrop.training.trainer import Trainer


class Callback:
    """Watches a run. Override the methods that you need."""

    def on_start(self, run: Run) -> None:
        """The settings and the data were accepted, and the folder is made."""

    def on_update(self, metrics: Metrics) -> None:
        """An update is in the journal."""


def train(
    data: Paths = (), *, out: AnyPath | None = None, callbacks: Sequence[Callback] = (), **settings: Any
) -> Run:
    """Train a decoder on text files, or with none on Python's manual, and save it in the folder `out`.

    The settings are the flags of `gpudrop train`, as in `min_lr=1e-4`. On Ctrl-C the model is saved as its
    last update left it, and the `KeyboardInterrupt` goes on.
    """
    folder = None if out is None else Path(out)
    if folder is not None:
        check_unused(folder)
    job = Job(Settings.of(data, **settings))
    require_sound_kernels(job.backend, job.backend.dtype(job.settings.dtype), job.config.head_layout.size)
    model, trainer = job.start()
    run = create_run(folder, job)
    loop = _Loop(job, trainer, Journal(run.folder / JOURNAL), callbacks)
    try:
        for callback in callbacks:
            callback.on_start(run)
        loop.finish()
        _save(model, run, trainer.updates)
    except KeyboardInterrupt:
        if trainer.updates:
            with uninterrupted():
                loop.catch_up()
                _save(model, run, trainer.updates)
        raise
    finally:
        if not trainer.updates:
            discard_run(run)
    return run


class _Loop:
    def __init__(self, job: Job, trainer: Trainer, journal: Journal, callbacks: Sequence[Callback]) -> None:
        self._job, self._trainer, self._journal, self._callbacks = job, trainer, journal, callbacks
        self._began = time.perf_counter()  # the update in hand

    def finish(self) -> None:
        """Make the updates that remain."""
        job, trainer = self._job, self._trainer
        for step in range(trainer.updates + 1, job.schedule.total + 1):
            self._began = time.perf_counter()
            try:
                (update,) = trainer.epoch(job.group(step))
                metrics = self._measure(update)
                if (batches := job.validation_after(step)) is not None:
                    metrics = replace(metrics, val_loss=trainer.evaluate(batches).loss)
            except NonFiniteError as error:
                raise _diverged(step) from error
            self._report(metrics)

    def catch_up(self) -> None:
        """Journal an update whose line an interrupt cut off, so that the last line describes the weights."""
        update = self._trainer.last_update
        if update is not None and update.step > self._journal.last_step:
            self._report(self._measure(update))

    def _measure(self, update: Update) -> Metrics:
        return Metrics(
            step=update.step,
            epoch=self._job.batches.epoch(update.step),
            loss=_finite(update.loss) if update.count else None,
            grad_norm=_finite(update.grad_norm),
            lr=update.lr,
            tokens=self._trainer.targets,
            dropout_cursor=self._trainer.dropout.cursor,
            fingerprint=self._trainer.fingerprint(),
            skipped=update.skipped,
            loss_scale=self._trainer.loss_scale,
            seconds=round(time.perf_counter() - self._began, 6),
        )

    def _report(self, metrics: Metrics) -> None:
        with uninterrupted():  # so that the callbacks see every line that the journal gets
            self._journal.append(metrics)
            for callback in self._callbacks:
                callback.on_update(metrics)


def _save(model: Decoder, run: Run, step: int) -> None:
    # An update is judged by its gradients, so weights that it overflowed would show only in the next one.
    if not all(np.isfinite(parameter.numpy()).all() for parameter in model.parameters().values()):
        raise _diverged(step)
    model.save(run.folder)


def _diverged(step: int) -> NonFiniteError:
    return NonFiniteError(
        f"update {step:,} gave values that are NaN or infinite, so no model was saved; "
        "try a lower --lr or a longer --warmup"
    )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
