"""`--from`: what a branch takes from its parent, what its flags may change, and its way back to the parent."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gpudrop.backend.array import Shape
from gpudrop.base.checks import AnyPath, flag
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import JOURNAL, SNAPSHOTS, Run, find_run, moved_with
from gpudrop.checkpoints.journal import Journal, read_journal
from gpudrop.checkpoints.snapshot_files import damage, read_snapshot, read_state, seal
from gpudrop.checkpoints.snapshots import Snapshots, check_record, find_snapshot
from gpudrop.data.order import Pace, Place, Shuffled
from gpudrop.data.splits import Split, Splits, changes_since, is_there, located
from gpudrop.flags import LORA, OF_THE_WEIGHTS, RIVALS, TEMPLATE, Settings, checked_settings, usual_eval_every
from gpudrop.model.tensors import Tensors
from gpudrop.optim.optimizers import OptimizerState
from gpudrop.runs.rollouts import Exam
from gpudrop.training.recipe import ObjectiveRecipe, Parent
from gpudrop.training.snapshot import Snapshot

# When a setting changes, those that were chosen to suit it are chosen again, unless they are given too.
_CHOSEN_FOR = {
    "optimizer": ("lr", "min_lr", "momentum"),
    "schedule": ("min_lr",),
    "every": ("lanes",),
    "tokens_per_update": ("batch", "lanes", "recompute"),
    **dict.fromkeys(("context", "batch", "dtype", "memory"), ("recompute",)),
}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Branch:
    """It begins where a `run` was after update `step`. Unless it `names_data`, that must be as the run had it."""

    run: Run
    step: int
    names_data: bool

    @classmethod
    def at(cls, name: AnyPath, *, names_data: bool) -> "Branch":
        found = None
        if isinstance(name, str | os.PathLike):
            _check_not_pruned(Path(name))
            found = find_snapshot(name)
        if found is None:
            raise InputError(
                f"--from takes a run, RUN@best or one of a run's snapshots, and {name} is none "
                "of those; any other model is fine-tuned with --model"
            )
        check_record(*found)
        return cls(*found, names_data)

    @property
    def snapshot(self) -> Path:
        return Snapshots(self.run).path(self.step)

    def settings(self, given: dict[str, Any]) -> Settings:
        """The parent's, under those that are given."""
        record, asked = self.run.record, checked_settings(given)
        inherited = msgspec.structs.asdict(record.settings)
        inherited["data"] = tuple(located(path, self.run.folder) for path in inherited["data"])
        inherited["device"] = record.device_of(self.step)
        changed = {name for name in asked if asked[name] != inherited[name]}
        self._check_kept(changed.intersection(OF_THE_WEIGHTS))

        if "lr" in changed:
            inherited["min_lr"] = asked["lr"] * (inherited["min_lr"] / inherited["lr"])
        dropped: set[str] = set()
        if not record.recipe.data.cuts:  # it followed the data, and stays unless other data needs more
            dropped.add("context")
        if inherited["eval_every"] == usual_eval_every(record.steps):
            dropped.add("eval_every")
        for rivals in RIVALS:
            if asked.keys() & rivals:
                dropped.update(rivals)
        for name in changed:
            dropped.update(_CHOSEN_FOR.get(name, ()))
        settings = Settings.of(**{name: inherited[name] for name in inherited.keys() - dropped} | asked)

        for path in settings.data:
            if not self.names_data and not is_there(path):
                raise InputError(f"the run's data is not at {path}; name it as DATA where it is now")
        if "val" not in asked and settings.val is not None and not is_there(settings.val):
            raise InputError(
                f"the run's validation data is not at {settings.val}; say where it is with --val"
            )
        return settings

    def parent(
        self,
        asked: Settings,
        splits: Splits,
        batches: Shuffled,
        objective: ObjectiveRecipe,
        exam: Exam | None,
    ) -> Parent:
        record, recipe, context = self.run.record, self.run.record.recipe, batches.windows.context
        changes = changes_since(record.sources, record.reading, splits.whole)
        if changes and not self.names_data:
            raise InputError(f"the data has changed: {changes}; name it as DATA to train on it as it is now")
        # The parent's files, parted as it did, may read otherwise now. The branch then goes on as a resume would.
        is_parted_alike = not changes and (splits.fraction or 0) == (recipe.data.val_fraction or 0)
        has_its_rows = is_parted_alike or splits.training.identity == record.environment_of(self.step)["data"]
        has_its_mix = asked.mix == recipe.data.mix
        if has_its_rows and has_its_mix and (context, asked.seed) == (record.config.context, recipe.seed):
            pace = Pace(batches.pace.windows, recipe.batching.batch, recipe.batching.every, recipe.start)
            start = pace.after(self.step)
        else:
            _log.warning(
                "the data, its mix, its held-out share, --context or --seed differs from "
                "the original run's, so this run begins at epoch 1"
            )
            start = Place(self.step, read_state(self.snapshot, recipe).batches)
        validation = None
        if splits.validation is not None:
            validation = Split.of(splits.validation)
        is_weighed_alike = has_its_mix or recipe.data.held_out == "files"
        return Parent(
            address=str(self.run.folder.absolute()),
            identity=record.identity,
            snapshot=seal(self.snapshot),
            start=start,
            same_validation=is_weighed_alike
            and (validation, context) == (record.validation, record.config.context)
            and self._judges_alike(objective, exam, splits),
        )

    def _judges_alike(self, objective: ObjectiveRecipe, exam: Exam | None, splits: Splits) -> bool:
        """Whether the same weights would get the same validation loss on the same split."""
        theirs, then = self.run.record.recipe.objective, self.run.record.environment_of(self.step)
        if exam is not None and exam.hashes["reward"] != then.get("reward"):
            return False
        if objective.kind == "dpo" and splits.training.identity != then["data"]:  # so it has a new reference
            return False
        names = ("hash", "beta", "sft_weight", "max_tokens")
        return all(getattr(objective, name) == getattr(theirs, name) for name in names)

    def check_objective(self, kind: str | None) -> None:
        theirs = self.run.record.recipe.objective.kind
        if not may_follow(theirs, kind):
            raise InputError(
                f"--from cannot change the objective from {theirs or 'sft'} to "
                f"{kind or 'sft'}; fine-tune it with --model in place of --from"
            )

    def check_length(self, asked: Settings, steps: int, pace: Pace) -> None:
        if steps <= self.step:
            more = f"--epochs {pace.start.epoch + 1}" if asked.epochs else f"--steps {2 * self.step}"
            raise InputError(
                f"{self.snapshot} is the state after update {self.step:,}, and --steps and --epochs count those "
                f"too, so none is left; ask for more, as with `{more}`"
            )

    def journal(self, parent: Parent) -> Journal:
        """The branch's first lines. Validations on another split would not compare with its own."""
        lines = read_journal(self.run.folder / JOURNAL, through=self.step)
        if parent.same_validation:
            return lines
        return {step: line.unvalidated() for step, line in lines.items()}

    def _check_kept(self, changed: set[str]) -> None:
        if not changed:
            return
        name = "[shape]" if min(changed) == "shape" else flag(min(changed))
        refusal = f"--from keeps the original run's {name}; leave that out"
        a_fine_tune_may_change = {"freeze", *TEMPLATE}
        if "lora" in changed and self.run.record.adaptation is None:
            a_fine_tune_may_change.update(LORA)
        if changed <= a_fine_tune_may_change:
            refusal += ", or fine-tune the weights alone on your DATA, with --model in place of --from"
        raise InputError(refusal)


