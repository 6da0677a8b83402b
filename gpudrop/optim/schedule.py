"""Learning-rate schedules: functions of the update's number, which starts at 1."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from gpudrop.base import checks
from gpudrop.base.errors import InputError

Schedule = Callable[[int], float]


@dataclass(frozen=True)
class WarmupSchedule(ABC):
    """A line from 0 to `peak` at step `warmup`. The built-in schedules differ in what follows."""

    warmup: int
    total: int
    peak: float
    floor: float = 0.0

    def __post_init__(self) -> None:
        checks.whole("warmup", self.warmup, least=0, most=checks.whole("total", self.total))
        checks.real("floor", self.floor, least=0, most=checks.real("peak", self.peak, least=0))

    def __call__(self, step: int) -> float:
        if checks.whole("step", step, least=0) <= self.warmup:
            if not self.warmup:
                return float(self.peak)
            return self.peak * (step / self.warmup)
        if step >= self.total:
            return float(self._rate(1))
        return float(self._rate((step - self.warmup) / (self.total - self.warmup)))

    @abstractmethod
    def _rate(self, progress: float) -> float:
        """At this share of the way from `warmup` to `total`."""

    def _falling(self, left: float) -> float:
        if left >= 1:
            return self.peak
        return self.floor + (self.peak - self.floor) * left


class CosineSchedule(WarmupSchedule):
    """After the warm-up, half a cosine to `floor` at step `total` and after."""

    def _rate(self, progress: float) -> float:
        return self.floor + (self.peak - self.floor) * (1 + math.cos(math.pi * progress)) / 2


class LinearSchedule(WarmupSchedule):
    """After the warm-up, a line to `floor` at step `total` and after."""

    def _rate(self, progress: float) -> float:
        return self._falling(1 - progress)


class WSDSchedule(WarmupSchedule):
    """Warm-up, stable, decay: `peak` for four fifths of the steps after the warm-up, then a line to `floor`."""

    def _rate(self, progress: float) -> float:
        return self._falling(5 * (1 - progress))


class ConstantSchedule(WarmupSchedule):
    """After the warm-up, `peak` for ever."""

    def _rate(self, progress: float) -> float:
        return self.peak


SCHEDULES: dict[str, type[WarmupSchedule]] = {
    "cosine": CosineSchedule,
    "linear": LinearSchedule,
    "constant": ConstantSchedule,
    "wsd": WSDSchedule,
}


def cosine_schedule(step: int, warmup: int, total: int, peak: float, floor: float = 0.0) -> float:
    """A line from 0 to `peak` at step `warmup`, then half a cosine to `floor` at step `total` and after."""
    return CosineSchedule(warmup, total, peak, floor)(step)


@dataclass(frozen=True)
class ScalingSchedule:
    """Has a trainer multiply each optimizer's own `lr` by `factor(step)`, where another schedule would replace it."""

    factor: Schedule

    def __post_init__(self) -> None:
        if not callable(self.factor):
            raise InputError(f"a schedule is a function of the update's number, not {self.factor!r}")

    def __call__(self, step: int) -> float:
        return checks.real("a schedule's factor", self.factor(step), least=0)

    @property
    def total(self) -> int | None:
        return getattr(self.factor, "total", None)


def rate_at(update: int, schedule: Schedule | None, own: float) -> float:
    """Of an optimizer whose `own` rate is that."""
    if schedule is None:
        return own
    if isinstance(schedule, ScalingSchedule):
        return own * schedule(update)
    return schedule(update)


def facts_of(schedule: Schedule | None) -> object:
    """What tells it from another. A user's own counts only by its name."""
    if isinstance(schedule, ScalingSchedule):
        return {"scales by": facts_of(schedule.factor)}
    name = getattr(schedule, "__qualname__", type(schedule).__qualname__)
    if isinstance(schedule, WarmupSchedule):
        return {"kind": name} | {field: float(value) for field, value in dataclasses.asdict(schedule).items()}
    return name
