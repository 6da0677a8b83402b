"""The trainer: it counts microbatches into groups, and turns each group into one update or into nothing at all."""

import copy
import dataclasses
import itertools
from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, cast

from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.watch import marked, region
from gpudrop.base import checks
from gpudrop.base.checks import Recompute, as_level
from gpudrop.base.errors import InputError, SnapshotError, StateError
from gpudrop.base.interrupts import uninterrupted
from gpudrop.base.records import digest
from gpudrop.dropout.stream import Dropout
from gpudrop.dropout.ticket import Ticket
from gpudrop.model.batch import Batch
from gpudrop.model.decoder import Decoder
from gpudrop.model.output import DecoderOutput
from gpudrop.model.tensors import Tensors, tensors_of
from gpudrop.optim.optimizers import Optimizer
from gpudrop.optim.schedule import Schedule
from gpudrop.training.objective import Objective
from gpudrop.training.passes import DecoderPasses, Evaluation, Model, Passes, StepResult, passes_for
from gpudrop.training.snapshot import COMMITTED, Snapshot, describe
from gpudrop.training.updater import Group, Part, Team, Update, Updater, scheduled

_PARTS_LOST = (
    "A part with a larger `every` lost the steps that it had summed before the last update of another "
    "part; restore a snapshot to get exactly the results of an uninterrupted run."
)


class _Progress(NamedTuple):
    cursor: int
    batches: int
    targets: int


