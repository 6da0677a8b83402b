"""Data parallelism. Each rank has the whole model, computes some lanes, and trains one share of the weights.

Lanes are dealt in rounds, one to each rank. After a round, every rank receives its share of each of those lanes and
adds them in order. They travel while the next round computes.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from gpudrop.backend.array import Array
from gpudrop.backend.offload.pieces import piece_size
from gpudrop.backend.watch import region
from gpudrop.optim.spans import Span, fold
from gpudrop.parallel.links.base import Link, Parcels, Ranks


class Exchange:
    """The `Lanes` of a group whose store is shared out. Rank `r` owns `regions[r]`, and this one's is `own`."""

    def __init__(
        self, ranks: Ranks, link: Link, own: Span, regions: Sequence[slice], starts: Sequence[int]
    ) -> None:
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

    def is_ours(self, steps: int) -> bool:
        return (bisect_right(self._starts, steps) - 1) % self._size == self._rank

    def phase(self, steps: int) -> None:
        """`end_step` launches nothing."""

    def end_step(self, steps: int) -> None:
        """A lane leaves after its last step, which a graph cannot do."""

    def after_step(self, steps: int) -> None:
        if steps in self._starts[:: self._size]:
            self._send_round(steps)

    def has_earlier(self, steps: int) -> bool:
        return True

    def total(self, steps: int) -> None:
        self._send_round(steps)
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
    def _send_round(self, steps: int) -> None:
        """The first few ranks may each have a lane in their gradient, which they send off and zero."""
        lanes, sends, gradient = bisect_right(self._starts, steps - 1) - self._sent, [], self._store.gradient
        if not lanes:
            return
        self._add_round()
        if self._rank < lanes:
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
        for start in range(0, longest, step := piece_size(longest)):
            leaving, coming = (
                [(array[start : start + step], rank) for array, rank in parcels if array.size > start]
                for parcels in (sends, receives)
            )
            with self._link.backend.reaching(
                [one for one, _ in leaving], [one for one, _ in coming]
            ) as arrays:
                staged = [(array, rank) for array, (_, rank) in zip(arrays, leaving + coming, strict=True)]
                self._link.exchange(staged[: len(leaving)], staged[len(leaving) :])
        return lambda: None

    def _add_round(self) -> None:
        """Wait for the round that is under way, if any, and add this rank's share of its lanes."""
        if self._under_way is not None:
            (finish, lanes), self._under_way = self._under_way, None
            finish()
            for lane in lanes:
                fold(lane, self._total, add=self._added > 0)
                self._added += 1
