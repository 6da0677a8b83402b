"""Starting a run, and going on with one."""

import gc
import logging
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, Paths
from gpudrop.base.disk import locked
from gpudrop.base.errors import InputError, NonFiniteError, OutOfMemoryError
from gpudrop.base.records import then_and_now
from gpudrop.checkpoints.folder import (
    JOURNAL,
    REPORT,
    Run,
    check_unused,
    claimed,
    create_run,
    discard_run,
    open_run,
    recorded,
)
from gpudrop.checkpoints.journal import Journal, read_journal, write_journal
from gpudrop.checkpoints.record import drift_between
from gpudrop.checkpoints.snapshots import Snapshots, check_record
from gpudrop.flags import check_cut
from gpudrop.model.code import GivenCode
from gpudrop.parallel.launch import launched, lead, world
from gpudrop.runs.callback import Callback
from gpudrop.runs.loop import Loop, leave_report
from gpudrop.runs.profile import Profile
from gpudrop.runs.reopen import drift, reopen, restored, started
from gpudrop.runs.setup.config_file import with_config
from gpudrop.runs.setup.fork import Fork, requested
from gpudrop.runs.setup.job import Job, prepare

_log = logging.getLogger(__name__)


def train(
    data: Paths = (),
    *,
    out: AnyPath | None = None,
    config: AnyPath | None = None,
    stop_after: int | None = None,
    callbacks: Sequence[Callback] = (),
    code: GivenCode | None = None,
    profile: bool | None = None,
    from_run: AnyPath | None = None,
    **settings: Any,
) -> Run:
    """Train a decoder on some data, or with none on Python's manual, in the folder `out`.

    The settings are the flags of `gpudrop train`, as in `min_lr=1e-4`, and win over those of a `config` file.
    `code` is a Python file with a `build` function, or such a function, that makes a model of your own.
    `stop_after` saves and stops after that update. Ctrl-C does the same after the update in hand, and then the
    `KeyboardInterrupt` goes on. Under `mpiexec`, the ranks share the one run, and only rank 0 calls back.
    With `profile`, it ends by printing the time of an update, by op and by block.
    `from_run` is a run or a snapshot to go on from, with its state, its data, and the settings that are not given.
    """
    settings |= {"from_run": from_run}
    work = partial(_train, data, out, config, stop_after, callbacks, code, settings | {"profile": profile})
    return lead(work, arguments=(data, out, config, stop_after, settings))


def resume(
    run: AnyPath,
    *,
    data: Paths = (),
    stop_after: int | None = None,
    allow_drift: bool = False,
    callbacks: Sequence[Callback] = (),
    code: GivenCode | None = None,
    **changes: Any,
) -> Run:
    """Go on from a run's newest whole snapshot, with the bits that it would have had unbroken.

    `data` says where the training files are now. `changes` are the settings that may differ from here on,
    such as `save_every`. Another device or library gives other bits, so it needs `allow_drift`.
    """
    work = partial(_resume, run, data, stop_after, allow_drift, callbacks, code, changes)
    return lead(work, arguments=(run, data, stop_after, changes))


def _train(
    data: Paths,
    out: AnyPath | None,
    config: AnyPath | None,
    stop_after: int | None,
    callbacks: Sequence[Callback],
    code: GivenCode | None,
    settings: dict[str, Any],
) -> Run:
    settings = with_config(config, data=data, out=out, stop_after=stop_after, code=code, **settings)
    out, stop_after, code, profile = map(settings.get, ("out", "stop_after", "code", "profile"))
    if profile is not None and checks.switch("--profile", profile):
        callbacks = [Profile(), *callbacks]
    folder = None if out is None else Path(out)
    if folder is not None:
        check_unused(folder, code)
    check_cut(settings.get("cut"), launched().size)
    asked, fork = requested(settings)
    _check_stop(stop_after, after=fork.step if fork else 0)
    job = prepare(asked, code, None, partial(_tell_reading, callbacks), launched().size, fork)
    if fork and (drifted := drift_between(fork.run.record.environment_of(fork.step), job.record.environment)):
        _log.warning(
            "the bits may differ from those that the parent would reach, as %s", then_and_now(drifted)
        )
    for callback in callbacks:
        callback.on_data(job.summary)
    return _on_the_device(job, partial(_begin, job, fork, folder, stop_after, callbacks))


