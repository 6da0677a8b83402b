"""A run's snapshots: a folder each, named for its update, which appears and disappears by one rename."""

import logging
import math
import os
import re
from contextlib import suppress
from pathlib import Path

from gpudrop.base import disk
from gpudrop.base.checks import AnyPath
from gpudrop.base.disk import failing_to
from gpudrop.base.errors import InputError
from gpudrop.base.records import differences, then_and_now
from gpudrop.checkpoints.folder import BEST, JOURNAL, RECORD, SNAPSHOTS, Run, find_run
from gpudrop.checkpoints.journal import Journal, read_journal, stale_validations, validations
from gpudrop.checkpoints.record import described
from gpudrop.checkpoints.snapshot_files import damage, read_state, write_snapshot
from gpudrop.model.architecture import Architecture
from gpudrop.training.snapshot import Snapshot

DAMAGED = ".damaged"
_NAME = re.compile(r"[0-9]{8}|[1-9][0-9]{8,}")
_CLEARLY = 0.03  # of loss, which is 3% of perplexity

_log = logging.getLogger(__name__)


class Snapshots:
    """Any process may read. Only the holder of the run's lock may save, prune or set aside."""

    def __init__(self, run: Run) -> None:
        self._run, self._folder = run, run.folder / SNAPSHOTS

    def path(self, step: int) -> Path:
        return self._folder / f"{step:08}"

    def steps(self) -> list[int]:
        with failing_to("read", self._folder):
            if not self._folder.is_dir():
                return []
            names = [path.name for path in self._folder.iterdir() if path.is_dir()]
        return sorted(int(name) for name in names if _NAME.fullmatch(name))

    def newest(self, through: int | None = None) -> int | None:
        """The last whole snapshot, up to update `through`. Each damaged one on the way gets a warning."""
        for step in reversed(self.steps()):
            if through is not None and step > through:
                continue
            cause = damage(self.path(step))
            if cause is None:
                return step
            if step not in self.steps():  # the run is training, and has a newer one by now
                return self.newest(through)
            _log.warning("the snapshot %s is damaged, and will not be used: %s", self.path(step), cause)
        return None

    def best(self, journal: Journal) -> int | None:
        """The first snapshot with the least validation loss. That of update 0 has learned nothing, and is never it."""
        losses = validations(journal, first=1)
        return min((step for step in self.steps() if step in losses), key=losses.__getitem__, default=None)

    def worse_than_best(self, step: int) -> str | None:
        """A warning, if by the last validation up to this update the run had clearly passed its best."""
        try:
            journal = read_journal(self._run.folder / JOURNAL, through=step)
        except InputError:  # a model is of use without its journal
            return None
        best, losses = self.best(journal), validations(journal)
        if best is None:
            return None
        last = max(losses)
        what, worsened, sign = "loss", "raised", 1
        if self._run.record.recipe.objective.kind == "grpo":
            what, worsened, sign = "reward", "lowered", -1
        shown = {step: f"{sign * loss:.4f}" for step, loss in losses.items()}
        if losses[best] >= losses.get(0, math.inf) + _CLEARLY:
            return (
                f"training has only {worsened} the validation {what}, from {shown[0]} to {shown[best]} at best; "
                "try a lower --lr"
            )
        if losses[last] < losses[best] + _CLEARLY:
            return None
        return (
            f"the validation {what} was {shown[best]} after update {best:,}, and {shown[last]} after "
            f"update {last:,}; {self._run.folder}{BEST} names the better model"
        )

    def has_lost_patience(self, step: int) -> bool:
        """Whether `--patience` ends the run at this update, before its last."""
        record = self._run.record
        patience = record.settings.patience
        if patience and step < record.steps:
            with suppress(InputError):  # a model is of use without its journal
                journal = read_journal(self._run.folder / JOURNAL, through=step)
                return stale_validations(journal, record.start.updates) >= patience
        return False

    def save(self, step: int, snapshot: Snapshot, model: Architecture) -> None:
        with failing_to("write", self.path(step)):
            disk.sync(self._run.folder / JOURNAL)  # no snapshot may outlast the lines that lead to it
            disk.make_folder(self._folder)
            disk.sweep(self._folder)
            with disk.whole_folder(self.path(step)) as folder:
                write_snapshot(folder, snapshot, model, self._run.record)

    def prune(self, journal: Journal) -> None:
        """Keep the last few, the best, and a branch's first, which nothing but its parent could make again."""
        steps, record = self.steps(), self._run.record
        kept = {*steps[-record.settings.keep :], self.best(journal)}
        if record.parent is not None:
            kept.add(record.start.updates)
        with failing_to("remove an old snapshot from", self._folder):
            try:
                for step in set(steps) - kept:
                    disk.remove(self.path(step))
                disk.sweep(self._folder)
            except PermissionError as error:  # Windows, while something reads it; the next save tries again
                _log.warning("an old snapshot in %s stays for now: %s", self._folder, error.strerror)

    def set_aside(self, *, after: int | None) -> None:
        """Make way past the last whole snapshot. The damaged ones are kept, as their weights may be sound."""
        for step in self.steps():
            if after is None or step > after:
                with failing_to("set aside", self.path(step)):
                    disk.set_aside(self.path(step), self.path(step).with_suffix(DAMAGED))


