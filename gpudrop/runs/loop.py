"""The training loop: an update, a line in the journal, and now and then a snapshot."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from statistics import fmean

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.watch import region
from gpudrop.base.errors import InputError, NonFiniteError
from gpudrop.base.interrupts import StopRequest, stopping_gently, uninterrupted
from gpudrop.base.phases import counting, phase
from gpudrop.base.shell import command_line
from gpudrop.checkpoints.folder import JOURNAL, Run
from gpudrop.checkpoints.journal import Journal, Metrics, append_line, stale_validations, validations
from gpudrop.checkpoints.snapshots import Snapshots
from gpudrop.flags import DEFAULT_SAVE_MINUTES
from gpudrop.model.batch import Batch
from gpudrop.runs.analysis.report import report
from gpudrop.runs.callbacks import Callback
from gpudrop.runs.live import Live, training
from gpudrop.training.feed import FeedError
from gpudrop.training.passes import Evaluation

_UPDATES = 10
_MARGIN = 1.0  # of loss: a perplexity e times as high

_log = logging.getLogger(__name__)


class Loop:
    """The caller holds the run's lock, and the `journal` ends where the trainer stands."""

    def __init__(self, run: Run, live: Live, journal: Journal, callbacks: Sequence[Callback]) -> None:
        stepper = live.stepper
        self._run, self._live, self._stepper, self._trainer = run, live, stepper, stepper.trainer
        self._settings, self._steps, self._model = run.record.settings, run.record.steps, stepper.job.model
        self._journal, self._callbacks = journal, callbacks
        self._is_rewarded = self._settings.objective == "grpo"
        self._snapshots = Snapshots(run)
        start = run.record.start.updates
        self._best = min(validations(journal, max(start, 1)).values(), default=math.inf)
        self._divergence = Divergence(run.record.config.vocab_size)
        for line in journal.values():  # so that a resume or a branch remembers how low the loss has been
            if line.step > start or (run.record.parent and run.record.parent.same_validation):
                self._divergence.warning(line.step, line.loss)
        self._saved_at = time.monotonic()

    def run(self, stop_after: int | None) -> None:
        last = min(stop_after or self._steps, self._steps)
        with phase("Computing DPO's reference scores"):
            self._stepper.feed.keep_in(self._run.folder, self._tell_preparing)
        with ExitStack() as ending, stopping_gently() as stop:
            ending.enter_context(phase("Training"))
            ending.callback(training.reset, training.set(self._live))
            for callback in self._callbacks:
                callback.on_start(self._run, self._trainer.updates)
                ending.callback(callback.on_end)
            if not self._snapshots.steps():
                self._save()
            try:
                self._train_through(last, stop)
            except NonFiniteError as error:
                leave_report(self._run)
                raise self._diverged(error) from error
            except FeedError:
                self._save_last_whole()
                leave_report(self._run)
                raise
            except _ScoringInterruptedError:
                self._save_last_whole()
            leave_report(self._run)

    def _save_last_whole(self) -> None:
        if self._trainer.updates not in self._snapshots.steps():
            self._save()

    def _tell_preparing(self, done: int, total: int) -> None:
        for callback in self._callbacks:
            callback.on_prepare(done, total)

    def _train_through(self, last: int, stop: StopRequest) -> None:
        for step in range(self._trainer.updates + 1, last + 1):
            if self._live.is_stopped:
                break
            before, samples = None, {}
            if self._validates_before(step):
                with phase(f"Validating before update {step:,}"):
                    before, samples = self._validation_before(step, stop), self._live.samples()
            with phase(f"Update {step:,}/{self._steps:,}"):
                metrics = self._stepper.update(self._group(step, stop))
            metrics = replace(metrics.validated(before, "_before"), val_samples_before=samples or UNSET)
            stop.acknowledge()  # several ranks take the whole group before they begin
            try:
                if self._validates_after(step):
                    with phase(f"Validating after update {step:,}"):
                        metrics = metrics.validated(self._validation(stop))
                        metrics = replace(metrics, val_samples=self._live.samples() or UNSET)
            except NonFiniteError:
                self._enter(metrics)
                raise _SpoiledError from None
            except FeedError:
                self._enter(metrics)
                raise
            with self._saving_if_a_callback_fails(step):
                self._enter(metrics)
            warning = self._divergence.warning(step, metrics.loss)
            if warning and not self._is_rewarded:  # GRPO's loss says nothing of its progress
                _log.warning("%s", warning)
            is_last = step == last or stop.signal or self._live.is_stopped or self._has_lost_patience(metrics)
            if self._is_best(metrics) or self._save_is_due(step) or is_last:
                self._save()
                if is_last or stop.signal:
                    break

    def _group(self, step: int, stop: StopRequest) -> Iterator[Batch]:
        for index, batch in enumerate(counting("microbatch", self._stepper.group(step))):
            if self._is_rewarded and stop.signal and not index:
                raise _ScoringInterruptedError
            yield batch
            stop.acknowledge()

    def _enter(self, metrics: Metrics) -> None:
        with uninterrupted():  # so that the callbacks see every line that the journal gets
            append_line(self._run.folder / JOURNAL, metrics)
            self._journal[metrics.step] = metrics
            for callback in self._callbacks:
                callback.on_update(metrics)

    @contextmanager
    def _saving_if_a_callback_fails(self, step: int) -> Iterator[None]:
        """Only a second Ctrl-C leaves without saving."""
        try:
            yield
        except (Exception, SystemExit):
            if step in self._journal:
                self._save()
            raise

    def _validates_before(self, step: int) -> bool:
        """Weights that were trained elsewhere, and that this split has not yet judged."""
        recipe = self._run.record.recipe
        if step == 1:
            is_new = recipe.model.base is not None
        else:
            is_new = recipe.parent is not None and not recipe.parent.same_validation
        return bool(is_new and step == recipe.start.updates + 1 and self._settings.eval_every)

    def _validation(self, stop: StopRequest) -> Evaluation | None:
        """None if a signal came while rewards were at work."""
        earlier = stop.signal
        found = self._stepper.feed.validate()
        if self._is_rewarded and stop.signal != earlier:
            return None
        return found

    def _validation_before(self, step: int, stop: StopRequest) -> Evaluation | None:
        with suppress(NonFiniteError):  # the update will meet that too, and can be replayed
            found = self._validation(stop)
            if found is not None and step > 1:  # a branch's first snapshot has been trained
                self._best = found.loss
            return found
        return None

    def _validates_after(self, step: int) -> bool:
        every = self._settings.eval_every
        return bool(every and (step % every == 0 or step == self._steps))

    def _has_lost_patience(self, metrics: Metrics) -> bool:
        patience = self._settings.patience
        if not patience or metrics.val_loss is None:
            return False
        return stale_validations(self._journal, self._run.record.start.updates) >= patience

    def _is_best(self, metrics: Metrics) -> bool:
        if metrics.val_loss is None or metrics.val_loss >= self._best:
            return False
        self._best = metrics.val_loss
        return True

    def _save_is_due(self, step: int) -> bool:
        every = self._settings.save_every
        if every is None:
            return time.monotonic() - self._saved_at >= 60 * DEFAULT_SAVE_MINUTES
        return every > 0 and step % every == 0

    def _save(self) -> None:
        step = self._trainer.updates
        with phase(f"Saving update {step:,}"), region("snapshot"):
            state = self._trainer.state().with_tensors(lambda tensors: tensors.map(_finite))
            self._snapshots.save(step, state, self._model)
        self._saved_at = time.monotonic()
        for callback in self._callbacks:
            callback.on_save(step)
        self._snapshots.prune(self._journal)

    def _diverged(self, error: NonFiniteError) -> NonFiniteError:
        step = self._trainer.updates
        if not isinstance(error, _SpoiledError):  # so it was the next that failed
            step += 1
        replay = command_line(
            "replay",
            self._run.folder,
            "--step",
            step,
            *self._model.flags,
            *self._run.objective_flags(rewarded=False),
        )
        return NonFiniteError(
            f"update {step:,} gave values that are NaN or infinite, which were not saved; `{replay}` shows "
            "where they began, and a lower --lr or a longer --warmup may avoid them"
        )


