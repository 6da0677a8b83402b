"""Running a model on one batch, with no wait for the device: any model eagerly, and a decoder as a graph."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol

import numpy as np

from gpudrop.autograd.parameter import Parameter
from gpudrop.autograd.recording import recording_to
from gpudrop.autograd.tape import Tape
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.arena import Arena
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import FLOAT64, HostArray, wide
from gpudrop.backend.program import Programs
from gpudrop.backend.watch import region
from gpudrop.base import checks
from gpudrop.base.checks import Recompute
from gpudrop.base.errors import InputError, NonFiniteError
from gpudrop.dropout.stream import Dropout, Mode
from gpudrop.dropout.ticket import Ticket
from gpudrop.model.batch import Batch
from gpudrop.model.decoder import Decoder
from gpudrop.model.network import Network
from gpudrop.model.output import DecoderOutput, ForwardRecord, Output
from gpudrop.optim.spans import named
from gpudrop.training.objective import NEXT_TOKEN, Objective, Outcome, checked
from gpudrop.training.updater import Update, Updater, tally


class Model(Protocol):
    """What a trainer needs. `forward` returns the mean loss, or an `Output` that also counts the targets."""

    def parameters(self) -> Mapping[str, Tensor]: ...

    def forward(self, batch: Any, *, mode: Mode, dropout: Dropout) -> Output | Tensor: ...


@dataclass(frozen=True)
class StepResult:
    """The batch's own mean `loss`, which stays on the device until it is read, and the groups that closed."""

    loss: Tensor
    count: int
    updates: tuple[Update, ...] = ()
    _record: ForwardRecord | None = field(default=None, repr=False)

    @property
    def update(self) -> Update | None:
        """The update that this step made; None inside a group."""
        return next(iter(self.updates), None)

    @property
    def grad_norm(self) -> float | None:
        if self.update is None:
            return None
        return self.update.grad_norm

    @property
    def tickets(self) -> tuple[Ticket, ...]:
        """A decoder's dropout tickets for this step."""
        if self._record is None:
            return ()
        return self._record.tickets()


@dataclass(frozen=True)
class Evaluation:
    """The mean loss over `targets` targets, or whatever else an objective counts, and that one's `figures`."""

    loss: float
    targets: int
    figures: Mapping[str, float] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, totals: Sequence[float], targets: int, names: Sequence[str] = ()) -> Evaluation:
        if not targets:
            raise InputError("there are no targets to evaluate")
        if not math.isfinite(totals[0]):
            raise NonFiniteError("the evaluation loss is NaN or infinite")
        loss, *means = (total / targets for total in totals)
        return cls(loss, targets, dict(zip(names, means, strict=True)))

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 709 else math.inf


def evaluate(
    model: Model,
    batches: Iterable[Any],
    *,
    dropout: Dropout | None = None,
    objective: Objective | None = None,
) -> Evaluation:
    """The mean loss over every target of some batches: in eval mode, or under the next masks of a `dropout`.

    If it fails, that cursor has not moved.
    """
    if dropout is None:
        passes = passes_for(model, Dropout(0.0, seed=0), objective=objective)
        return Evaluation.of(*passes.summed_loss(batches), passes.objective.figures)
    if objective is not None:
        raise InputError("an objective is evaluated in eval mode, so leave the dropout out")
    checks.instance("dropout", dropout, Dropout)
    cursor = dropout.cursor
    try:
        return Evaluation.of(*passes_for(model, dropout, capture=False).summed_loss(batches, "train"))
    except BaseException:
        dropout.cursor = cursor
        raise


def passes_for(
    model: Model, dropout: Dropout, *, capture: bool = True, objective: Objective | None = None
) -> Passes:
    """A subclass of the decoder may keep state in a `forward` of its own, so it is then a model like any other."""
    if isinstance(model, Decoder):
        if type(model).forward is Decoder.forward:
            return DecoderPasses(model, dropout, capture=capture, objective=checked(objective))
        if capture:
            _warn_once(type(model).__name__)
    if objective is not None:
        raise InputError(
            "an objective takes a gpudrop.Decoder; any other model's `forward` returns its own loss"
        )
    return Passes(model, dropout, capture=capture)