def folder_of(name: AnyPath) -> Path:
    """The run's, if the name is `RUN@best` and not that of a folder."""
    if os.path.isdir(name):
        return Path(name)
    return Path(os.fspath(name).removesuffix(BEST))


def find_snapshot(name: AnyPath) -> tuple[Run, int] | None:
    """The whole snapshot that a run, `RUN@best` or a snapshot's own folder stands for. None for any other name."""
    folder = folder_of(name)
    if not os.path.isdir(folder):
        return None
    run, is_best = find_run(folder), folder != Path(name)
    if run is not None and not is_best:
        return run, _newest(run)
    if run is not None:
        step = _best(run)
    else:
        run = _run_above(folder)
        if run is None or is_best:
            return None
        step = int(folder.resolve().name)
    path = Snapshots(run).path(step)
    cause = damage(path)
    if cause is not None:
        raise InputError(f"the snapshot {path} is damaged: {cause}")
    return run, step


def check_record(run: Run, snapshot: int) -> None:
    """Hold `run.json` to the recipe that it had when a snapshot was written."""
    now = run.record.recipe
    then = read_state(Snapshots(run).path(snapshot), now).recipe
    changed = differences(described(then), described(now))
    if changed:
        raise InputError(
            f"{run.folder / RECORD} has changed since the run began: {then_and_now(changed)}; "
            "put it back, or train a new run"
        )


def _run_above(folder: Path) -> Run | None:
    """The run that a folder is a snapshot of, under the name that the user gave it if that leads there."""
    real = folder.resolve()
    if real.parent.name != SNAPSHOTS or not _NAME.fullmatch(real.name):
        return None
    if folder.parts[-2:] == real.parts[-2:]:
        return find_run(folder.parent.parent)
    return find_run(real.parent.parent)


def _newest(run: Run) -> int:
    snapshots = Snapshots(run)
    step, steps = snapshots.newest(), run.record.steps
    if step is None:
        raise InputError(f"{run.folder} has no complete snapshot; `{run.command('resume')}` trains it anew")
    if step < steps and not snapshots.has_lost_patience(step):
        _log.warning("%s is not finished: this is its model after update %d of %d", run.folder, step, steps)
    worse = snapshots.worse_than_best(step)
    if worse is not None:
        _log.warning("%s", worse)
    return step


def _best(run: Run) -> int:
    snapshots, path = Snapshots(run), run.folder / JOURNAL
    last = max(snapshots.steps(), default=0)
    journal = read_journal(path, through=last)
    # The next line may have the loss from before it, and a power cut may have torn it.
    with suppress(InputError):
        journal = read_journal(path, through=last + 1)
    step = snapshots.best(journal) or snapshots.newest()  # until there is a validation
    if not step:
        raise InputError(f"{run.folder} has saved no update yet; go on with `{run.command('resume')}`")
    return step