def maker(run: Run, step: int) -> Run:
    """The run that made an update: this one, or one that it descends from."""
    while run.record.parent is not None and step <= run.record.parent.start.updates:
        run = _open(
            run.record.parent,
            run,
            f"update {step:,} of {run.folder} was made by the run that it started from",
        )
    return run


def state_at_fork(parent: Parent, near: Run | None, own: Snapshot) -> tuple[Run, Snapshot]:
    """The parent, and its state for the new trainer whose `own` is given. It may have moved with a run `near` it."""
    need = "the run has no snapshot yet, so it needs the one that it started from"
    run = _open(parent, near, need)
    folder = Snapshots(run).path(parent.start.updates)
    if damage(folder) or seal(folder) != parent.snapshot:
        raise InputError(f"{need}, and {folder} is gone or has changed; put it back, or start a new run")
    theirs = read_snapshot(folder, run.record.recipe, like=own)

    (optimizer,), (new,) = theirs.optimizers, own.optimizers
    if _shapes(optimizer) != _shapes(new):
        _log.warning(
            "the original run had another optimizer, so %s starts with no state", new.settings["kind"]
        )
        optimizer = replace(new, buffers={kind: _zeros(shapes) for kind, shapes in _shapes(new).items()})
    return run, replace(
        theirs,
        run=own.run,
        optimizers=(optimizer,),
        loss_scale=own.loss_scale and (theirs.loss_scale or own.loss_scale),
        batches=parent.start.microbatches,
        data_cursor=parent.start.microbatches,
    )


def _shapes(state: OptimizerState) -> dict[str, dict[str, Shape]]:
    return {kind: dict(Tensors.of(tensors).shapes) for kind, tensors in state.buffers.items()}


def _zeros(shapes: dict[str, Shape]) -> Tensors:
    return Tensors(shapes, lambda name: np.zeros(shapes[name], np.float32))


def _open(parent: Parent, near: Run | None, need: str) -> Run:
    places = [Path(parent.address)]
    if near is not None:
        places += moved_with(near.folder, parent.address)
    for run in map(find_run, places):
        if run is not None and run.record.identity == parent.identity:
            return run
    raise InputError(f"{need}, and that run is not at {parent.address} now; put it back, or a link to it")


def _check_not_pruned(path: Path) -> None:
    if os.path.exists(path) or path.parent.name != SNAPSHOTS:
        return
    run = find_run(path.parent.parent)
    if run is not None:
        kept = ", ".join(Snapshots(run).path(step).name for step in Snapshots(run).steps())
        raise InputError(f"there is no snapshot {path}; those of {run.folder} are {kept or 'gone'}")


def may_follow(theirs: str | None, kind: str | None) -> bool:
    """Whether a branch may have this kind of objective. The rate and the moments that suit one would spoil another."""
    return kind == theirs or {kind, theirs} <= {None, "sft", "own"}
