"""From settings to a job that is ready to train, or to a refusal. Nothing here allocates, or writes to a run."""

import dataclasses
import logging
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from gpudrop.backend.base import Backend
from gpudrop.backend.select import select
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import Run
from gpudrop.checkpoints.migrations import VERSION
from gpudrop.checkpoints.record import Record, Split
from gpudrop.data.order import Shuffled
from gpudrop.data.packing import packing_for
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.data.revision import READING
from gpudrop.data.summary import DataSummary, summarize
from gpudrop.flags import (
    DEFAULT_MUON_WARMUP,
    DEFAULT_STEPS,
    DEFAULT_TUNING_EPOCHS,
    DEFAULT_WARMUP,
    Settings,
)
from gpudrop.model.architecture import Architecture
from gpudrop.model.code import GivenCode, as_code
from gpudrop.optim.schedule import SCHEDULES, WarmupSchedule
from gpudrop.runs.environment import environment
from gpudrop.runs.setup.fork import Fork
from gpudrop.runs.setup.sizing import Sizing
from gpudrop.runs.setup.source import ModelSource
from gpudrop.runs.setup.spec import job_spec, muon_momentum, peak_rate, schedule_name
from gpudrop.runs.setup.splits import Splits, find_data, read_splits
from gpudrop.runs.setup.traps import warn_if_little_is_seen, warn_of_fine_tuning, warn_of_leaks
from gpudrop.training.spec import JobSpec

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """The `record`'s settings have every choice filled in, so they make the same job whatever the defaults become."""

    record: Record
    spec: JobSpec
    sizing: Sizing
    backend: Backend
    source: ModelSource
    splits: Splits
    batches: Shuffled
    steps: int

    @cached_property
    def summary(self) -> DataSummary:
        return summarize(self.splits.whole, self.splits.validation, self.batches.windows)


def prepare(
    asked: Settings,
    code: GivenCode | None = None,
    earlier: Run | None = None,
    progress: Progress = unwatched,
    ranks: int = 1,
    fork: Fork | None = None,
) -> Job:
    """`earlier` is the run that the job goes on with or replays, if it is not a new one. A new branch has a `fork`."""
    parent = earlier.record.parent if earlier else None
    files = find_data(asked, earlier, branch=bool(fork or parent))
    source = ModelSource(asked, as_code(code), files, fork.model(asked, files) if fork else earlier, progress)
    backend = select(asked.device)
    if asked.lora and not source.fine_tunes:
        raise InputError(
            f"--lora adapts a trained model, and {asked.model} is a preset; name one with --model"
        )
    _fitted(
        asked, source.foreseen(), backend, ranks, earlier
    )  # before any time goes into training a tokenizer
    sizing = _fitted(asked, source.architecture, backend, ranks, earlier)
    spec, context = sizing.work, sizing.work.config.context

    splits = read_splits(asked, files, source.tokenizer, context, earlier, progress)
    if splits.problem:
        raise InputError(splits.problem)
    ordered_as = fork.run if fork and fork.has_order(asked, splits.training) else earlier
    packing = ordered_as.record.packing if ordered_as else packing_for(splits.training)
    batches = Shuffled(
        splits.training, rows=spec.batch, context=context, every=spec.every, seed=asked.seed, packing=packing
    )
    if parent := (fork.parent(asked, splits, batches) if fork else parent):
        batches = batches.starting(parent.start)
    steps = update_count(asked, batches, source.fine_tunes)
    if fork is not None:
        fork.check_length(asked, steps, batches.pace)
        warn_of_leaks(fork.run, splits)
    elif earlier is None:
        warn_of_fine_tuning(asked, source, splits, batches)
    schedule = _schedule(asked, spec.model, steps)
    if earlier is None:
        warn_if_little_is_seen(asked, files, steps, batches)
        if asked.schedule == "constant" and asked.min_lr:
            _log.warning("--min-lr has no effect, as --schedule constant stays at --lr")
    settings = replace(
        asked,
        data=tuple(file.location for file in files.data if asked.data),
        tokenizer=source.tokenizer_name,
        val=asked.val and files.val_location(asked.val),
        val_fraction=splits.fraction,
        context=context,
        batch=batches.shape[0],
        every=spec.every,
        tokens_per_update=None,
        lanes=spec.lane_count,
        recompute=str(spec.recompute),
        steps=schedule.total,
        epochs=None,
        lr=schedule.peak,
        schedule=schedule_name(asked),
        momentum=muon_momentum(asked),
        min_lr=schedule.floor,
        warmup=schedule.warmup,
        device=backend.name,
        dtype=spec.dtype,
    )
    record = Record(
        version=VERSION,
        settings=settings,
        config=spec.config,
        code=spec.model.stamp,
        dropout=spec.dropout.record(),
        parent=parent,
        base=source.base,
        adaptation=source.adaptation,
        selects_targets=spec.model.selects_targets,
        tokenizer=source.tokenizer.description,
        sources=splits.sources,
        training=Split.of(splits.training),
        validation=None if splits.validation is None else Split.of(splits.validation),
        reading=READING,
        packing=packing,
        environment=environment(backend),
    ).identified()
    if earlier is not None and record.sources != earlier.record.sources:
        record = record.read_anew(earlier.record)
    identity = (record if earlier is None else earlier.record).identity
    spec = dataclasses.replace(spec, schedule=schedule, run=identity, data=record.training.identity)
    return Job(record, spec, sizing, backend, source, splits, batches, schedule.total)


def update_count(asked: Settings, batches: Shuffled, fine_tunes: bool) -> int:
    last_of = batches.pace.last_update_of
    usual = min(DEFAULT_STEPS, last_of(DEFAULT_TUNING_EPOCHS)) if fine_tunes else DEFAULT_STEPS
    return last_of(asked.epochs) if asked.epochs else asked.steps or usual


def _fitted(
    asked: Settings, model: Architecture, backend: Backend, ranks: int, earlier: Run | None
) -> Sizing:
    sizing = Sizing.of(
        asked, job_spec(asked, model, backend), ranks, earlier.record.settings if earlier else None
    )
    if sizing.problem:
        raise InputError(sizing.problem)
    return sizing


def _schedule(asked: Settings, model: Architecture, steps: int) -> WarmupSchedule:
    longest = DEFAULT_MUON_WARMUP if asked.optimizer == "muon" else DEFAULT_WARMUP
    warmup = min(longest, steps // 10) if asked.warmup is None else asked.warmup
    lr = peak_rate(asked, model)
    name = schedule_name(asked)
    floor = (lr / 10 if name == "cosine" else 0.0) if asked.min_lr is None else asked.min_lr
    replace(
        asked, steps=steps, warmup=warmup, lr=lr, min_lr=floor
    ).changed()  # refuses them by their flags' names
    return SCHEDULES[name](warmup, steps, lr, floor)
