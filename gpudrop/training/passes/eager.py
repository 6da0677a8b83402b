"""Running any model on one batch, with no wait for the device."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from gpudrop.autograd.parameter import Parameter
from gpudrop.autograd.recording import recording_to
from gpudrop.autograd.tape import Tape
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.arena import Arena
from gpudrop.backend.dtypes import FLOAT64, wide
from gpudrop.backend.program import Programs
from gpudrop.backend.watch import region
from gpudrop.base.checks import Recompute
from gpudrop.base.errors import InputError, NonFiniteError
from gpudrop.dropout.stream import Dropout, Mode
from gpudrop.dropout.ticket import Ticket
from gpudrop.model.network import Network
from gpudrop.model.output import DecoderOutput, Output
from gpudrop.model.replay import ForwardRecord
from gpudrop.optim.spans import named
from gpudrop.training.group import Update
from gpudrop.training.updater import Updater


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
        return self.updates[0] if self.updates else None

    @property
    def grad_norm(self) -> float | None:
        return self.updates[0].grad_norm if self.updates else None

    @property
    def tickets(self) -> tuple[Ticket, ...]:
        """A decoder's dropout tickets for this step."""
        return () if self._record is None else self._record.tickets()


@dataclass(frozen=True)
class Evaluation:
    """The mean loss over `targets` targets."""

    loss: float
    targets: int

    @classmethod
    def of(cls, summed_loss: float, targets: int) -> "Evaluation":
        if not targets:
            raise InputError("there are no targets to evaluate")
        if not math.isfinite(summed_loss):
            raise NonFiniteError("the evaluation loss is NaN or infinite")
        return cls(summed_loss / targets, targets)

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 709 else math.inf


class Passes:
    """Eager, since what a model of the user's does may depend on more than shapes."""

    def __init__(
        self, model: Model, dropout: Dropout, *, capture: bool, network: Network | None = None
    ) -> None:
        if not (callable(getattr(model, "parameters", None)) and callable(getattr(model, "forward", None))):
            raise InputError("a model needs parameters() and forward(batch, *, mode, dropout)")
        self.model, self.dropout = model, dropout
        given = model.parameters()
        self.parameters = named(given) if given or network is None else {}
        self.weights = _in_snapshots(self.parameters, network)
        self.backend = next(iter(self.weights.values())).backend
        self.programs = Programs(network.arena() if network else Arena(self.backend), capture=capture)
        evaluation = self.backend.reserve((2,), FLOAT64)
        self._evaluation, self._total, self._flag = evaluation, evaluation[:1], evaluation[1:]

    def begin_step(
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
                inputs = updater.step_inputs(output.count, loss.element)
                updater.accumulate(tape, loss, *map(self.backend.upload, inputs))
            updater.end_step()
            ops.binary(updater.flag, flag, updater.flag, "add")
            record = output.record if isinstance(output, DecoderOutput) else None
            return StepResult(loss.detach(), output.count, (), record)

        return finish

    def summed_loss(self, batches: Iterable[Any], mode: Mode = "eval") -> tuple[float, int]:
        """With the count of targets."""
        with region("evaluation"), recording_to(None):
            self._evaluation.clear()
            targets = sum(self._count_in(batch, mode) for batch in batches)
            return self._total.read().item(), targets

    def _count_in(self, batch: Any, mode: Mode) -> int:
        """Add a batch's summed loss to the evaluation's, and return its count of targets."""
        output = self._forward(batch, mode)
        if output.count:
            count = self.backend.upload(np.array([output.count], FLOAT64))
            ops.tally(output.loss.wide_data, count, self._total, self._flag)
        return output.count

    def _forward(self, batch: Any, mode: Mode) -> Output:
        result = self.model.forward(batch, mode=mode, dropout=self.dropout)
        if isinstance(result, Output):
            return result
        count = getattr(result, "count", 1)
        return Output(getattr(result, "loss", result), 1 if callable(count) else count)  # as a tuple's is


def _in_snapshots(trained: Mapping[str, Parameter], network: Network | None) -> Mapping[str, Parameter]:
    """The frozen weights too, unless they are the base of an adapter."""
    if network is None or not network.architecture.frozen:
        return trained
    held: dict[str, Parameter] = {
        name: network.weights[name] for name in network.architecture.changing if name in network.weights
    }
    known = set(held.values())  # a subclass of the decoder may have more
    return held | {name: parameter for name, parameter in trained.items() if parameter not in known}
