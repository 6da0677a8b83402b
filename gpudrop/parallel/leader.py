"""Rank 0, which has the others make each of its calls too. To its caller it is the whole trainer."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.tensor import Tensor, as_numbers
from gpudrop.backend.base import Backend
from gpudrop.backend.dry import DryBackend
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.select import select
from gpudrop.backend.watch import region
from gpudrop.base import checks
from gpudrop.base.checks import Recompute
from gpudrop.base.errors import InputError, ReplayError, StateError
from gpudrop.dropout.stream import Dropout
from gpudrop.dropout.ticket import Ticket
from gpudrop.model.architecture import Architecture
from gpudrop.model.batch import Batch
from gpudrop.model.code import GivenCode, as_code
from gpudrop.model.config import DecoderConfig
from gpudrop.model.decoder import Decoder
from gpudrop.model.network import Network
from gpudrop.model.outline import Globs, as_globs
from gpudrop.model.output import DecoderOutput, dropout_of
from gpudrop.model.tensors import Tensors
from gpudrop.model.weight import Values, first_values
from gpudrop.optim.optimizers import OptimizerState
from gpudrop.optim.schedule import Schedule
from gpudrop.parallel.launch import world
from gpudrop.parallel.member import Member
from gpudrop.parallel.shares import shares
from gpudrop.training.objective import Objective
from gpudrop.training.passes import Evaluation, StepResult
from gpudrop.training.snapshot import Snapshot
from gpudrop.training.spec import Cut, JobSpec, MakeOptimizer
from gpudrop.training.trainer import Trainer
from gpudrop.training.updater import Update

if TYPE_CHECKING:
    from gpudrop.parallel.world import World

Result = TypeVar("Result")

_BATCHES_A_TURN = 64  # of an evaluation, for each rank


def _same_on_all_ranks(name: str) -> Any:
    return property(attrgetter(f"member.trainer.{name}"))


class Leader:
    """It has a `Trainer`'s methods, and gives their bits."""

    updates: int = _same_on_all_ranks("updates")
    batches: int = _same_on_all_ranks("batches")
    targets: int = _same_on_all_ranks("targets")
    last_update: Update | None = _same_on_all_ranks("last_update")
    loss_scale: float | None = _same_on_all_ranks("loss_scale")
    dropout: Dropout = _same_on_all_ranks("dropout")
    run: str = _same_on_all_ranks("run")
    data: str | None = _same_on_all_ranks("data")

    def __init__(
        self, ranks: "World", spec: JobSpec, backend: Backend, values: Values, dropout: Dropout | None = None
    ) -> None:
        # The single-process trainer, with no memory behind it: it checks the settings and every snapshot.
        self._whole = spec.trainer(DryBackend(backend.card))
        # To refuse here, before the others are called.
        shares(spec.model, ranks.size, spec.cut, spec.kept_whole)
        self._ranks = ranks
        self.spec = replace(spec, run=self._whole.run)
        dropout = dropout or spec.new_dropout()
        self._token = ranks.held = object()
        theirs = partial(_enlist, self.spec, backend.name, copy.copy(dropout))
        self.member = ranks.call(theirs, partial(Member, ranks, self.spec, backend, dropout))
        self._check = self.member.model.network.check
        self.take_weights(values)

    def step(self, batch: Any) -> StepResult:
        return self.everywhere(Member.step, self._check(batch))

    def close_group(self) -> bool:
        return bool(self._close_pending())

    def epoch(self, batches: Iterable[Any]) -> list[Update]:
        updates: list[Update] = []
        if self.spec.cut is None:
            for group in self._checked(batches, self.spec.microbatches):  # whole, so that all start at once
                updates += self.everywhere(Member.epoch, group)
        else:  # its sides may close their groups after different microbatches
            for batch in batches:
                updates += self.step(batch).updates
            updates += self._close_pending()
        return updates

    def evaluate(self, batches: Iterable[Any]) -> Evaluation:
        return self.evaluate_by(None, batches)

    def evaluate_by(self, objective: Objective | None, batches: Iterable[Any]) -> Evaluation:
        names = (objective or self.spec.objective).figures
        totals, targets = [0.0] * (1 + len(names)), 0
        for some in self._checked(batches, _BATCHES_A_TURN * self._ranks.size):
            for sums, count in self.everywhere(Member.summed_losses, some, objective):
                totals = [total + one for total, one in zip(totals, sums, strict=True)]
                targets += count
        return Evaluation.of(totals, targets, names)

    def log_probabilities(self, batches: Iterable[Batch]) -> Iterator[HostArray]:
        for some in self._checked(batches, _BATCHES_A_TURN * self._ranks.size):
            yield from self.everywhere(Member.log_probabilities, some)

    def fingerprint(self) -> str:
        return self.everywhere(Member.fingerprint)

    @region("snapshot")
    def snapshot(self) -> Snapshot:
        return self.state().with_tensors(dict)

    def restore(self, snapshot: Snapshot) -> None:
        self._whole.check(snapshot)
        self.member.trainer.updater.torn = True
        for name, values in snapshot.parameters.items():
            self._scatter(None, name, values)
        for optimizer in snapshot.optimizers:
            for kind, tensors in optimizer.buffers.items():
                for name, values in tensors.items():
                    self._scatter(kind, name, values)
        bare = snapshot.with_tensors(lambda tensors: {})
        own = [_that_trains(bare.optimizers, share.pieces) for share in self.member.shares]
        self._each(Member.take_progress, [(replace(bare, optimizers=(one,)),) for one in own])

    def state(self) -> Snapshot:
        self.member.trainer.check_committed()
        parts = self._from_each(Member.progress)
        whole = self._whole.state()

        def gathering(kind: str | None, like: Any) -> Tensors:
            return Tensors(like.shapes, partial(self._gather, kind))

        optimizers = tuple(
            replace(
                _that_trains([part.optimizers[0] for part in parts], one.settings["parameters"]),
                settings=one.settings,
                buffers={kind: gathering(kind, like) for kind, like in one.buffers.items()},
            )
            for one in whole.optimizers
        )
        weights = gathering(None, whole.parameters)
        return replace(parts[0], settings=whole.settings, parameters=weights, optimizers=optimizers)

    def meanwhile(self, work: Callable[[], None]) -> AbstractContextManager[None]:
        return self.member.trainer.meanwhile(work)

    def take_weights(self, values: Values) -> None:
        for name, value in values:
            self._scatter(None, name, value)
        self.everywhere(Member.share_weights)

    def everywhere(self, method: Callable[..., Result], *arguments: object) -> Result:
        self.member.trainer.check_whole()
        theirs = partial(_relay, method, arguments, self.dropout.cursor)
        return self._call(theirs, partial(method, self.member, *arguments))

    def _checked(self, batches: Iterable[Any], count: int) -> Iterator[list[Batch]]:
        """So many at a time."""
        rest = map(self._check, batches)
        while some := list(itertools.islice(rest, count)):
            yield some

    def _close_pending(self) -> tuple[Update, ...]:
        """An early close is a message with nothing in it: the others know their own counts."""
        self.member.trainer.check_whole()
        if not self.member.trainer.updater.pending:
            return ()
        return self.everywhere(Member.close_pending)

    def _scatter(self, kind: str | None, name: str, values: HostArray) -> None:
        if name in self.spec.model.frozen:
            pieces: list[HostArray | None] = [values] * self._ranks.size
        else:
            flat = values.reshape(-1, order=self.spec.model.weights[name].order)
            pieces = [
                flat[share.pieces[name]] if name in share.pieces else None for share in self.member.shares
            ]
        self._each(Member.take_piece, [(kind, name, piece) for piece in pieces])

    def _gather(self, kind: str | None, name: str) -> HostArray:
        pieces = [one for one in self._from_each(Member.piece, kind, name) if one is not None]
        if name in self.spec.model.frozen:
            return pieces[0]
        weight = self.spec.model.weights[name]
        return np.ascontiguousarray(np.concatenate(pieces).reshape(weight.shape, order=weight.order))

    def _from_each(self, method: Callable[..., Result], *arguments: object) -> list[Result]:
        return self.everywhere(_gathered, method, *arguments)

    def _each(self, method: Callable[..., None], arguments: list[Any]) -> None:
        """Each rank makes the call with its own arguments."""
        self._call(partial(_take, method), lambda: method(self.member, *self._ranks.scatter(arguments)))

    def _call(self, theirs: Callable[["World"], object], ours: Callable[[], Result]) -> Result:
        if self._ranks.held is not self._token:
            raise StateError(
                "the other ranks serve only the newest trainer, and only within its gpudrop.lead"
            )
        tear = partial(setattr, self.member.trainer.updater, "torn", True)
        return self._ranks.call(theirs, ours, spoiled=tear)


