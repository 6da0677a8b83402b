"""The recipe: all that defines a run's bits, with every choice made. It is the one form in which a run is stored.

A field that is added later needs a default, which says what earlier runs did.
"""

from dataclasses import replace
from typing import Annotated, TypeVar

import msgspec

from gpudrop.backend.card import Card
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json, Strict
from gpudrop.data.order import Place
from gpudrop.data.read.records import Fields
from gpudrop.data.splits import DataRecipe
from gpudrop.dropout.policy import DropoutRecipe, Policy
from gpudrop.model.architecture import Architecture, ModelRecipe
from gpudrop.optim.recipe import OptimizerMaker, OptimizerRecipe, ScheduleRecipe
from gpudrop.training.dpo import DPO
from gpudrop.training.grpo import GRPO
from gpudrop.training.objective import NEXT_TOKEN, GivenObjective, Objective, own_objective
from gpudrop.training.spec import JobSpec

Value = TypeVar("Value")

# Where a thing lay, what it was called and how it was read. Its hash says what it is.
_NO_FACTS = {
    "model.code.name",
    "objective.name",
    "objective.reward",
    "model.base.address",
    "model.adaptation.base.address",
    "data.reading",
    # And how it was parted, which the hashes of the splits cover too.
    "data.counts",
    "data.cuts",
    "data.held_out",
    "parent.address",
}


class Batching(Strict, frozen=True, kw_only=True):
    """An update has `every` microbatches of `batch` rows, which are summed in so many `lanes`."""

    batch: int
    every: int
    lanes: int


class ObjectiveRecipe(Strict, frozen=True, kw_only=True):
    """With no `kind`, the data's targets are learned, and it has no pairs to choose from.

    One of the user's is of the kind "own", and has a `hash`. Its `name` is for people, and nothing runs it by that.
    """

    kind: str | None = None
    name: str | None = None
    hash: str | None = None
    beta: float | None = None
    sft_weight: float | None = None
    reward: str | None = (
        None  # a name too. Its hash is in the environment, as a reward may have to be mended.
    )
    generations: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    decoding_rows: Annotated[int, msgspec.Meta(ge=1, le=2**12)] | None = None

    @property
    def reading(self) -> str | None:
        """What the reader of records has to know of it."""
        if self.kind in ("sft", "grpo"):
            return self.kind
        return None

    def objective(self, given: GivenObjective | None, holder: object) -> Objective:
        """What is `given` must be what the `holder`, a run, was made with."""
        if self.kind == "own":
            return self._own(given, holder)
        if given is not None:
            raise InputError(
                "--objective is fixed when a run starts; "
                "to change it from here on, use `train --from` in place of `resume`"
            )
        if self.kind == "dpo":
            return DPO(self._needed(self.beta), self._needed(self.sft_weight))
        if self.kind == "grpo":
            generations, most, rows = map(
                self._needed, (self.generations, self.max_tokens, self.decoding_rows)
            )
            return GRPO(generations, most, rows, self._needed(self.temperature))
        return NEXT_TOKEN

    def _needed(self, value: Value | None) -> Value:
        if value is None:
            raise InputError(f"the record of the run is damaged: it lacks a setting of {self.kind}")
        return value

    def _own(self, given: GivenObjective | None, holder: object) -> Objective:
        if given is None:
            raise InputError(
                f"{holder} was trained with the objective in {self.name}, and gpudrop runs no code unless it is "
                "given; if you trust it, give that with --objective"
            )
        name, hashed, make = own_objective(given)
        if hashed != self.hash:
            raise InputError(f"{name} is not the objective that {holder} was trained with, or it has changed")
        return make()


class Parent(Strict, frozen=True, kw_only=True):
    """The run that a branch goes on from, and a hash of the `snapshot` that it took."""

    address: str
    identity: str
    snapshot: str
    start: Place
    same_validation: bool  # whether their validation losses compare


class Recipe(Strict, frozen=True, kw_only=True):
    seed: int
    model: ModelRecipe
    data: DataRecipe
    objective: ObjectiveRecipe = ObjectiveRecipe()
    batching: Batching
    optimizer: OptimizerRecipe
    schedule: ScheduleRecipe
    dropout: DropoutRecipe
    parent: Parent | None = None

    @property
    def start(self) -> Place:
        """Where the run's own updates begin."""
        if self.parent is None:
            return Place()
        return self.parent.start

    @property
    def fields(self) -> Fields:
        """How its records are read."""
        data = self.data
        ignore = tuple(data.ignore or ())
        return Fields(
            data.text_field, data.prompt_field, data.completion_field, ignore, self.objective.reading
        )

    def at(self, place: str) -> object:
        """The value at a place such as "schedule.lr". None if a part on the way is."""
        found: object = self
        for name in place.split("."):
            if found is not None:
                found = getattr(found, name)
        return found

    def facts(self) -> dict[str, object]:
        """Each value by its place. Two recipes with the same facts give the same bits."""
        return _by_place(msgspec.to_builtins(self), "")

    def spec(self, model: Architecture, card: Card | None, identity: str, objective: Objective) -> JobSpec:
        spec = job_spec(
            model,
            card,
            self.model.dtype,
            self.optimizer,
            self.dropout.policy(self.seed),
            self.batching,
            objective,
        )
        return replace(
            spec, schedule=self.schedule.schedule(), run=identity, data=self.data.training.identity
        )


def job_spec(
    model: Architecture,
    card: Card | None,
    dtype: str,
    optimizer: OptimizerRecipe,
    dropout: Policy,
    batching: Batching,
    objective: Objective,
) -> JobSpec:
    """From the parts of a recipe that decide its memory, none of which needs the data to be read."""
    vectors = frozenset(name for name, weight in model.weights.items() if weight.role == "vector")
    return JobSpec(
        model=model,
        card=card,
        dtype=dtype,
        optimizer=OptimizerMaker(optimizer, vectors),
        uses_muon=optimizer.kind == "muon",
        clip=optimizer.clip,
        dropout=dropout,
        objective=objective,
        samples=objective.generations if isinstance(objective, GRPO) else 1,
        batch=batching.batch,
        every=batching.every,
        lanes=batching.lanes,
    )


def _by_place(part: Json, prefix: str) -> dict[str, object]:
    facts: dict[str, object] = {}
    for name, value in part.items():
        if isinstance(value, dict):
            facts |= _by_place(value, f"{prefix}{name}.")
        elif value is not None and prefix + name not in _NO_FACTS:
            facts[prefix + name] = value
    return facts
