"""The order in which a group's gradients are summed, which is also one that several processes can share.

The steps are cut into lanes. A lane accumulates in place from zero, and the lanes are added in order.
"""

from collections.abc import Hashable, Sequence
from typing import Protocol

from gpudrop.optim.spans import Span, fold

DEFAULT_LANES = 8


def lane_count(every: int, lanes: int | None) -> int:
    return min(every, DEFAULT_LANES if lanes is None else lanes)


def lane_starts(every: int, lanes: int) -> list[int]:
    """The steps that come before each lane."""
    return [every * lane // lanes for lane in range(lanes)]


class Lanes(Protocol):
    """Each method is told the group's `steps` so far."""

    def is_ours(self, steps: int) -> bool:
        """Whether this process computes the next step."""

    def phase(self, steps: int) -> Hashable:
        """All that decides the launches of `end_step`."""

    def end_step(self, steps: int) -> None:
        """The end of the next step's work."""

    def after_step(self, steps: int) -> None:
        """Outside any graph."""

    def has_earlier(self, steps: int) -> bool:
        """Whether `total` has anything to do."""

    def total(self, steps: int) -> None:
        """Leave the sum of all the lanes in the gradient."""

    def abandon(self) -> None: ...


class LocalLanes:
    """All in one process, with a second buffer for the sum of the earlier lanes."""

    def __init__(self, spans: Sequence[Span], starts: Sequence[int]) -> None:
        self._ends = starts[1:]
        self._sums = [(span, span.buffer("gradients")) for span in spans if self._ends]

    def is_ours(self, steps: int) -> bool:
        return True

    def phase(self, steps: int) -> Hashable:
        return self.has_earlier(steps) if steps + 1 in self._ends else None

    def end_step(self, steps: int) -> None:
        for span, earlier in self._sums if steps + 1 in self._ends else ():
            fold(span.gradient, earlier, add=self.has_earlier(steps))
            span.zero_gradient()

    def after_step(self, steps: int) -> None:
        """`end_step` has done it all."""

    def has_earlier(self, steps: int) -> bool:
        return any(end <= steps for end in self._ends)

    def total(self, steps: int) -> None:
        for span, earlier in self._sums if self.has_earlier(steps) else ():
            span.add_gradient(earlier)

    def abandon(self) -> None:
        """The first lane overwrites the sum."""
