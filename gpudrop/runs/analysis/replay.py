"""Computing a run's updates again, to check its journal and to look inside one of them."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, cast

from msgspec.structs import replace

from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, Paths
from gpudrop.base.errors import InputError, NonFiniteError
from gpudrop.base.records import Difference, then_and_now
from gpudrop.checkpoints.folder import JOURNAL, Run, open_run
from gpudrop.checkpoints.journal import Journal, Metrics, disagreements, read_journal
from gpudrop.checkpoints.snapshots import Snapshots, check_record
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.dropout.stream import Dropout
from gpudrop.dropout.ticket import Ticket
from gpudrop.model.batch import Batch
from gpudrop.model.code import GivenCode
from gpudrop.model.decoder import Decoder
from gpudrop.model.output import ForwardRecord
from gpudrop.runs.analysis.inside import Observer, Overflow, Passage, Reader, TokenLoss
from gpudrop.runs.branch import maker
from gpudrop.runs.job import reopen
from gpudrop.runs.rollouts import Rollouts
from gpudrop.runs.stepper import Stepper
from gpudrop.training.grpo import Sample
from gpudrop.training.objective import GivenObjective
from gpudrop.training.trainer import Trainer

_log = logging.getLogger(__name__)


class Mismatch(NamedTuple):
    """In each difference the journal comes first, and the replay second."""

    step: int
    differences: list[Difference]


@dataclass(frozen=True, kw_only=True)
class Replay:
    """What update `step` did, when computed again from the state after update `start`.

    `mismatch` is the first update that disagrees with the journal. `metrics` is None if the update failed on
    values that were not finite, and `journalled` says whether the journal has a line for it.
    Under GRPO the `samples`, each with its prompt, stand in place of the passages and the worst tokens.
    """

    step: int
    start: int
    mismatch: Mismatch | None
    journalled: bool
    metrics: Metrics | None
    overflow: Overflow | None
    passages: tuple[Passage, ...]
    worst_tokens: tuple[TokenLoss, ...]
    gradient_norms: dict[str, float]
    tickets: tuple[tuple[Ticket, ...], ...]  # for each microbatch
    samples: tuple[tuple[str, Sample], ...] = ()


def replay(
    run: AnyPath,
    step: int,
    *,
    data: Paths = (),
    device: str | None = None,
    progress: Progress | None = None,
    code: GivenCode | None = None,
    base: AnyPath | None = None,
    objective: GivenObjective | None = None,
) -> Replay:
    """Compute update `step` again, from the nearest earlier snapshot or from the start. The run is not changed.

    `progress` is told the updates done and their total, before each.
    """
    named, tell = open_run(run), progress or unwatched
    run = maker(named, checks.whole("--step", step))
    if run is not named:
        _log.warning(
            "update %d was made by the run that this one started from, so it is replayed in %s",
            step,
            run.folder,
        )
    journal = read_journal(run.folder / JOURNAL)
    last = max(journal, default=0)
    # An update that failed has no line, so the one after the last can be replayed too.
    if step > min(last + 1, run.record.steps):
        raise InputError(f"{run.folder} has not reached update {step:,}: its journal ends at update {last:,}")
    again = Rerun(run, journal, Snapshots(run).newest(step - 1), step, data, code, device, base, objective)
    start = again.trainer.updates
    drifted = again.job.drift_from(run, step)
    if drifted:
        _log.warning("the results may differ slightly from the journal's, as %s", then_and_now(drifted))
    again.advance_through(step - 1, lambda done: tell(done - start, step - start))
    tell(step - 1 - start, step - start)

    feed, observer = again.stepper.feed, Observer(again.model)
    batches = list(feed.group(step))
    tickets = _tickets(again.model, again.trainer, batches)
    with observer.looking():
        metrics = again.update(observer.counting(batches))
    passages, worst, samples = [], [], []
    if isinstance(feed, Rollouts):
        samples = [("".join(again.job.tokenizer.decode(ids.tolist())), one) for ids, one in feed.answered]
    else:
        reader = Reader(again.job, step, batches)
        passages, worst = list(reader.passages()), list(reader.worst(observer.losses))
    return Replay(
        step=step,
        start=start,
        metrics=again.check(step, metrics),
        mismatch=again.mismatch,
        journalled=step in journal,
        overflow=observer.overflow,
        passages=tuple(passages),
        worst_tokens=tuple(worst),
        gradient_norms=observer.gradient_norms,
        tickets=tickets,
        samples=tuple(samples),
    )


class Rerun:
    """A run's trainer, made again at a snapshot on the way to update `goal`. It keeps the first `mismatch`."""

    def __init__(
        self,
        run: Run,
        journal: Journal,
        snapshot: int | None,
        goal: int,
        data: Paths = (),
        code: GivenCode | None = None,
        device: str | None = None,
        base: AnyPath | None = None,
        objective: GivenObjective | None = None,
    ) -> None:
        witness = Snapshots(run).newest() if snapshot is None else snapshot
        if witness is not None:
            check_record(run, witness)
        self.job = reopen(run, goal, data, code, objective=objective, device=device, base=base)
        self.stepper = Stepper.restored(self.job, run, snapshot)
        self.trainer = cast(Trainer, self.stepper.trainer)
        self.model = cast(Decoder, self.trainer.model)
        self.mismatch: Mismatch | None = None
        self._journal, self._last = journal, max(journal, default=0)
        if snapshot is not None and snapshot in journal:
            line = journal[snapshot]
            self._note(snapshot, disagreements(line, replace(line, fingerprint=self.trainer.fingerprint())))

    def advance_through(self, last: int, progress: Callable[[int], None] = lambda done: None) -> None:
        for step in range(self.trainer.updates + 1, last + 1):
            progress(step - 1)
            if self.check(step, self.update(self.stepper.group(step))) is None:
                raise NonFiniteError(
                    f"update {step:,} gives values that are NaN or infinite, though the run went past it; "
                    "replay that one"
                )

    def update(self, batches: Iterable[Batch]) -> Metrics | None:
        try:
            return self.stepper.update(batches)
        except NonFiniteError:
            return None

    def check(self, step: int, metrics: Metrics | None) -> Metrics | None:
        """Hold an update to its line, and return it with the validation that the line has."""
        line = self._journal.get(step)
        if line is None:
            if step < self._last:
                self._note(step, [Difference("line", "missing", "present")])
        elif metrics is None:
            self._note(step, [Difference("outcome", "an update", "NaN or infinite")])
        else:
            if line.val_loss is not None:
                metrics = metrics.validated(self.stepper.feed.validate())
            self._note(step, disagreements(line, metrics))
        return metrics

    def _note(self, step: int, found: list[Difference]) -> None:
        if found and self.mismatch is None:
            self.mismatch = Mismatch(step, found)


def _tickets(model: Decoder, trainer: Trainer, batches: Iterable[Batch]) -> tuple[tuple[Ticket, ...], ...]:
    """Issued ahead of the steps, so that one which fails has its own too."""
    dropout = Dropout.of(trainer.dropout.policy, update=trainer.updates + 1)
    cursor, tickets = trainer.dropout.cursor, []
    for batch in batches:
        record = ForwardRecord.of(model.network, batch, dropout, cursor, trainer.run)
        if record.demand.words:
            tickets.append(record.tickets())
        cursor += record.demand.words
    return tuple(tickets)
