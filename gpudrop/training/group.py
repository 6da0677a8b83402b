"""A group of steps on its way to one update, for the optimizers that share an `every`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpudrop.backend.array import Array
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.optim.clipping import squares_of
from gpudrop.optim.optimizers import Optimizer
from gpudrop.optim.schedule import ScalingSchedule, Schedule, rate_at
from gpudrop.optim.spans import Span
from gpudrop.training.lanes import Lanes

STATS = 4  # a group's float64 stats on the device: its summed loss, then the verdict of `ops.clip_factor`

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """An optimizer with an `every` or a schedule of its own, in place of the trainer's."""

    optimizer: Optimizer
    every: int | None = None
    schedule: Schedule | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise InputError(f"expected an optimizer, such as gpudrop.AdamW, not {self.optimizer!r}")
        if self.every is not None:
            checks.whole("every", self.every)
        if self.schedule is not None and not callable(self.schedule):
            raise InputError(f"a schedule is a function of the update's number, not {self.schedule!r}")


def scheduled(parts: Sequence[Part], schedule: Schedule | None) -> list[Part]:
    """Those with no schedule of their own take the trainer's."""
    rates = dict.fromkeys(part.optimizer.lr for part in parts if part.schedule is None)
    if len(rates) > 1 and schedule is not None and not isinstance(schedule, ScalingSchedule):
        _log.warning(
            "the schedule gives every optimizer the same rate, in place of their own (%s); to scale those, "
            "give gpudrop.ScalingSchedule one whose peak is 1",
            ", ".join(f"{rate:g}" for rate in rates),
        )
    return [replace(part, schedule=part.schedule or schedule) for part in parts]


@dataclass(frozen=True)
class Update:
    """One closed group. `loss` is the mean over its `count` of targets; `grad_norm` is taken before clipping.

    A `skipped` update changed no weight: it had no targets, or it overflowed in float16, and then its norm or
    its loss is not finite. `every` tells the parts of a trainer apart.
    """

    step: int
    loss: float
    grad_norm: float
    lr: float
    count: int
    skipped: bool
    every: int


class Group:
    """`spans` are those of the `parts`, in parameter order. A rank may have none, and then only counts the steps."""

    def __init__(
        self, parts: Sequence[Part], spans: Sequence[Span], every: int, lanes: Lanes, stats: Array
    ) -> None:
        self.parts, self.spans, self.every, self.lanes = parts, spans, every, lanes
        self.loss_total, self.verdict = stats[:1], stats[1:]
        self.updates = 0
        self.steps = self.count = 0  # of the open group

    def count_step(self, targets: int) -> None:
        self.steps += 1
        self.count += targets
        self.lanes.after_step(self.steps)

    def rates(self) -> list[float]:
        return [rate_at(self.updates + 1, part.schedule, part.optimizer.lr) for part in self.parts]

    def squares(self) -> Array:
        """Add up the lanes, and give the sum of squares of each chunk of the gradient."""
        self.lanes.total(self.steps)
        return squares_of(self.spans)

    def launch(self, settings: Iterator[Array], flag: Array, sums: Mapping[Span, Array]) -> None:
        """Takes one of the `settings` for each part."""
        for part, prepared in zip(self.parts, settings, strict=False):
            if self.count:
                part.optimizer.launch(prepared, self.verdict, flag, sums)
            part.optimizer.zero_grad()

    def close(self, stats: Sequence[float], rate: float, *, overflowed: bool) -> Update:
        loss_total, norm, _, _ = stats
        skipped = overflowed or not self.count
        if not skipped:
            for part in self.parts:
                part.optimizer.advance()
        self.updates += 1
        update = Update(
            self.updates, loss_total / max(self.count, 1), norm, rate, self.count, skipped, self.every
        )
        self.steps = self.count = 0
        self.loss_total.clear()
        return update

    def abandon(self) -> None:
        for part in self.parts:
            part.optimizer.zero_grad()
        self.lanes.abandon()
        self.loss_total.clear()
        self.steps = self.count = 0
