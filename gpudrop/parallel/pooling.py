"""Closing a group whose parameters lie on several ranks: all judge it by the same figures, in the same order."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import FLOAT64, HostArray
from gpudrop.optim.spans import Span, by_parameter
from gpudrop.parallel.links.base import Ranks
from gpudrop.parallel.sharding import Exchange
from gpudrop.parallel.shares import Named, joined
from gpudrop.training.lanes import Lanes, LocalLanes
from gpudrop.training.spec import JobSpec
from gpudrop.training.updater import Group


class Figures(NamedTuple):
    """What one rank knows of a group."""

    losses: HostArray  # for each step, and zero where another rank has it
    squares: Named  # for each chunk of the gradient that it owns
    rates: list[float]


class Pool:
    """The `Team` of one rank. With an `exchange` all ranks hold the whole model; with none it is cut."""

    def __init__(self, ranks: Ranks, spec: JobSpec, backend: Backend, exchange: Exchange | None) -> None:
        self._ranks, self._exchange, self._sizes = ranks, exchange, spec.groups()
        self.everies = list(self._sizes)
        self._losses = {every: backend.reserve((every,), FLOAT64) for every in self._sizes}
        self._squares = {
            every: backend.reserve((sum(-(-size // ops.CHUNK) for size in sizes.values()),), FLOAT64)
            for every, sizes in self._sizes.items()
        }

    def lanes(self, spans: Sequence[Span], starts: Sequence[int]) -> Lanes:
        return self._exchange or LocalLanes(spans, starts)

    def note_step(self, group: Group) -> None:
        group.loss_total.backend.copy(
            group.loss_total, self._losses[group.every][group.steps : group.steps + 1]
        )
        group.loss_total.clear()

    def agree(self, groups: Sequence[Group], rates: Sequence[list[float]], flag: Array) -> list[float]:
        ours = (
            [self._figures(group, its) for group, its in zip(groups, rates, strict=True)],
            flag.read().any(),
        )
        counted = " and ".join(f"{group.steps} of {group.every}" for group in groups)
        said = self._ranks.meet(f"an update after step {counted}", ours)
        flag.write(np.array([any(raised for _, raised in said)], FLOAT64))
        return [
            self._pool(group, [figures[index] for figures, _ in said]) for index, group in enumerate(groups)
        ]

    def squares(self, group: Group) -> Array:
        return self._squares[group.every]

    def share_weights(self) -> None:
        if self._exchange is not None:
            self._exchange.share_weights()

    def _figures(self, group: Group, rates: list[float]) -> Figures:
        squares = by_parameter(group.spans, group.squares().read()) if group.spans else {}
        return Figures(self._losses[group.every][: group.steps].read(), squares, rates)

    def _pool(self, group: Group, figures: Sequence[Figures]) -> float:
        losses = np.sum([one.losses for one in figures], axis=0)
        *_, total = itertools.accumulate(losses.tolist())  # one by one, as a single process adds them
        group.loss_total.write(np.array([total]))
        squares = np.concatenate(
            [*joined(self._sizes[group.every], [one.squares for one in figures]).values(), []]
        )
        self._squares[group.every][: squares.size].write(squares)
        return next((rate for one in figures for rate in one.rates), 0.0)  # a dry rank may hear of none
