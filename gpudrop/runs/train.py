"""Starting a run, and going on with one."""

import gc
import logging
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, Paths
from gpudrop.base.disk import locked
from gpudrop.base.errors import InputError, NonFiniteError, OutOfMemoryError
from gpudrop.base.phases import phase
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
from gpudrop.checkpoints.journal import Journal, read_journal, stale_validations, write_journal
from gpudrop.checkpoints.record import Record, drift_between
from gpudrop.checkpoints.snapshots import Snapshots, check_record
from gpudrop.data.splits import sources_of
from gpudrop.data.summary import summarize
from gpudrop.flags import check_cut
from gpudrop.model.code import GivenCode
from gpudrop.parallel.launch import launched, lead, world
from gpudrop.runs.callbacks import Callback, Profile
from gpudrop.runs.config_file import with_config
from gpudrop.runs.job import Job, reopen
from gpudrop.runs.live import Live
from gpudrop.runs.logs import logs_of
from gpudrop.runs.loop import Loop, leave_report
from gpudrop.runs.probe import check_for_leaks
from gpudrop.runs.resolve import Resolution
from gpudrop.runs.rollouts import needed_reward
from gpudrop.runs.stepper import Stepper
from gpudrop.training.objective import GivenObjective
from gpudrop.training.rewards import GivenReward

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
    """Fine-tune a model or train a new one, as a run in the folder `out`. With no data it uses Python's manual.

    The settings are the flags of `gpudrop train`, as in `min_lr=1e-4`, and win over those of a `config` file.
    `code` is a Python file with a `build` function, or such a function, that makes a model of your own.
    `stop_after` saves and stops after that update. Ctrl-C does the same after the update in hand, and then the
    `KeyboardInterrupt` goes on. Under `mpiexec`, the processes share the run, and the first calls back.
    With `profile`, it ends by printing the time of an update, by op and by block.
    `from_run` is a run or a snapshot to go on from, with its state, its data, and the settings that are not given.
    """
    settings |= {"data": data, "out": out, "stop_after": stop_after, "from_run": from_run}
    work = partial(_train, config, callbacks, settings | {"code": code, "profile": profile})
    return lead(work, arguments=(config, settings | {"reward": None}))  # a function's repr has its address


def resume(
    run: AnyPath,
    *,
    data: Paths = (),
    stop_after: int | None = None,
    allow_drift: bool = False,
    callbacks: Sequence[Callback] = (),
    code: GivenCode | None = None,
    objective: GivenObjective | None = None,
    reward: GivenReward | None = None,
    **changes: Any,
) -> Run:
    """Continue a run from its last complete snapshot, with exactly the results of an uninterrupted run.

    `data` says where the training files are now. `changes` are the settings that may differ from here on,
    such as `save_every`. Another device or library gives slightly different results, so it needs
    `allow_drift`. A run's own `code`, `objective` and `reward` must be given again.
    """
    work = partial(_resume, run, data, stop_after, allow_drift, callbacks, code, objective, reward, changes)
    return lead(work, arguments=(run, data, stop_after, changes))


def _train(config: AnyPath | None, callbacks: Sequence[Callback], given: dict[str, Any]) -> Run:
    given = with_config(config, **given)
    out, stop_after = given.get("out"), given.get("stop_after")
    if checks.switch("--profile", given.get("profile", False)):
        callbacks = [Profile(), *callbacks]
    if out is not None:
        out = Path(out)
        check_unused(out, given.get("code"))
    check_cut(given.get("cut"), launched().size)

    resolution = Resolution(given, partial(_tell_reading, callbacks))
    branch, callbacks = resolution.branch, [*logs_of(resolution.asked.log), *callbacks]
    _check_stop(stop_after, after=branch.step if branch else 0)
    job = resolution.job(launched().size)
    journal: Journal = {}
    if branch and job.recipe.parent:
        journal = branch.journal(job.recipe.parent)
        then = branch.run.record.environment_of(branch.step)
        if then["data"] != job.rows["data"]:  # which has had its own warning
            then = then | job.rows
        drifted = drift_between(then, job.environment)
        if drifted:
            _log.warning(
                "the results may differ slightly from those that the original run would reach, as %s",
                then_and_now(drifted),
            )
    if callbacks:
        summary = summarize(job.splits, job.batches.windows)
        for callback in callbacks:
            callback.on_data(summary)
    validated = [file.path for file in resolution.files.val or resolution.files.data]
    return _on_the_device(job, partial(_begin, job, validated, journal, out, stop_after, callbacks))


