"""Running a model on one batch: in the arena where that is possible, and with no wait for the device."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from gpudrop.autograd.tape import paused
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.arena import Arena
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import FLOAT64
from gpudrop.dropout.stream import Dropout, Mode
from gpudrop.errors import InputError, NonFiniteError
from gpudrop.model.batch import Batch
from gpudrop.model.decoder import Decoder
from gpudrop.model.output import Output
from gpudrop.training.flat import named

Result = TypeVar("Result")


class Model(Protocol):
    """What a trainer needs. `forward` returns the mean loss, or an `Output` that also counts the targets."""

    def parameters(self) -> Mapping[str, Tensor]: ...

    def forward(self, batch: Any, *, mode: Mode, dropout: Dropout) -> Output | Tensor: ...


class Evaluation(NamedTuple):
    """The mean loss over `targets` targets."""

    loss: float
    targets: int

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 709 else math.inf


class Passes:
    def __init__(self, model: Model, dropout: Dropout) -> None:
        if not (callable(getattr(model, "parameters", None)) and callable(getattr(model, "forward", None))):
            raise InputError("a model needs parameters() and forward(batch, *, mode, dropout)")
        self.model, self.dropout = model, dropout
        self.parameters = named(model.parameters())
        self.backend = next(iter(self.parameters.values())).backend
        self.arena = Arena(self.backend)

    def run(self, mode: Mode, batch: Any, work: Callable[[Dropout], Result]) -> Result:
        """Only our own decoder is known to depend on shapes alone, so only it is rehearsed for the arena."""
        if type(self.model) is not Decoder or not isinstance(batch, Batch):
            return work(self.dropout)
        kind = (mode, batch.shape, batch.count > 0, self.dropout.form)
        return self.arena.run(kind, lambda: work(self.dropout), lambda: work(copy.copy(self.dropout)))

    def forward(self, batch: Any, mode: Mode, dropout: Dropout) -> Output:
        result = self.model.forward(batch, mode=mode, dropout=dropout)
        if not isinstance(result, Output):
            result = Output(getattr(result, "loss", result), getattr(result, "count", 1))
        if not isinstance(result.loss, Tensor) or result.loss.size != 1:
            raise InputError("forward must return the loss as a tensor of one element, or an Output with one")
        return result

    def tally(self, output: Output, total: Array, flag: Array) -> None:
        ops.tally(output.loss.wide_data, self.backend.upload(np.array([output.count], FLOAT64)), total, flag)

    def evaluate(self, batches: Iterable[Any]) -> Evaluation:
        ledger = self.backend.zeros((2,), FLOAT64)

        def count_in(batch: Any) -> int:
            def work(dropout: Dropout) -> int:
                output = self.forward(batch, "eval", dropout)
                if output.count:
                    self.tally(output, ledger[:1], ledger[1:])
                return output.count

            with paused():
                return self.run("eval", batch, work)

        targets = sum(map(count_in, batches))
        if not targets:
            raise InputError("there are no targets to evaluate")
        total, failed = ledger.read().tolist()
        if failed:
            raise NonFiniteError("the evaluation loss is NaN or infinite")
        return Evaluation(total / targets, targets)


def evaluate(model: Model, batches: Iterable[Any]) -> Evaluation:
    """The mean loss over every target of some batches, in eval mode."""
    return Passes(model, Dropout(0.0, seed=0)).evaluate(batches)
