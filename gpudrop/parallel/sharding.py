"""What the ranks exchange to make one update: their gradients, the figures that judge it, and the new weights.

Without a cut, each rank has the whole model, computes some lanes, and trains one share of the weights. Lanes are
dealt in rounds, one to each rank. After a round, every rank receives its share of each of those lanes and adds them
in order. They travel while the next round computes.
"""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import FLOAT64, HostArray
from gpudrop.backend.offload.pager import piece_size
from gpudrop.backend.watch import region
from gpudrop.optim.spans import Span, by_parameter, fold
from gpudrop.parallel.links import Link, Parcels, Ranks
from gpudrop.parallel.shares import Named, joined
from gpudrop.training.lanes import Lanes
from gpudrop.training.spec import JobSpec
from gpudrop.training.updater import Group, Team


class Exchange(Lanes):
    """The lanes of a group whose store is shared out. Rank `r` owns `regions[r]`, and this one's is `own`."""

    def __init__(
        self, ranks: Ranks, link: Link, own: Span, regions: Sequence[slice], starts: Sequence[int]
    ) -> None:
        super().__init__()  # with nothing to sum within a microbatch
        self._rank, self._size, self._link = ranks.rank, ranks.size, link
        self._own, self._store, self._regions, self._starts = own, own.store, regions, starts
        self._others = [rank for rank in range(ranks.size) if rank != ranks.rank]
        self._outbox = link.backend.reserve(
            self._store.weights.shape, own.weights.dtype, "gradients", own.store.offload
        )
        self._inboxes = [
            self._outbox[regions[rank]] if rank == ranks.rank else own.buffer("gradients")
            for rank in range(min(ranks.size, len(starts)))
        ]
        self._under_way: tuple[Callable[[], object], list[Array]] | None = None
        self._total = own.buffer("gradients")  # of this rank's share of the lanes so far
        self._sent = self._added = 0  # lanes

    def is_ours(self, done: int) -> bool:
        return (bisect_right(self._starts, done) - 1) % self._size == self._rank

    def after_microbatch(self, done: int) -> None:
        """A lane leaves after its last microbatch, which a graph cannot do."""
        if done in self._starts[:: self._size]:
            self._send_round(done)

    def has_earlier(self, done: int) -> bool:
        return True

    def total(self, done: int) -> None:
        self._send_round(done)
        with region("exchange"):
            self._add_round()
            self._own.add_gradient(self._total)
        self._sent = self._added = 0

    def abandon(self) -> None:
        self._under_way, self._sent, self._added = None, 0, 0
        self._store.gradient.zero(self._store.gradient.whole)

    @region("exchange")
    def share_weights(self) -> None:
        weights = self._store.weights
        self._start(
            weights.on_host,
            [(weights[self._regions[self._rank]], rank) for rank in self._others],
            [(weights[self._regions[rank]], rank) for rank in self._others],
        )()
        self._store.round(range(weights.size))

    @region("exchange")
    def _send_round(self, done: int) -> None:
        """The first few ranks may each have a lane in their gradient, which they send off and zero."""
        lanes = bisect_right(self._starts, done - 1) - self._sent
        if not lanes:
            return
        self._add_round()
        sends = []
        if self._rank < lanes:
            gradient = self._store.gradient
            self._link.backend.copy(gradient.values(gradient.whole), self._outbox)
            gradient.zero(gradient.whole)
            sends = [(self._outbox[self._regions[rank]], rank) for rank in self._others]
        receives = [(self._inboxes[rank], rank) for rank in self._others if rank < lanes]
        self._under_way = self._start(self._outbox.on_host, sends, receives), self._inboxes[:lanes]
        self._sent += lanes

    def _start(self, on_host: bool, sends: Parcels, receives: Parcels) -> Callable[[], object]:
        """A link reaches only the card, so the host's buffers pass through that in pieces, while nothing computes."""
        if not on_host:
            return self._link.start(sends, receives)
        longest = max(region.stop - region.start for region in self._regions)
        size = piece_size(longest)
        for start in range(0, longest, size):
            leaving, coming = (
                [(array[start : start + size], rank) for array, rank in parcels if array.size > start]
                for parcels in (sends, receives)
            )
            read, written = [one for one, _ in leaving], [one for one, _ in coming]
            with self._link.backend.reaching(read, written) as arrays:
                staged = [(array, rank) for array, (_, rank) in zip(arrays, leaving + coming, strict=True)]
                self._link.exchange(staged[: len(leaving)], staged[len(leaving) :])
        return lambda: None

    def _add_round(self) -> None:
        """Wait for the round that is under way, if any, and add this rank's share of its lanes."""
        if self._under_way is not None:
            finish, lanes = self._under_way
            self._under_way = None
            finish()
            for lane in lanes:
                fold(lane, self._total, add=self._added > 0)
                self._added += 1


class _Figures(NamedTuple):
    """What one rank knows of a group."""

    losses: HostArray  # with the objective's figures, for each microbatch, and zero where another rank has it
    squares: Named  # for each chunk of the gradient that it owns
    rates: list[float]


class Pool(Team):
    """The team of one rank: all judge a group by the same figures. With no `exchange` the model is cut."""

    def __init__(self, ranks: Ranks, spec: JobSpec, backend: Backend, exchange: Exchange | None) -> None:
        self._ranks, self._exchange = ranks, exchange
        self._sizes = spec.groups()
        self.everies = list(self._sizes)
        self._losses = {
            every: backend.reserve((every, 1 + len(spec.objective.figures)), FLOAT64) for every in self._sizes
        }
        self._squares = {
            every: backend.reserve((sum(-(-size // ops.CHUNK) for size in sizes.values()),), FLOAT64)
            for every, sizes in self._sizes.items()
        }

    def lanes(self, spans: Sequence[Span], starts: Sequence[int]) -> Lanes:
        return self._exchange or Lanes(spans, starts)

    def note_microbatch(self, group: Group) -> None:
        place = self._losses[group.every][group.microbatches : group.microbatches + 1]
        group.totals.backend.copy(group.totals, place.reshape(place.size))
        group.totals.clear()

    def agree(self, groups: Sequence[Group], rates: Sequence[list[float]], flag: Array) -> list[float]:
        ours = [self._figures(group, its) for group, its in zip(groups, rates, strict=True)]
        counted = " and ".join(f"{group.microbatches} of {group.every}" for group in groups)
        said = self._ranks.meet(f"an update after step {counted}", (ours, flag.read().any()))
        flag.write(np.array([any(raised for _, raised in said)], FLOAT64))
        return [
            self._pool(group, [figures[index] for figures, _ in said]) for index, group in enumerate(groups)
        ]

    def squares(self, group: Group) -> Array:
        return self._squares[group.every]

    def share_weights(self) -> None:
        if self._exchange is not None:
            self._exchange.share_weights()

    def _figures(self, group: Group, rates: list[float]) -> _Figures:
        squares = by_parameter(group.spans, group.squares().read()) if group.spans else {}
        return _Figures(self._losses[group.every][: group.microbatches].read(), squares, rates)

    def _pool(self, group: Group, figures: Sequence[_Figures]) -> float:
        losses = np.sum([one.losses for one in figures], axis=0)
        with np.errstate(all="ignore"):
            *_, totals = itertools.accumulate(losses)  # one by one, as a single process adds them
        group.totals.write(totals)
        by_name = joined(self._sizes[group.every], [one.squares for one in figures])
        squares = np.concatenate([*by_name.values(), []])
        self._squares[group.every][: squares.size].write(squares)
        return next((rate for one in figures for rate in one.rates), 0.0)  # a dry rank may hear of none
