"""The recipe: all that defines a run's bits, with every choice made. It is the one form in which a run is stored.

A field that is added later needs a default, which says what earlier runs did.
"""

from dataclasses import replace

import msgspec

from gpudrop.backend.card import Card
from gpudrop.base.records import Json, Strict
from gpudrop.data.order import Place
from gpudrop.data.read.records import Fields
from gpudrop.data.splits import DataRecipe
from gpudrop.dropout.policy import DropoutRecipe, Policy
from gpudrop.model.architecture import Architecture, ModelRecipe
from gpudrop.optim.recipe import OptimizerMaker, OptimizerRecipe, ScheduleRecipe
from gpudrop.training.spec import JobSpec

# Where a thing lay, what it was called and how it was read. Its hash says what it is.
_NO_FACTS = {
    "model.code.name",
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
    """What is made of the data. With no `kind`, its targets are learned, and it has no pairs to choose from."""

    kind: str | None = None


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
        return Fields(data.text_field, data.prompt_field, data.completion_field, ignore, self.objective.kind)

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

    def spec(self, model: Architecture, card: Card | None, identity: str) -> JobSpec:
        spec = job_spec(
            model, card, self.model.dtype, self.optimizer, self.dropout.policy(self.seed), self.batching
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