@Trainer.register
class CutTrainer(Leader):
    """A `Trainer` of a decoder whose `cut` blocks live in a second process. Make it within `lead`.

    Each process calls `optimizer` with the parameters that it holds. The rest is as for `Decoder` and `Trainer`.
    """

    def __init__(
        self,
        config: DecoderConfig,
        cut: Cut,
        optimizer: MakeOptimizer,
        *,
        seed: int = 0,
        device: str = "auto",
        dtype: str | None = None,
        dropout: Dropout | None = None,
        schedule: Schedule | None = None,
        clip: float | None = None,
        every: int = 1,
        lanes: int | None = None,
        recompute: Recompute = "none",
        code: GivenCode | None = None,
        freeze: Globs = (),
    ) -> None:
        checks.instance("the config", config, DecoderConfig)
        checks.instance("the cut", cut, Cut)
        ranks = world()
        if ranks is None:
            raise InputError("a cut takes two processes; launch it with `mpiexec -n 2`")
        backend = select(device)
        dropout = dropout or Dropout(0.0, seed=0)
        checks.instance("dropout", dropout, Dropout)
        spec = JobSpec(
            model=Architecture(config, as_code(code), as_globs(freeze)),
            card=backend.card,
            dtype=backend.dtype(dtype).name,
            optimizer=optimizer,
            dropout=dropout.policy,
            schedule=schedule,
            clip=clip,
            every=every,
            lanes=lanes,
            recompute=recompute,
            ranks=ranks.size,
            cut=cut,
        )
        super().__init__(ranks, spec, backend, first_values(spec.model.weights, seed), dropout)

    @property
    def model(self) -> Decoder:
        """A copy of the whole model on the CPU, gathered when it is asked for, which is between groups."""
        dtype = "float64" if self.spec.dtype == "float64" else "float32"
        return Decoder.around(Network.on(self.spec.model, "cpu", dtype), self.state().parameters.items())

    def replay(self, batch: Batch, tickets: Sequence[Ticket]) -> DecoderOutput:
        """Both sides run the forward again. No tape records it, as the far side would miss its backward."""
        again = dropout_of(tickets, self.member.model.network, batch, self.run)
        # An update of the far side alone does not show in a ticket.
        if again.cursor < self.member.trainer.committed.cursor:
            raise ReplayError("a group has closed since the tickets were issued")
        return self.everywhere(Member.forward_again, batch, again)

    def assign(self, parameters: Mapping[str, ArrayLike | Tensor]) -> None:
        """Replace weights by name, as with those of a loaded model."""
        self.member.trainer.check_committed()
        if not isinstance(parameters, Mapping):
            raise InputError(f"assign takes a dict of weights by name, not a {type(parameters).__name__}")
        values = {}
        for name, given in parameters.items():
            values[name] = as_numbers(given)
            if values[name].shape != self.spec.model.shapes.get(name):
                raise InputError(f"the model has no parameter {name!r} of shape {values[name].shape}")
        self.take_weights(values.items())


def _that_trains(states: Iterable[OptimizerState], names: Iterable[str]) -> OptimizerState:
    return next(state for state in states if {*names} & {*state.settings["parameters"]})


def _enlist(spec: JobSpec, device: str, dropout: Dropout, ranks: "World") -> None:
    ranks.held = None  # the last trainer's memory goes first
    ranks.held = Member(ranks, spec, ranks.backend(device), dropout)


def _relay(method: Callable[..., object], arguments: tuple[object, ...], cursor: int, ranks: "World") -> None:
    ranks.held.trainer.dropout.cursor = cursor  # the caller may have moved it
    method(ranks.held, *arguments)


def _take(method: Callable[..., None], ranks: "World") -> None:
    method(ranks.held, *ranks.scatter(None))


def _gathered(member: Any, method: Callable[..., Result], *arguments: object) -> list[Result]:
    """Every rank's result, on rank 0."""
    return list(member.ranks.gather(method(member, *arguments)))