def _begin(
    job: Job,
    validated: list[Path],
    journal: Journal,
    out: Path | None,
    stop_after: int | None,
    callbacks: Sequence[Callback],
) -> Run:
    with phase("Loading the weights"):
        stepper = Stepper.started(job, world())
    live = Live(stepper)
    check_for_leaks(stepper)
    record = Record(
        identity=job.identity,
        recipe=job.recipe,
        flags=job.chosen.unplaced(),
        sources=sources_of(job.splits.whole),
        environment=job.environment,
    )
    with claimed(out, record.parent.address if record.parent else job.settings.model) as folder:
        try:
            run = create_run(
                folder, record, job.tokenizer, job.splits.validation, journal, job.bases(), validated
            )
            Loop(run, live, journal, callbacks).run(stop_after)
        except Exception as error:
            # A run that diverged at once is kept, since `replay` can explain it.
            if stepper.trainer.updates == job.recipe.start.updates and not isinstance(error, NonFiniteError):
                discard_run(folder)
            raise
    return run


def _resume(
    name: AnyPath,
    data: Paths,
    stop_after: int | None,
    allow_drift: bool,
    callbacks: Sequence[Callback],
    code: GivenCode | None,
    objective: GivenObjective | None,
    reward: GivenReward | None,
    changes: dict[str, Any],
) -> Run:
    check_cut(changes.get("cut"), launched().size)
    _check_stop(stop_after)
    with locked(open_run(name).folder):
        run = open_run(name)  # as the last writer left it
        settings = run.record.settings.resumed(**changes)  # a finished run refuses the same ones as any other
        if objective is not None:
            run.record.recipe.objective.objective(objective, run.folder)
        snapshot, start = Snapshots(run).newest(), run.record.start.updates
        journal = read_journal(run.folder / JOURNAL, through=snapshot or start)
        if snapshot is not None:
            check_record(run, snapshot)
            if snapshot >= min(stop_after or run.record.steps, run.record.steps):
                _tidy(run, journal)
                return run
            stale = stale_validations(journal, start)
            if settings.patience and stale >= settings.patience:
                _log.warning("the last %d validations did not improve; --patience 0 goes on anyway", stale)
                _tidy(run, journal)
                return run

        callbacks = [*logs_of(settings.log), *callbacks]
        if run.record.recipe.objective.kind == "grpo":
            reward = needed_reward(reward, run.record.recipe.objective.reward)
        elif reward is not None:
            raise InputError("--reward is a setting of GRPO, which this run does not use")
        job = reopen(
            run,
            snapshot or 0,
            data,
            code,
            partial(_tell_reading, callbacks),
            launched().size,
            objective,
            reward,
            **changes,
        )
        drifted = job.drift_from(run, snapshot or 0)
        if drifted and not allow_drift:
            raise InputError(
                "the results will not be identical to those of an uninterrupted run, as "
                f"{then_and_now(drifted)}; to go on anyway, add --allow-drift"
            )
        if drifted:
            _log.warning(
                "the results will not be identical to those of an uninterrupted run, as %s",
                then_and_now(drifted),
            )
        if snapshot is None:
            _log.warning(
                "%s has no complete snapshot, so it starts again from update %d", run.folder, start + 1
            )
        return _on_the_device(job, partial(_go_on, run, job, snapshot, journal, stop_after, callbacks))


def _go_on(
    run: Run,
    job: Job,
    snapshot: int | None,
    journal: Journal,
    stop_after: int | None,
    callbacks: Sequence[Callback],
) -> Run:
    with phase("Loading the snapshot"):
        stepper = Stepper.restored(job, run, snapshot, world())
    live = Live(stepper)
    settings = job.chosen.replaced(data=[_portable(path, run.folder) for path in job.chosen.data])
    record = run.record.resumed(
        stepper.trainer.updates, settings, sources_of(job.splits.whole), job.environment
    )
    # All that could refuse is behind us, and each of these writes can be done again after a crash.
    Snapshots(run).set_aside(after=snapshot)
    write_journal(run.folder / JOURNAL, journal.values())
    run = recorded(run.folder, record)
    Loop(run, live, journal, callbacks).run(stop_after)
    return run


def _tell_reading(callbacks: Sequence[Callback], done: int, total: int) -> None:
    for callback in callbacks:
        callback.on_read(done, total)


def _tidy(run: Run, journal: Journal) -> None:
    """What a run that died just after its last snapshot left undone."""
    Snapshots(run).prune(journal)
    report = run.folder / REPORT
    if not report.exists() or report.stat().st_mtime < (run.folder / JOURNAL).stat().st_mtime:
        leave_report(run)


def _on_the_device(job: Job, work: Callable[[], Run]) -> Run:
    """A notebook keeps its last traceback, whose frames must not keep the trainer and with it the card."""
    try:
        return work()
    except (KeyboardInterrupt, SystemExit, OutOfMemoryError) as error:
        traceback.clear_frames(error.__traceback__)
        gc.collect()
        if isinstance(error, OutOfMemoryError):
            raise OutOfMemoryError(f"{error}; {job.placement}") from error
        raise


def _portable(path: str, folder: Path) -> str:
    """Data inside the run's folder is named from there, so that it moves with the run."""
    if Path(path).is_relative_to(folder.absolute()):
        return Path(path).relative_to(folder.absolute()).as_posix()
    return path


def _check_stop(stop_after: int | None, after: int = 0) -> None:
    if stop_after is not None:
        checks.whole("--stop-after", stop_after, least=after + 1)
