"""From settings to a job that is ready to train, or to a refusal. Nothing here writes to a run."""

import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.select import select
from gpudrop.data.order import Shuffled, in_order
from gpudrop.data.progress import Progress, unwatched
from gpudrop.dropout.policy import Policy
from gpudrop.dropout.stream import Dropout
from gpudrop.errors import InputError
from gpudrop.memory.budget import size
from gpudrop.memory.footprint import footprint
from gpudrop.model.batch import Batch
from gpudrop.model.config import DecoderConfig
from gpudrop.model.decoder import Decoder
from gpudrop.runs.environment import environment
from gpudrop.runs.folder import Run
from gpudrop.runs.journal import Metrics
from gpudrop.runs.origin import Origin
from gpudrop.runs.record import VERSION, Record, Split
from gpudrop.runs.settings import (
    DEFAULT_LR,
    DEFAULT_STEPS,
    DEFAULT_TUNING_EPOCHS,
    DEFAULT_TUNING_LR,
    DEFAULT_WARMUP,
    Settings,
)
from gpudrop.runs.sizing import Sizing
from gpudrop.runs.splits import find_data, read_splits
from gpudrop.selfcheck.check import require_sound_kernels
from gpudrop.training.optimizers import AdamW
from gpudrop.training.schedule import CosineSchedule
from gpudrop.training.trainer import Trainer


class Job:
    """`settings` has every choice filled in, so that it makes the same job whatever the defaults become.

    `earlier` is the run that the job goes on with or replays, if it is not a new one.
    """

    def __init__(self, asked: Settings, earlier: Run | None = None, progress: Progress = unwatched) -> None:
        files = find_data(asked, earlier)
        self._origin = origin = Origin(asked, files, earlier, progress)
        self.backend = select(asked.device)
        self._dtype = self.backend.dtype(asked.dtype)
        self._fitted(asked, origin.foreseen_config())  # before any time goes into training a tokenizer
        self.tokenizer, self.config = origin.tokenizer, origin.config()
        self._sizing = self._fitted(asked, self.config)
        work = self._sizing.work

        splits = read_splits(asked, files, self.tokenizer, self.config.context, earlier, progress)
        self.data = splits.whole
        self.training, self.validation = splits.training, splits.validation
        self.batches = Shuffled(
            self.training,
            rows=work.batch,
            context=self.config.context,
            every=work.every,
            seed=asked.seed,
        )
        steps = _steps(asked, self.batches.updates_an_epoch, origin.fine_tunes)
        warmup = min(DEFAULT_WARMUP, steps // 10) if asked.warmup is None else asked.warmup
        lr = asked.lr or (DEFAULT_TUNING_LR if origin.fine_tunes else DEFAULT_LR)
        min_lr = lr / 10 if asked.min_lr is None else asked.min_lr
        self.settings = replace(
            asked,
            data=tuple(_absolute(file.path) for file in files.data if asked.data),
            tokenizer=origin.tokenizer_name,
            val=None if asked.val is None else _absolute(asked.val),
            val_fraction=splits.fraction,
            context=self.config.context,
            batch=self.batches.shape[0],
            every=work.every,
            tokens_per_update=None,
            lanes=work.lane_count,
            recompute=work.recompute,
            steps=steps,
            epochs=None,
            lr=lr,
            min_lr=min_lr,
            warmup=warmup,
            device=self.backend.name,
            dtype=self._dtype.name,
        )
        self.schedule = CosineSchedule(warmup, steps, lr, min_lr)
        self.record = Record(
            version=VERSION,
            settings=self.settings,
            config=self.config,
            dropout=Policy(asked.dropout, asked.seed).record(),
            base=origin.base,
            tokenizer=self.tokenizer.description,
            sources=splits.sources,
            training=Split.of(self.training),
            validation=None if self.validation is None else Split.of(self.validation),
            environment=environment(self.backend),
        ).identified()
        self._identity = (self.record if earlier is None else earlier.record).identity

    def start(self, *, blank: bool = False) -> tuple[Decoder, Trainer]:
        """The model and its trainer, as they are before update 1. A `blank` model awaits a snapshot's weights."""
        settings = self.settings
        require_sound_kernels(self.backend, self._dtype, self.config.head_layout.size)
        recompute = self._sizing.work.recompute
        if isinstance(self.backend, CudaBackend):
            recompute = self._sizing.within_free_memory(self.backend)
        weights = () if blank else self._origin.weights()
        model = Decoder.holding(self.config, weights, self.backend, settings.dtype)
        optimizer = AdamW(
            model.parameters(),
            self.schedule.peak,
            betas=(settings.beta1, settings.beta2),
            weight_decay=settings.weight_decay,
            no_decay=[name for name in model.parameters() if name.endswith("_gain")],
        )
        return model, Trainer(
            model,
            optimizer,
            dropout=Dropout(settings.dropout, seed=settings.seed),
            schedule=self.schedule,
            clip=settings.clip or None,
            every=settings.every,
            lanes=settings.lanes,
            recompute=recompute,
            run=self._identity,
            data=self.training.identity,
        )

    def group(self, step: int) -> Iterator[Batch]:
        """The microbatches of an update."""
        return map(self.batches.microbatch, self.batches.group(step))

    def update(self, trainer: Trainer, group: Iterable[Batch]) -> Metrics:
        """Make the next update from its microbatches, and return its line for the journal."""
        began = time.perf_counter()
        (update,) = trainer.epoch(group)
        return Metrics(
            step=update.step,
            epoch=self.batches.epoch(update.step),
            loss=_finite(update.loss) if update.count else None,
            grad_norm=_finite(update.grad_norm),
            lr=update.lr,
            tokens=trainer.targets,
            dropout_cursor=trainer.dropout.cursor,
            fingerprint=trainer.fingerprint(),
            skipped=update.skipped,
            loss_scale=trainer.loss_scale,
            seconds=round(time.perf_counter() - began, 6),
        )

    def validates_after(self, step: int) -> bool:
        every = self.settings.eval_every
        return every > 0 and (step % every == 0 or step == self.schedule.total)

    def validate(self, trainer: Trainer) -> float | None:
        """The loss over the validation split, if there is one."""
        if self.validation is None:
            return None
        rows, context = self.batches.shape
        return trainer.evaluate(in_order(self.validation, rows=rows, context=context)).loss

    def plan(self) -> str:
        """What the job asks of its device's memory."""
        used = footprint(self._sizing.work)
        parts = ", ".join(f"{part} {size(nbytes)}" for part, nbytes in used.parts.items())
        rows, context = self.batches.shape
        return (
            f"the plan was {size(used.peak)} for {self.config.parameter_count:,} parameters and microbatches of "
            f"{rows:,} x {context:,} tokens: {parts}"
        )

    def _fitted(self, asked: Settings, config: DecoderConfig) -> Sizing:
        sizing = Sizing.of(asked, config, self.backend.card, self._dtype)
        if sizing.problem:
            raise InputError(sizing.problem)
        return sizing


def _steps(asked: Settings, updates_an_epoch: int, fine_tunes: bool) -> int:
    usual = min(DEFAULT_STEPS, DEFAULT_TUNING_EPOCHS * updates_an_epoch) if fine_tunes else DEFAULT_STEPS
    return asked.epochs * updates_an_epoch if asked.epochs else asked.steps or usual


def _absolute(path: str | Path) -> str:
    return str(Path(path).absolute())


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