class Passes:
    """Eager, since what a model of the user's does may depend on more than shapes."""

    def __init__(
        self, model: Model, dropout: Dropout, *, capture: bool, objective: Objective = NEXT_TOKEN
    ) -> None:
        if not (callable(getattr(model, "parameters", None)) and callable(getattr(model, "forward", None))):
            raise InputError("a model needs parameters() and forward(batch, *, mode, dropout)")
        self.model, self.dropout, self.objective = model, dropout, objective
        given = model.parameters()
        if isinstance(model, Decoder):
            self.parameters = named(given) if given else {}  # all of it may be frozen
            self.weights = _in_snapshots(self.parameters, model.network)
            self.backend, arena = model.network.backend, model.network.arena()
        else:
            self.parameters = self.weights = named(given)
            self.backend = next(iter(self.weights.values())).backend
            arena = Arena(self.backend)
        self.programs = Programs(arena, capture=capture)
        self._evaluation = self.backend.reserve((2 + len(objective.figures),), FLOAT64)
        self._totals, self._flag = self._evaluation[:-1], self._evaluation[-1:]

    def begin_microbatch(
        self, batch: Any, updater: Updater, run: str, recompute: Recompute
    ) -> Callable[[], StepResult]:
        """Do all that can be refused, and take the dropout words. The returned call changes the gradients."""
        flag = self.backend.zeros((1,), FLOAT64)  # its own, so that a forward that fails leaves no mark
        with (
            region("forward"),
            Tape(recompute=recompute) as tape,
            self.dropout.transaction(run=run, flag=flag),
        ):
            tape.recording.backward_follows = True
            output = self._forward(batch, "train")
            loss = output.loss.astype(wide(output.loss.element).name)

        def finish() -> StepResult:
            if output.count:  # the mean of no targets may well be NaN
                inputs = updater.microbatch_inputs(output.count, loss.element)
                updater.accumulate(tape, Outcome(loss), *map(self.backend.upload, inputs))
            updater.end_microbatch()
            ops.binary(updater.flag, flag, updater.flag, "add")
            if isinstance(output, DecoderOutput):
                return StepResult(loss.detach(), output.count, (), output.record)
            return StepResult(loss.detach(), output.count)

        return finish

    def summed_loss(
        self, batches: Iterable[Any], mode: Mode = "eval", objective: Objective | None = None
    ) -> tuple[list[float], int]:
        """With the sums of the figures, and their count. An `objective` that has none may stand in for its own."""
        objective = objective or self.objective
        with region("evaluation"), recording_to(None):
            self._evaluation.clear()
            targets = sum(self._count_in(batch, mode, objective) for batch in batches)
            return self._totals.read().tolist()[: 1 + len(objective.figures)], targets

    def _count_in(self, batch: Any, mode: Mode, objective: Objective) -> int:
        """Add a batch's summed loss to the evaluation's, and return its count of targets."""
        output = self._forward(batch, mode)
        if output.count:
            count = self.backend.upload(np.array([output.count], FLOAT64))
            tally([output.loss.wide_data], count, self._totals, self._flag)
        return output.count

    def _forward(self, batch: Any, mode: Mode) -> Output:
        result = self.model.forward(batch, mode=mode, dropout=self.dropout)
        if isinstance(result, Output):
            return result
        count = getattr(result, "count", 1)
        if callable(count):  # as a tuple's is
            count = 1
        return Output(getattr(result, "loss", result), count)


