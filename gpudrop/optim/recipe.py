"""The optimizer and the schedule of a run, as its recipe holds them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from gpudrop.autograd.parameter import Parameter
from gpudrop.base.errors import InputError
from gpudrop.base.records import Strict
from gpudrop.optim.muon import Muon
from gpudrop.optim.optimizers import AdamW
from gpudrop.optim.schedule import SCHEDULES, WarmupSchedule


class OptimizerRecipe(Strict, frozen=True, kw_only=True):
    """Only Muon has a `momentum`."""

    kind: str
    beta1: float
    beta2: float
    momentum: float | None
    weight_decay: float
    clip: float

    def __post_init__(self) -> None:
        if self.kind == "muon" and self.momentum is None:
            raise InputError("Muon needs a momentum")


@dataclass(frozen=True)
class OptimizerMaker:
    """Unlike a closure it compares by value, so the planner remembers its answers. The schedule sets the rate."""

    recipe: OptimizerRecipe
    no_decay: frozenset[str]

    def __call__(self, parameters: Mapping[str, Parameter]) -> AdamW:
        recipe = self.recipe
        kind = AdamW if recipe.momentum is None else partial(Muon, momentum=recipe.momentum)
        return kind(
            parameters,
            betas=(recipe.beta1, recipe.beta2),
            weight_decay=recipe.weight_decay,
            no_decay=self.no_decay & parameters.keys(),
        )


class ScheduleRecipe(Strict, frozen=True, kw_only=True):
    """The run makes so many `steps`, which are updates."""

    kind: str
    steps: int
    lr: float
    min_lr: float
    warmup: int

    def schedule(self) -> WarmupSchedule:
        return SCHEDULES[self.kind](warmup=self.warmup, total=self.steps, peak=self.lr, floor=self.min_lr)
