"""Warnings for a new run that would work, but not as its author may think."""

import logging

from gpudrop.base.checks import flag
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import Run, read_validation
from gpudrop.checkpoints.snapshots import Snapshots
from gpudrop.data.corpus import overlaps
from gpudrop.data.order import Shuffled
from gpudrop.flags import DROPOUTS, Settings
from gpudrop.runs.setup.source import ModelSource
from gpudrop.runs.setup.splits import Files, Splits

_LITTLE = 0.5  # of an epoch

_log = logging.getLogger(__name__)


def warn_if_little_is_seen(asked: Settings, files: Files, steps: int, batches: Shuffled) -> None:
    """It is usual to give plain text so many updates and no more, but records are meant to be seen."""
    start, epoch = batches.pace.start, batches.pace.updates()
    by_choice = start.epoch or start.window or (asked.steps and not any(f.has_records for f in files.data))
    if asked.data and not by_choice and (share := (steps - start.updates) / epoch) < _LITTLE:
        _log.warning(
            "the run will see %s of the data, as it makes %s of the %s updates of an epoch; "
            "--epochs 1 trains on all of it",
            f"only {share:.0%}" if share >= 0.01 else "under 1%",
            f"{steps - start.updates:,}",
            f"{epoch:,}",
        )


def warn_of_fine_tuning(asked: Settings, source: ModelSource, splits: Splits, batches: Shuffled) -> None:
    if (tuned := source.tuned) is None:
        return
    if not asked.data:
        _log.warning("no DATA is given, so %s is fine-tuned on Python's manual", asked.model)
    if (named := tuned.base.dropouts) and not any(getattr(asked, name) for name in DROPOUTS):
        flags = " ".join(f"{flag(name)} {p}" for name, p in named.items())
        _log.warning("the config of %s names dropout, which is off here; %s turns it on", asked.model, flags)
    if (context := source.architecture.config.context) > tuned.full_context and tuned.run is None:
        _log.warning(
            "--context %s is beyond the %s that %s was made for",
            f"{context:,}",
            f"{tuned.full_context:,}",
            asked.model,
        )
    if (base := tuned.run) is None:
        return
    if (
        asked.lora
        and not base.record.adaptation
        and base.record.settings.steps not in Snapshots(base).steps()
    ):
        _log.warning(
            "the adapter will always need %s, which a resume of its unfinished run may delete; "
            "to be safe, export that model and adapt the export",
            tuned.address,
        )
    if base.record.adaptation or not asked.lora:  # a new adapter could keep nothing of it
        then, now = base.record.settings, batches.pace
        size = f", with updates of {now.every} x {now.rows} rows for its {then.every} x {then.batch}"
        _log.warning(
            "--model takes only the weights of %s: the optimizer, the schedule and the data start anew%s; "
            "--from goes on with all of them",
            base.folder,
            size * ((now.every, now.rows) != (then.every, then.batch)),
        )
    warn_of_leaks(base, splits)


def warn_of_leaks(earlier: Run, splits: Splits) -> None:
    """Between the splits of a new run and of the one that made its first weights."""
    record = earlier.record
    same_files = [one.content for one in splits.sources] == [one.content for one in record.sources]
    more = len(splits.training) - record.training.tokens
    if more > 0 if same_files else _holds_validation(splits, earlier):
        _log.warning(
            "the run trains on what %s held out to validate, so that split can no longer judge the model",
            earlier.folder,
        )
    elif same_files and more < 0:
        _log.warning(
            "%s trained on some of what is now held out, so the validation loss will look better than it is",
            earlier.folder,
        )


def _holds_validation(splits: Splits, earlier: Run) -> bool:
    try:
        held_out = read_validation(earlier)
    except InputError:  # the new run does not need it
        return False
    return held_out is not None and overlaps(held_out, splits.training)