class Trainer(metaclass=ABCMeta):  # noqa: B024  (so that `CutTrainer` can count as one)
    """`every` calls of `step`, a microbatch each, make one update.

    The steps of one update are called a group. `clip` is a ceiling on the gradient norm; 0 is none.
    `lanes` is the number of partial sums in which an update's gradients are added up.
    `recompute` is the tape's; `capture` runs a decoder's steps as graphs. Neither changes the results.
    `run` and `data` name the run and its data in tickets and snapshots; `run` defaults to a hash of the settings.
    A decoder may be given an `objective` in place of its own loss.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer | Part | Sequence[Optimizer | Part],
        *,
        dropout: Dropout | None = None,
        schedule: Schedule | None = None,
        clip: float | None = None,
        every: int = 1,
        lanes: int | None = None,
        recompute: Recompute = "none",
        capture: bool = True,
        run: str | None = None,
        data: str | None = None,
        objective: Objective | None = None,
    ) -> None:
        if dropout is not None:
            checks.instance("dropout", dropout, Dropout)
        recompute = as_level("recompute", recompute)
        passes = passes_for(model, dropout or Dropout(0.0, seed=0), capture=capture, objective=objective)
        parts, every = _parts(passes, optimizer, schedule), checks.whole("every", every)
        if lanes is not None:
            lanes = checks.whole("lanes", lanes)
        if clip is not None:
            clip = checks.real("clip", clip, least=0)
        updater = Updater(
            passes.parameters, parts, every, lanes, clip or None, Team(), passes.objective.figures
        )
        self._assemble(passes, updater, recompute, run, data)

    def _assemble(
        self, passes: Passes, updater: Updater, recompute: Recompute, run: str | None, data: str | None
    ) -> None:
        self.passes, self.updater, self._recompute = passes, updater, recompute
        self._parts = [part for group in updater.groups for part in group.parts]
        self._optimizers = [part.optimizer for part in self._parts]
        self._settings = describe(passes, updater)
        self.run, self.data = run or digest(self._settings), data
        self.batches = self.targets = 0  # consumed so far
        self.last_update: Update | None = None
        self._start_cursor = self.dropout.cursor
        self.committed = self._progress()
        self._under_way = False  # whether a microbatch has begun to change gradients or counts

    @property
    def model(self) -> Model:
        return self.passes.model

    @property
    def dropout(self) -> Dropout:
        return self.passes.dropout

    @property
    def updates(self) -> int:
        """The updates so far, skipped ones included. With parts, those of the first."""
        return self.updater.groups[0].updates

    @property
    def loss_scale(self) -> float | None:
        """None except in float16."""
        if self.updater.loss_scale is None:
            return None
        return self.updater.loss_scale.value

    def step(self, batch: Any) -> StepResult:
        """Forward and backward on one microbatch, and the update if that ends a group.

        If the forward fails, nothing has changed. After a later failure the trainer is back at the start of
        the group, and `batches` says where the data goes on.
        """
        with self._all_or_nothing():
            with region("microbatch"):
                self.dropout.update = self.updates + 1
                finish = self.passes.begin_microbatch(batch, self.updater, self.run, self._recompute)
                self._under_way = True
                self.updater.claim_gradients()
                result = finish()
            self.batches += 1
            self.targets += result.count
            full = self.updater.count_microbatch(result.count)
            if full:
                return dataclasses.replace(result, updates=self._close(full))
            return result

    def close_group(self) -> bool:
        """Make a shorter update from the steps that are pending. Return False if there are none."""
        return bool(self.close_pending())

    def epoch(self, batches: Iterable[Any]) -> list[Update]:
        """Step through the batches; those left over at the end make a shorter update."""
        updates: list[Update] = []
        rest = iter(batches)
        for first in rest:
            with marked("update"):
                for batch in itertools.chain([first], rest):
                    closed = self.step(batch).updates
                    if closed:
                        break
                updates += closed or self.close_pending()
        return [*updates, *self.close_pending()]

    def evaluate(self, batches: Iterable[Any]) -> Evaluation:
        """The mean loss in eval mode, in the memory that training uses. It has no effect on the training."""
        return Evaluation.of(*self.passes.summed_loss(batches), self.passes.objective.figures)

    def fingerprint(self) -> str:
        """`gpudrop.fingerprint` of the model's parameters. An update brings it along, so it seldom waits."""
        return self.updater.checksums.fingerprint()

    def replay(self, batch: Batch, tickets: Sequence[Ticket]) -> DecoderOutput:
        """`Decoder.replay`, for the tickets of one of this trainer's steps."""
        if not isinstance(self.model, Decoder):
            raise InputError(
                "only a Decoder replays a whole forward; replay a site with its ticket's `apply`"
            )
        return self.model.replay(batch, tickets, run=self.run)

    @region("snapshot")
    def snapshot(self) -> Snapshot:
        """A copy of the whole state, which is only taken between groups."""
        return self.state().with_tensors(dict)

    def restore(self, snapshot: Snapshot) -> None:
        """Copy a snapshot's state in, dropping any open group. A refusal changes nothing."""
        self.check(snapshot)
        self.load(snapshot)

    # The rest is for runs and ranks, and is not public.

    @classmethod
    def of(
        cls, passes: Passes, updater: Updater, recompute: Recompute, run: str | None, data: str | None
    ) -> Self:
        trainer = cls.__new__(cls)
        trainer._assemble(passes, updater, recompute, run, data)
        return trainer

    def evaluate_by(self, objective: Objective, batches: Iterable[Batch]) -> Evaluation:
        """By an objective that has no figures, in place of its own."""
        return Evaluation.of(*self.passes.summed_loss(batches, objective=objective))

    def log_probabilities(self, batches: Iterable[Batch]) -> Iterator[HostArray]:
        return map(cast(DecoderPasses, self.passes).log_probabilities, batches)

    def state(self) -> Snapshot:
        """`snapshot`, but each tensor is read from the device when it is asked for, which is before the next step."""
        self.check_committed()
        if any(span.has_gradient for optimizer in self._optimizers for span in optimizer.spans):
            raise SnapshotError("uncommitted phase: the gradients are not zero; call zero_grad first")
        total = getattr(self._parts[0].schedule, "total", None)
        return Snapshot(
            phase=COMMITTED,
            run=self.run,
            settings=copy.deepcopy(self._settings),
            parameters=tensors_of(self.passes.weights),
            optimizers=tuple(optimizer.state() for optimizer in self._optimizers),
            updates=tuple(group.updates for group in self.updater.groups),
            updates_remaining=None if total is None else max(total - self.updates, 0),
            targets=self.targets,
            loss_scale=self.updater.loss_scale,
            dropout_cursor=self.dropout.cursor,
            start_cursor=self._start_cursor,
            words_drawn=self.dropout.cursor - self._start_cursor,
            data=self.data,
            data_cursor=self.batches,
            batches=self.batches,
        )

    def check(self, snapshot: Snapshot) -> None:
        if not isinstance(snapshot, Snapshot):
            raise SnapshotError(f"restore takes what snapshot() returned, not a {type(snapshot).__name__}")
        snapshot.check(run=self.run, settings=self._settings, data=self.data)
        if not (
            [[name, list(shape)] for name, shape in Tensors.of(snapshot.parameters).shapes.items()]
            == self._settings["parameters"]
            and (len(snapshot.optimizers), len(snapshot.updates))
            == (len(self._optimizers), len(self.updater.groups))
            and all(map(Optimizer.fits, self._optimizers, snapshot.optimizers))
            and (snapshot.loss_scale is None) == (self.updater.loss_scale is None)
        ):
            raise SnapshotError("the snapshot is damaged: its state does not match its settings")

    @contextmanager
    def meanwhile(self, work: Callable[[], None]) -> Iterator[None]:
        """Within it, `work` is called between launching an update and waiting for the device.

        It must not fail, since the weights may then be half changed. Ctrl-C is held back.
        """
        idle, self.updater.before_waiting = self.updater.before_waiting, work
        try:
            yield
        finally:
            self.updater.before_waiting = idle

    def load(self, snapshot: Snapshot) -> None:
        with uninterrupted():
            self.updater.torn = True
            for name, values in snapshot.parameters.items():
                self.passes.weights[name].assign(values)
            for optimizer, state in zip(self._optimizers, snapshot.optimizers, strict=True):
                optimizer.load(state)
            for group, updates in zip(self.updater.groups, snapshot.updates, strict=True):
                group.updates = updates
            self.updater.loss_scale, self.last_update = snapshot.loss_scale, None
            self._start_cursor = snapshot.start_cursor
            self.committed = _Progress(
                snapshot.start_cursor + snapshot.words_drawn, snapshot.batches, snapshot.targets
            )
            self._rewind()
            self.updater.torn = False
            self.updater.team.share_weights()

    def check_whole(self) -> None:
        if self.updater.torn:
            raise StateError("a failure left the weights half changed; restore a snapshot to go on")

    def check_committed(self) -> None:
        self.check_whole()
        if self.updater.pending:
            raise SnapshotError(
                "uncommitted phase: a group is open, as its microbatches have not made an "
                "update yet; step on, or call close_group first"
            )

    def close_pending(self) -> tuple[Update, ...]:
        with self._all_or_nothing():
            if not self.updater.pending:
                return ()
            return self._close(self.updater.pending)

    def _close(self, groups: Sequence[Group]) -> tuple[Update, ...]:
        self._under_way = True
        with uninterrupted(), region("optimizer"):
            updates = self.updater.close(groups, self.passes.programs)
            self.last_update = updates[0]
            self.committed = self._progress()
            self._under_way = False
        return updates

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        self.check_whole()
        if not self.updater.pending:
            self.committed = self._progress()  # the caller may have moved the cursor between groups
        cursor = self.dropout.cursor
        try:
            yield
        except BaseException as error:
            # The cursor shows an interrupt between taking a microbatch's words and marking it under way.
            if self._under_way or self.dropout.cursor not in (cursor, self.committed.cursor):
                uncommitted = self.batches - self.committed.batches
                if any(group.microbatches > uncommitted for group in self.updater.groups):
                    error.add_note(_PARTS_LOST)
                with uninterrupted():
                    self._rewind()
            raise
        finally:
            self._under_way = False

    def _progress(self) -> _Progress:
        return _Progress(self.dropout.cursor, self.batches, self.targets)

    def _rewind(self) -> None:
        self.dropout.cursor, self.batches, self.targets = self.committed
        self.updater.abandon()


def _parts(
    passes: Passes, given: Optimizer | Part | Sequence[Optimizer | Part], schedule: Schedule | None
) -> list[Part]:
    if not isinstance(given, Sequence):
        given = [given]
    parts = [item if isinstance(item, Part) else Part(item) for item in given]
    if not parts:
        raise InputError("a trainer needs at least one optimizer")
    known = set(map(id, passes.parameters.values()))
    for part in parts:
        for name, parameter in part.optimizer.parameters.items():
            if id(parameter) not in known:
                raise InputError(f"the optimizer's parameter {name!r} is not one of this model's")
    return scheduled(parts, schedule)