def _resume(
    run: AnyPath,
    data: Paths,
    stop_after: int | None,
    allow_drift: bool,
    callbacks: Sequence[Callback],
    code: GivenCode | None,
    changes: dict[str, Any],
) -> Run:
    check_cut(changes.get("cut"), launched().size)
    _check_stop(stop_after)
    with locked(open_run(run).folder):
        run = open_run(run)  # as the last writer left it
        run.record.settings.changed(**changes)  # a finished run refuses the same ones as any other
        last = min(filter(None, (stop_after, run.record.settings.steps)), default=1)
        snapshot = Snapshots(run).newest()
        journal = read_journal(run.folder / JOURNAL, through=snapshot or run.record.start.updates)
        if snapshot is not None and snapshot >= last:
            check_record(run, snapshot)
            _tidy(run, journal)
            return run
        progress = partial(_tell_reading, callbacks)
        job = reopen(run, snapshot, snapshot or 0, data, code, progress, launched().size, **changes)
        if (drifted := drift(run, job, snapshot or 0)) and not allow_drift:
            raise InputError(
                f"the bits will differ from those of an unbroken run, as {then_and_now(drifted)}; "
                "to go on all the same, add --allow-drift"
            )
        if snapshot is None:
            _log.warning(
                "%s has no whole snapshot, so it starts again from update %d",
                run.folder,
                run.record.start.updates + 1,
            )
        return _on_the_device(job, partial(_go_on, run, job, snapshot, journal, stop_after, callbacks))


def _begin(
    job: Job, fork: Fork | None, out: Path | None, stop_after: int | None, callbacks: Sequence[Callback]
) -> Run:
    record, stepper = job.record, started(job, world())
    journal = fork.journal(record.parent) if fork and record.parent else {}
    with claimed(out, record.parent.address if record.parent else record.settings.model) as folder:
        try:
            run = create_run(folder, record, job.source.tokenizer, job.splits.validation, journal)
            Loop(run, stepper, journal, callbacks).run(stop_after)
        except Exception as error:
            # A run that diverged at once is kept, since `replay` can explain it.
            if stepper.trainer.updates == record.start.updates and not isinstance(error, NonFiniteError):
                discard_run(folder)
            raise
    return run


def _go_on(
    run: Run,
    job: Job,
    snapshot: int | None,
    journal: Journal,
    stop_after: int | None,
    callbacks: Sequence[Callback],
) -> Run:
    stepper = restored(run, job, snapshot, world())
    # All that could refuse is behind us, and each of these writes can be done again after a crash.
    Snapshots(run).set_aside(after=snapshot)
    write_journal(run.folder / JOURNAL, journal.values())
    settings = replace(
        job.record.settings, data=tuple(_portable(path, run.folder) for path in job.record.settings.data)
    )
    run = recorded(run.folder, run.record.resumed(stepper.trainer.updates, settings, job.record.environment))
    Loop(run, stepper, journal, callbacks).run(stop_after)
    return run


def _tell_reading(callbacks: Sequence[Callback], done: int, total: int) -> None:
    for callback in callbacks:
        callback.on_read(done, total)


def _tidy(run: Run, journal: Journal) -> None:
    """What a run that died just after its last snapshot left undone."""
    Snapshots(run).prune(journal)
    if not (run.folder / REPORT).exists():
        leave_report(run)


def _on_the_device(job: Job, work: Callable[[], Run]) -> Run:
    """A notebook keeps its last traceback, whose frames must not keep the trainer and with it the card."""
    try:
        return work()
    except (KeyboardInterrupt, SystemExit, OutOfMemoryError) as error:
        traceback.clear_frames(error.__traceback__)
        gc.collect()
        if isinstance(error, OutOfMemoryError):
            raise OutOfMemoryError(f"{error}; {job.sizing}") from error
        raise


def _portable(path: str, folder: Path) -> str:
    """Data inside the run's folder is named from there, so that it moves with the run."""
    inside = Path(path).is_relative_to(folder.absolute())
    return Path(path).relative_to(folder.absolute()).as_posix() if inside else path


def _check_stop(stop_after: int | None, after: int = 0) -> None:
    if stop_after is not None:
        checks.whole("--stop-after", stop_after, least=after + 1)
