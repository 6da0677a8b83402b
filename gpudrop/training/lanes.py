"""The order in which a group's gradients are summed, which is also one that several processes can share.

The microbatches are cut into lanes. A lane accumulates in place from zero, and the lanes are added in order.
"""

from collections.abc import Hashable, Sequence

from gpudrop.optim.spans import Span, fold

DEFAULT_LANES = 8


def lane_count(every: int, lanes: int | None) -> int:
    if lanes is None:
        lanes = DEFAULT_LANES
    return min(every, lanes)


def lane_starts(every: int, lanes: int) -> list[int]:
    """How many microbatches come before each lane."""
    return [every * lane // lanes for lane in range(lanes)]


class Lanes:
    """All in one process, with a second buffer for the sum of the earlier lanes. An `Exchange` deals them to ranks.

    Each method is told how many of the group's microbatches are `done`.
    """

    def __init__(self, spans: Sequence[Span] = (), starts: Sequence[int] = ()) -> None:
        self._ends = starts[1:]
        self._sums = [(span, span.buffer("gradients")) for span in spans if self._ends]

    def is_ours(self, done: int) -> bool:
        """Whether this process computes the next microbatch."""
        return True

    def phase(self, done: int) -> Hashable:
        """All that decides the launches of `end_microbatch`."""
        if done + 1 in self._ends:
            return self.has_earlier(done)
        return None

    def end_microbatch(self, done: int) -> None:
        """The end of the next microbatch's work, which may be within its graph."""
        if done + 1 in self._ends:
            for span, earlier in self._sums:
                fold(span.gradient, earlier, add=self.has_earlier(done))
                span.zero_gradient()

    def after_microbatch(self, done: int) -> None:
        """Outside any graph."""

    def has_earlier(self, done: int) -> bool:
        """Whether `total` has anything to do."""
        return any(end <= done for end in self._ends)

    def total(self, done: int) -> None:
        """Leave the sum of all the lanes in the gradient."""
        if self.has_earlier(done):
            for span, earlier in self._sums:
                span.add_gradient(earlier)

    def abandon(self) -> None:
        """Here there is nothing to drop, since the first lane overwrites the sum."""
