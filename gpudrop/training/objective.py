"""Objectives: each makes a microbatch's loss of the log-probabilities of its targets."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.likelihood import weighted_sum
from gpudrop.autograd.recording import recording_to
from gpudrop.autograd.tensor import Operand, Tensor
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import DType, HostArray, wide
from gpudrop.backend.ops import IGNORE
from gpudrop.backend.watch import region
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.base.records import digest
from gpudrop.model.batch import Batch, as_columns
from gpudrop.model.code import File, Function, read_code
from gpudrop.model.network import Network


class Targets:
    """A microbatch on the device, after the model's layers. `targets[name]` is one of the objective's columns.

    `mask` is 1 at each token that has a target, and `count` is the objective's, or 1 if that is 0.
    """

    def __init__(
        self, make: Callable[[], Tensor], tokens: Tokens, names: Sequence[str], columns: Array, count: Array
    ) -> None:
        self._make: Callable[[], Tensor] | None = make
        self.tokens, self.count = tokens, Tensor(count)
        self.mask, *rest = (Tensor(columns[n : n + 1].reshape(*tokens.shape)) for n in range(len(names) + 1))
        self._columns = dict(zip(names, rest, strict=True))

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._columns:
            raise InputError(f"the batch has no column {name!r}; its columns are {sorted(self._columns)}")
        return self._columns[name]

    @cached_property
    def log_probabilities(self) -> Tensor:
        """`[rows, length]`, with 0 where there is no target."""
        assert self._make is not None
        make, self._make = self._make, None  # the hidden states go with it
        return make()

    def cross_entropy(self, weights: Operand = 1.0) -> Tensor:
        """`-sum(weights * log_probabilities) / count`."""
        factors = -self.mask * weights / self.count
        if factors.requires_grad:
            return (factors * self.log_probabilities).sum()
        return weighted_sum(self.log_probabilities, factors)


@dataclass(frozen=True)
class Inputs:
    """What an objective adds to a microbatch's upload, and the `names` of the columns in that."""

    count: int
    names: tuple[str, ...] = ()
    arrays: tuple[HostArray, ...] = ()


class Outcome(NamedTuple):
    """A forward's `loss`. Ask for the `figures` after any backward, which may make their values on its way."""

    loss: Tensor
    figures: Callable[[], list[Array]] = list


class Objective:
    """Override `loss`. Each of the `figures` names a method that is like it, and whose value is only reported.

    Both run as a layer's `forward` does: a few times, and from then on as a graph.
    """

    figures: ClassVar[tuple[str, ...]] = ()
    temperature = 1.0  # the logits are divided by it

    def columns(self, batch: Batch) -> Mapping[str, ArrayLike]:
        """Numbers for each token, by name, made on the host."""
        return batch.columns

    def count(self, batch: Batch) -> int:
        """What the loss and the figures are means over, which weighs the microbatch in its update."""
        return batch.count

    def largest(self, batch: Batch) -> Batch:
        """The batch that a plan is made with, given one of the run's shape in which every token has a target."""
        return batch

    def loss(self, targets: Targets) -> Tensor:
        return targets.cross_entropy()

    # The rest is for trainers, and is not public.

    _file: File | None = None

    def __repr__(self) -> str:
        """With no address, as ranks compare their arguments by this."""
        return f"{type(self).__qualname__}()"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Another rank cannot import a user's file, so it is sent the text."""
        if self._file is not None:
            return _in_file, (self._file,)
        return super().__reduce_ex__(protocol)

    def _inputs(self, batch: Batch, dtype: DType) -> Inputs:
        columns = as_columns(self.columns(batch), batch.shape)
        count = checks.whole("an objective's count", self.count(batch), least=0)
        stacked = np.array([batch.targets != IGNORE, *columns.values()], dtype)
        return Inputs(count, tuple(columns), (stacked, np.array(max(count, 1), dtype)))

    def _forward(self, network: Network, tokens: Tokens, names: Sequence[str], *arrays: Array) -> Outcome:
        hidden = network.hidden(tokens)
        targets = Targets(
            lambda: network.log_probabilities(hidden, tokens, self.temperature), tokens, names, *arrays
        )
        loss = self._value("loss", targets)
        if targets._make is not None:
            raise InputError("an objective's `loss` must follow from `log_probabilities` or `cross_entropy`")

        def figures() -> list[Array]:
            with recording_to(None):
                return [self._value(name, targets).data for name in self.figures]

        return Outcome(loss, figures)

    def _value(self, method: str, targets: Targets) -> Tensor:
        with region("loss"), targets.count.backend.as_default():
            value = getattr(self, method)(targets)
        if not isinstance(value, Tensor) or value.size != 1:
            raise InputError(f"an objective's `{method}` must return a tensor of one element")
        return value.astype(wide(value.element).name)

    def _rehearse(self, network: Network) -> object:
        """Whatever else a run keeps on the device for this objective, once it has done all that takes memory."""
        return None


class _NextToken(Objective):
    """The head's own loss, which a model of one's own may have replaced. It needs no columns."""

    def _inputs(self, batch: Batch, dtype: DType) -> Inputs:
        return Inputs(batch.count)

    def _forward(self, network: Network, tokens: Tokens, names: Sequence[str], *arrays: Array) -> Outcome:
        return Outcome(network.forward(tokens)[1])

    def __reduce_ex__(self, protocol: Any) -> str:
        return "NEXT_TOKEN"


class _CrossEntropy(_NextToken):
    """That of the model's logits, whatever loss its head has."""

    def _forward(self, network: Network, tokens: Tokens, names: Sequence[str], *arrays: Array) -> Outcome:
        return Outcome(network.cross_entropy(network.hidden(tokens), tokens))

    def __reduce_ex__(self, protocol: Any) -> str:
        return "CROSS_ENTROPY"


NEXT_TOKEN, CROSS_ENTROPY = _NextToken(), _CrossEntropy()

GivenObjective = str | os.PathLike[str] | Objective


def checked(objective: Objective | None) -> Objective:
    if objective is None:
        return NEXT_TOKEN
    checks.instance("the objective", objective, Objective)
    checks.real("an objective's temperature", objective.temperature, above=0)
    if not isinstance(objective.figures, tuple | list):
        raise InputError(f"an objective's `figures` are a tuple of names, not {objective.figures!r}")
    for name in objective.figures:
        if not callable(getattr(objective, name, None)):
            raise InputError(f"the objective has no method for its figure {name!r}")
    return objective


def own_objective(given: GivenObjective) -> tuple[str, str, Callable[[], Objective]]:
    """Its name, which is for people, its hash, and a call that gives it. Only that call runs a file."""
    if isinstance(given, Objective):
        name, source = Function(type(given)).name_and_hash([given])
        settings = {key: value for key, value in vars(given).items() if isinstance(value, int | float | str)}
        return name, digest([source, settings]), partial(checked, given)
    path = checks.path("--objective", given)
    file = read_code(path)
    return path, file.name_and_hash(())[1], partial(_in_file, file)


def _in_file(file: File) -> Objective:
    kinds = [
        kind
        for kind in vars(file.module).values()
        if inspect.isclass(kind) and issubclass(kind, Objective) and kind.__module__ == file.module.__name__
    ]
    if not kinds:
        raise InputError(f"{file.path} defines no subclass of gpudrop.Objective")
    try:
        objective = checked(kinds[-1]())
    except TypeError as error:
        raise InputError(
            f"{file.path}: cannot make a {kinds[-1].__name__} with no arguments: {error}"
        ) from error
    vars(objective)["_file"] = file
    return objective
