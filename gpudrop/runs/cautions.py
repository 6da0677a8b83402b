"""Warnings for a new run that would work, but not as its author may think."""

import logging

from gpudrop.base.checks import flag
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import Run, read_validation
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.data.corpus import overlaps, repeated
from gpudrop.data.mixing import Mixed
from gpudrop.data.order import Shuffled
from gpudrop.data.splits import Files, Splits, changes_since
from gpudrop.flags import DROPOUTS, Settings
from gpudrop.runs.branch import may_follow
from gpudrop.training.recipe import Recipe

_LITTLE = 0.5  # of an epoch
_MANY = 5  # passes over one source of a mix

_log = logging.getLogger(__name__)


def warn_if_little_is_seen(asked: Settings, files: Files, steps: int, batches: Shuffled) -> None:
    """It is usual to give plain text so many updates and no more, but records are meant to be seen."""
    start, epoch = batches.pace.start, batches.pace.updates()
    by_choice = start.epoch or start.window or (asked.steps and not any(f.has_records for f in files.data))
    share = (steps - start.updates) / epoch
    if asked.data and not (by_choice or asked.epochs or asked.mix) and share < _LITTLE:
        _log.warning(
            "the run will see %s of the data, as it makes %s of the %s updates of an epoch; "
            "--epochs 1 trains on all of it",
            f"only {share:.0%}" if share >= 0.01 else "under 1%",
            f"{steps - start.updates:,}",
            f"{epoch:,}",
        )


def warn_of_many_passes(steps: int, batches: Shuffled) -> None:
    if not isinstance(batches, Mixed):
        return
    passes = batches.passes(steps)
    for number, count in enumerate(passes, 1):
        if count >= _MANY * max(min(passes), 1):
            _log.warning(
                "to keep its share of --mix, DATA number %d is seen %.0f times, and may be learned "
                "by heart; a shorter run or a smaller share repeats it less",
                number,
                count,
            )


def warn_of_repeats(splits: Splits) -> None:
    if splits.validation is None:
        return
    count = repeated(splits.validation, splits.training)
    if count:
        _log.warning(
            "%s of the %s held-out records are also in the training data, so the validation loss will look better "
            "than it is; take the duplicates out",
            f"{count:,}",
            f"{len(splits.validation.starts):,}",
        )


def warn_of_fine_tuning(asked: Settings, tuned: StoredModel, recipe: Recipe, splits: Splits) -> None:
    if tuned.base.dropouts and not any(getattr(asked, name) for name in DROPOUTS):
        flags = " ".join(f"{flag(name)} {p}" for name, p in tuned.base.dropouts.items())
        _log.warning(
            "the config of %s asks for dropout, which is off here; %s turns it on", asked.model, flags
        )
    run, context = tuned.run, recipe.model.config.context
    takes_long_factors = recipe.model.config.rope_scaling != tuned.config.rope_scaling
    if takes_long_factors:
        _log.warning(
            "with --context %s the model takes LongRoPE's long factors, and keeps them for short texts too",
            f"{context:,}",
        )
    if run is None:
        if context > tuned.full_context and not takes_long_factors:
            _log.warning(
                "--context %s is beyond the %s that %s was made for",
                f"{context:,}",
                f"{tuned.full_context:,}",
                asked.model,
            )
        return

    has_new_adapter = asked.lora and not run.record.adaptation
    if may_follow(run.record.recipe.objective.kind, recipe.objective.kind) and not has_new_adapter:
        then, now, size = run.record.recipe.batching, recipe.batching, ""
        if (now.every, now.batch) != (then.every, then.batch):
            size = f", with updates of {now.every} x {now.batch} rows in place of its {then.every} x {then.batch}"
        _log.warning(
            "--model takes only the weights of %s: the optimizer, the schedule and the data start anew%s; "
            "--from goes on with all of them",
            run.folder,
            size,
        )
    warn_of_leaks(run, splits)


def warn_of_leaks(maker: Run, splits: Splits) -> None:
    """Between the splits of a new run and those of the `maker` of its first weights."""
    theirs = maker.record
    is_same_data = not changes_since(theirs.sources, theirs.reading, splits.whole)
    has_records = any(file.has_records for file in splits.whole.files)
    if not is_same_data or (has_records and theirs.recipe.data.held_out == "tail"):
        more = int(_holds_validation(splits, maker))
    else:  # the same records are held out first, whatever the share
        more = len(splits.training) - theirs.training.tokens
    if more > 0:
        _log.warning(
            "the run trains on what %s held out to validate, so that split can no longer judge the model",
            maker.folder,
        )
    elif more < 0:
        _log.warning(
            "%s trained on some of what is now held out, so the validation loss will look better than it is",
            maker.folder,
        )


def _holds_validation(splits: Splits, run: Run) -> bool:
    try:
        held_out = read_validation(run)
    except InputError:  # the new run does not need it
        return False
    return held_out is not None and overlaps(held_out, splits.training)
