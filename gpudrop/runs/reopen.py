"""Making an earlier run's job and trainer again, and refusing when they would not be the same."""

import dataclasses
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpudrop.backend.select import select
from gpudrop.base.checks import Paths, as_paths
from gpudrop.base.errors import InputError, SnapshotError
from gpudrop.base.records import Difference
from gpudrop.checkpoints.folder import Run
from gpudrop.checkpoints.record import READ_ANEW, drift_between
from gpudrop.checkpoints.snapshots import Snapshots, check_record, check_same
from gpudrop.checkpoints.state import read_snapshot
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.flags import Settings
from gpudrop.model.code import GivenCode
from gpudrop.runs.branching import inherited
from gpudrop.runs.setup.job import Job, prepare
from gpudrop.runs.setup.splits import located
from gpudrop.runs.stepper import Stepper

if TYPE_CHECKING:
    from gpudrop.parallel.world import World

_READ_OTHERWISE = (
    "the data now reads otherwise (gpudrop has corrected how it reads such files, or they have changed): it"
)


def reopen(
    run: Run,
    snapshot: int | None,
    step: int,
    data: Paths = (),
    code: GivenCode | None = None,
    progress: Progress = unwatched,
    ranks: int = 1,
    **changes: Any,
) -> Job:
    """The job of a run, to go on from a snapshot or, with None, from the start.

    It takes the kind of device that made update `step`, or failing a GPU the CPU, which then shows as drift.
    """
    stored = run.record.settings
    if snapshot is not None:
        check_record(run, snapshot)
    paths = as_paths(data) or tuple(located(path, run.folder) for path in stored.data)
    settings = replace(stored, data=paths, device=run.record.device_of(step)).changed(**changes)
    _check_card(run, settings, code)
    job = prepare(settings, code, run, progress, ranks)
    check_same(run, job.record.fixed(), run.record.fixed())
    return job


def drift(run: Run, job: Job, step: int) -> list[Difference]:
    """How this process differs from the one that made an update."""
    first = {READ_ANEW: str(run.record.training)}
    found = drift_between(first | run.record.environment_of(step), first | job.record.environment)
    return [one._replace(name=_READ_OTHERWISE) if one.name == READ_ANEW else one for one in found]


def started(job: Job, ranks: "World | None" = None) -> Stepper:
    """With its trainer as it is before the run's first update."""
    stepper = Stepper(job, ranks, blank=job.record.parent is not None)
    if job.record.parent is not None:
        stepper.trainer.restore(inherited(job.record.parent, stepper.trainer.state()))
    return stepper


def restored(run: Run, job: Job, snapshot: int | None, ranks: "World | None" = None) -> Stepper:
    """With its trainer as it was at a snapshot or, with None, at the start."""
    if snapshot is None:
        return started(job, ranks)
    stepper, folder = Stepper(job, ranks, blank=True), Snapshots(run).path(snapshot)
    state, consumed = read_snapshot(folder), job.batches.pace.after(snapshot).microbatches
    try:
        if state.updates != (snapshot,) or snapshot > job.steps:
            raise SnapshotError(f"it is not the state after update {snapshot:,} of this run")
        if state.batches != consumed and READ_ANEW not in job.record.environment:
            raise SnapshotError(f"wrong batch cursor: its updates take {consumed:,}, not {state.batches:,}")
        if [optimizer.settings for optimizer in state.optimizers] != state.settings.get("optimizers"):
            raise SnapshotError("its optimizer does not have the run's settings")
        # Whether another device will do is the caller's to judge.
        stepper.trainer.restore(
            dataclasses.replace(state, settings={**state.settings, "backend": job.backend.name})
        )
    except SnapshotError as error:
        raise SnapshotError(f"cannot use the snapshot {folder}: {error}") from error
    return stepper


def _check_card(run: Run, settings: Settings, code: GivenCode | None) -> None:
    card = select(settings.device).card
    if settings.dtype == "bfloat16" and card is not None and not card.has_bfloat16:
        refusal = (
            f"the run is in bfloat16, which the {card.name} lacks, and a run keeps its dtype; "
            "use a card of sm_80 or later"
        )
        if Snapshots(run).newest() not in (None, settings.steps):
            refusal += (
                f", or go on in float16 with `{run.command('train --from', '--dtype', 'float16', code=code)}`"
            )
        raise InputError(refusal)