class DecoderPasses(Passes):
    """A decoder's layers depend on shapes alone, so they run in the arena, as a graph."""

    model: Decoder

    def begin_microbatch(
        self, batch: Any, updater: Updater, run: str, recompute: Recompute
    ) -> Callable[[], StepResult]:
        """The returned call uploads the inputs and runs `work`, or the graph that was made of it."""
        network, dropout = self.model.network, self.dropout
        shape, explicit = network.check(batch).shape, dropout.form == "explicit"
        demand = network.architecture.demand(dropout.policy, shape)
        own = self.objective._inputs(batch, wide(network.dtype))
        # Within `work`, each phase of the lanes would need a whole graph of its own. So they come after it,
        # but for gradients on the host, which only a program sends ahead.
        ends_within = any(gradient.on_host for gradient in updater.gradients)

        def work(packed: Array, cursors: Array, weight: Array, count: Array, *columns: Array) -> Array:
            draws = demand.draws(cursors, updater.flag, explicit=explicit)
            with region("forward"), Tape(recompute=recompute) as tape:
                tape.recording.backward_follows = True
                tape.recording.offloads_inputs = "inputs" in network.offload
                tokens = network.tokens(packed, shape, draws)
                outcome = self.objective._forward(network, tokens, own.names, *columns)
            updater.accumulate(tape, outcome, weight, count)
            if ends_within:
                updater.end_microbatch()
            return outcome.loss.data

        with dropout.transaction(run=run) as words:
            start = words.position
            record = ForwardRecord.of(network, batch, dropout, start, run) if demand.words else None
            words.take(demand.words, demand.storable, network.dtype)
            if not updater.microbatch_is_ours:  # every rank passes over every microbatch's dropout words
                return lambda: StepResult(Tensor(updater.groups[0].totals[:1]), own.count, (), record)
            with region("data"):
                inputs = [
                    network.pack(batch, training=True),
                    demand.cursors(start, dropout.update),
                    *updater.microbatch_inputs(own.count, wide(network.dtype)),
                    *own.arrays,
                ]
            phase = updater.phase if ends_within else None
            kind = "step", shape, explicit, recompute, phase, own.names
            launch = self.programs.prepare(kind, work, inputs, updater.gradients)

        def finish() -> StepResult:
            loss = launch()
            if not ends_within:
                updater.end_microbatch()
            return StepResult(Tensor(loss), own.count, (), record)

        return finish

    def _count_in(self, batch: Any, mode: Mode, objective: Objective) -> int:
        if mode == "train":
            return super()._count_in(batch, mode, objective)
        network, shape = self.model.network, self.model.network.check(batch).shape
        own = objective._inputs(batch, wide(network.dtype))

        def work(packed: Array, count: Array, *columns: Array) -> None:
            outcome = objective._forward(network, network.tokens(packed, shape), own.names, *columns)
            tally([outcome.loss.data, *outcome.figures()], count, self._totals, self._flag)

        # Cross-entropy takes every token through the head, so that one graph serves for any batch.
        packed = network.pack(batch, training=bool(own.arrays))
        inputs = [packed, np.array([own.count], FLOAT64), *own.arrays]
        self.programs.prepare(("evaluation", shape, id(objective), own.names), work, inputs)()
        return own.count

    def log_probabilities(self, batch: Batch) -> HostArray:
        """Of each target, in eval mode."""
        network, shape = self.model.network, self.model.network.check(batch).shape

        def work(packed: Array) -> Array:
            tokens = network.tokens(packed, shape)
            return network.log_probabilities(network.hidden(tokens), tokens).data

        with region("evaluation"), recording_to(None):
            inputs = [network.pack(batch, training=True)]
            return self.programs.prepare(("log-probabilities", shape), work, inputs)().read()


def _in_snapshots(trained: dict[str, Parameter], network: Network) -> dict[str, Parameter]:
    """The frozen weights too, unless they are the base of an adapter."""
    if not network.architecture.frozen:
        return trained
    held: dict[str, Parameter] = {
        name: network.weights[name] for name in network.architecture.changing if name in network.weights
    }
    known = set(held.values())  # a subclass of the decoder may have more
    return held | {name: parameter for name, parameter in trained.items() if parameter not in known}


@cache
def _warn_once(kind: str) -> None:
    logging.getLogger(__name__).warning(
        "%s runs eagerly, and not as a graph, because it has its own forward; Decoder(code=...) makes a graph of "
        "your own layers",
        kind,
    )
