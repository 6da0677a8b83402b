"""`--from`: what a branch takes from its parent, and what its own flags may change."""

import dataclasses
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from gpudrop.base.checks import AnyPath, flag
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import JOURNAL, SNAPSHOTS, Run, find_run, run_tokenizer
from gpudrop.checkpoints.journal import Journal, read_journal
from gpudrop.checkpoints.record import Parent, Split
from gpudrop.checkpoints.snapshots import Snapshots, check_record, find_snapshot
from gpudrop.checkpoints.state import read_snapshot, seal
from gpudrop.data.corpus import Corpus
from gpudrop.data.order import Pace, Place, Shuffled
from gpudrop.data.tokenize.vocabulary import suited
from gpudrop.flags import LORA, OF_THE_WEIGHTS, RIVALS, Settings
from gpudrop.runs.setup.config_file import NOT_SETTINGS
from gpudrop.runs.setup.splits import Files, Splits, changes_of, is_there, located

# When a setting changes, those that were chosen to suit it are chosen again, unless they are given too.
_CHOSEN_FOR = {
    "optimizer": ("lr", "min_lr", "momentum"),
    "schedule": ("min_lr",),
    "context": ("recompute",),
    "batch": ("recompute",),
    "every": ("lanes",),
    "tokens_per_update": ("batch", "lanes", "recompute"),
    "dtype": ("recompute",),
    "memory": ("recompute",),
}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fork:
    """The state of a `run` after update `step`. Unless the branch `names_data`, that must be as the run had it."""

    run: Run
    step: int
    names_data: bool

    @property
    def snapshot(self) -> Path:
        return Snapshots(self.run).path(self.step)

    def settings(self, given: dict[str, Any]) -> Settings:
        """The parent's, under those that are given."""
        stored, asked = self.run.record.settings, Settings.checked(given)
        inherited = asdict(stored) | {"data": self._data(), "device": self.run.record.device_of(self.step)}
        changed = {name: value for name, value in asked.items() if value != inherited[name]}
        if kept := changed.keys() & OF_THE_WEIGHTS:
            name = "[shape]" if min(kept) == "shape" else flag(min(kept))
            refusal = f"a branch keeps its parent's {name}; leave that out"
            adapts = "lora" in kept and self.run.record.adaptation is None
            if kept <= {"freeze", *(LORA if adapts else ())}:
                refusal += ", or fine-tune the weights alone on your DATA, with --model in place of --from"
            raise InputError(refusal)
        if "lr" in changed and stored.lr and stored.min_lr:
            inherited["min_lr"] = changed["lr"] * (stored.min_lr / stored.lr)
        dropped = {name for rivals in RIVALS if asked.keys() & rivals for name in rivals}
        dropped |= {name for cause in changed for name in _CHOSEN_FOR.get(cause, ())}
        if changed and (stored.recompute or "").isdigit():  # it may leave no room for any change
            dropped.add("recompute")
        settings = Settings.of(
            **{name: value for name, value in inherited.items() if name not in dropped} | asked
        )
        self._check_there(settings, "val" in asked)
        return settings

    def model(self, asked: Settings, files: Files) -> Run:
        """The parent, with the changes to its model that leave its weights in place."""
        if self.names_data and suited(tokenizer := run_tokenizer(self.run), files.all) is not tokenizer:
            raise InputError(
                f"these records need an end token or a chat template that {self.run.folder} lacks; "
                "fine-tune it with --model in place of --from"
            )
        record = self.run.record
        adapted = record.adaptation
        if asked.lora_dropout is not None:
            if adapted is None:
                raise InputError(f"{self.run.folder} has no adapter, so leave --lora-dropout out")
            adapted = replace(adapted, adapter=replace(adapted.adapter, dropout=asked.lora_dropout))
        config = dataclasses.replace(record.config, context=asked.context or record.config.context)
        return Run(self.run.folder, replace(record, config=config, adaptation=adapted))

    def has_order(self, asked: Settings, training: Corpus) -> bool:
        """Whether the branch's epochs are the parent's, whatever the size of its updates."""
        record = self.run.record
        ours = (Split.of(training), asked.context, asked.seed)
        return ours == (record.training, record.settings.context, record.settings.seed)

    def parent(self, asked: Settings, splits: Splits, batches: Shuffled) -> Parent:
        record, stored = self.run.record, self.run.record.settings
        if not self.names_data and (changes := changes_of(record.sources, splits.sources)):
            raise InputError(f"the data has changed: {changes}; name it as DATA to train on it as it is now")
        if self.has_order(asked, splits.training):
            pace = Pace(batches.windows.count, stored.batch or 1, stored.every, record.start)
            start = pace.after(self.step)
        else:
            _log.warning(
                "the data, its held-out share, --context or --seed is not the parent's, so the branch begins at epoch 1"
            )
            start = Place(self.step, read_snapshot(self.snapshot).batches)
        validation = None if splits.validation is None else Split.of(splits.validation)
        return Parent(
            address=str(self.run.folder.absolute()),
            identity=record.identity,
            snapshot=seal(self.snapshot),
            start=start,
            same_validation=(validation, asked.context) == (record.validation, stored.context),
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
        return lines if parent.same_validation else {n: line.unvalidated() for n, line in lines.items()}

    def _data(self) -> tuple[str, ...]:
        return tuple(located(path, self.run.folder) for path in self.run.record.settings.data)

    def _check_there(self, settings: Settings, names_val: bool) -> None:
        if not self.names_data and (gone := [path for path in settings.data if not is_there(path)]):
            raise InputError(f"the run's data is not at {gone[0]}; name it as DATA where it is now")
        if not names_val and settings.val is not None and not is_there(settings.val):
            raise InputError(
                f"the run's validation data is not at {settings.val}; say where it is with --val"
            )


def requested(given: dict[str, Any]) -> tuple[Settings, Fork | None]:
    """What the keywords of `train` ask for."""
    settings = {name: value for name, value in given.items() if name not in NOT_SETTINGS}
    if (name := given.get("from_run")) is None:
        return Settings.of(**settings), None
    fork = Fork(*_state(name), names_data="data" in settings)
    return fork.settings(settings), fork


def _state(name: AnyPath) -> tuple[Run, int]:
    is_path = isinstance(name, str | os.PathLike)
    if is_path and not os.path.exists(name) and (run := _run_around(Path(name))):
        kept = ", ".join(Snapshots(run).path(step).name for step in Snapshots(run).steps())
        raise InputError(f"there is no snapshot {name}; those of {run.folder} are {kept or 'gone'}")
    if not is_path or (found := find_snapshot(name)) is None:
        raise InputError(
            f"--from takes a run, RUN@best or one of a run's snapshots, and {name} is none; "
            "any other model is fine-tuned with --model"
        )
    check_record(*found)
    return found


def _run_around(snapshot: Path) -> Run | None:
    return find_run(snapshot.parent.parent) if snapshot.parent.name == SNAPSHOTS else None