def _finite(name: str, values: HostArray) -> HostArray:
    """An update is judged by its gradients, so weights that it overflowed would show only in the next one."""
    if not np.isfinite(values).all():
        raise _SpoiledError(f"{name} has values that are NaN or infinite")
    return values


class _ScoringInterruptedError(Exception):
    """Ctrl-C also reaches the programs that a reward runs, so the scores in hand cannot be trusted."""


class _SpoiledError(NonFiniteError):
    """The last update went through, and what it left is of no use."""


def leave_report(run: Run) -> None:
    """A picture that cannot be drawn is no reason to call a saved run a failure."""
    try:
        report(run)
    except InputError as error:
        _log.warning("%s", error)


class Divergence:
    """It warns when ten updates in a row are far above the lowest mean of ten, which no spike or noise does."""

    def __init__(self, vocab_size: int) -> None:
        self._recent: deque[float] = deque(maxlen=_UPDATES)
        self._guessing, self._lowest, self._warned = math.log(vocab_size), math.inf, False

    def warning(self, step: int, loss: float | None) -> str | None:
        """Give it each update in turn. It warns again only after the loss has come back."""
        if loss is None:
            return None
        recent = self._recent
        recent.append(loss)
        # One loss is too noisy to go by, but a run that blows up at once has no better mean.
        if len(recent) > 2:
            self._lowest = min(self._lowest, fmean(recent))
        else:
            self._lowest = min(self._lowest, max(loss, self._guessing))
        bar = self._lowest + _MARGIN
        self._warned &= max(recent) > bar
        if self._warned or len(recent) < _UPDATES or min(recent) <= bar:
            return None
        self._warned = True
        return (
            f"the loss is diverging: it was down to {self._lowest:.2f}, and is {fmean(recent):.2f} at update "
            f"{step:,}; try a lower --lr or a longer --warmup, in a new run or with --from a snapshot from before "
            "it rose"
        )
