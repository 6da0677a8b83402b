"""When the host's arrays are on the card, worked out from the ops that a dry run saw using them.

The ops are cut into stages. While one stage computes, the arrays of the next arrive and those of the last leave.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpudrop.backend.array import Array, HostMemory
from gpudrop.backend.ranges import Ranges, covers, union

# What a stage has used leaves during the next, and may set out again in the one after, to arrive for the third.
_ROUND_TRIP = 3
_SLIGHT = 1 / 16  # of the usual stage's bytes


class Use(NamedTuple):
    """Some bytes of the host's, and what an op does with them. One that does neither takes them where they lie."""

    memory: HostMemory
    span: range
    reads: bool
    writes: bool

    @classmethod
    def of(cls, array: Array, *, reads: bool = False, writes: bool = False) -> "Use":
        return cls(array.memory, range(array.offset, array.offset + array.nbytes), reads, writes)

    @property
    def moves(self) -> bool:
        return (self.reads or self.writes) and bool(self.span)


Uses = tuple[Use, ...]  # of one op


@dataclass(eq=False)
class Visit:
    """Some bytes of the host's that are on the card from the `first` stage to the `last`."""

    memory: HostMemory
    span: range
    first: int
    last: int
    uploads: bool = False  # or else all that is read of them has been written on the card
    written: Ranges = ()

    def holds(self, use: Use) -> bool:
        return (
            use.memory is self.memory
            and self.span.start <= use.span.start
            and use.span.stop <= self.span.stop
        )

    def absorb(self, other: "Visit") -> None:
        (self.span,) = union(self.span, other.span)
        self.first, self.uploads = min(self.first, other.first), self.uploads or other.uploads
        self.written = union(*self.written, *other.written)


class Schedule:
    """Each of the `units` is ops that share a stage if they can, such as those of a block.

    No byte has two visits that are closer than a round trip, so the card never holds two copies of it.
    """

    def __init__(self, units: Sequence[Sequence[Uses]] = ()) -> None:
        self.ops: list[tuple[int, Uses]] = []  # each with its stage
        self._visits: dict[HostMemory, list[Visit]] = defaultdict(list)  # in the order of their last stages
        idle = 0
        for stage, unit in zip(_stages(units), units, strict=True):
            for uses in unit:
                moving = sorted((use for use in uses if use.moves), key=lambda use: not use.reads)
                idle += self._idle_stages(moving, stage + idle)
                self.ops.append((stage + idle, uses))
                for use in moving:
                    self._add(use, stage + idle)
        self._memories = {use.memory for _, uses in self.ops for use in uses}
        self.arrivals: dict[int, list[Visit]] = defaultdict(list)  # by their first stage
        for visits in self._visits.values():
            for visit in visits:
                self.arrivals[visit.first].append(visit)

    @property
    def is_pinned(self) -> bool:
        return all(memory.is_pinned for memory in self._memories)

    def _idle_stages(self, uses: Sequence[Use], stage: int) -> int:
        """An earlier visit that has only some of what an op needs goes home first.

        If it grew instead, it might meet the next one, and so on until the card held a whole buffer.
        """
        in_the_way = (
            visit.last + _ROUND_TRIP - stage
            for use in uses
            for visit in self._clashing(use.memory, use.span, stage)
            if visit.last < stage and not visit.holds(use)
        )
        return max(in_the_way, default=0)

    def _add(self, use: Use, stage: int) -> None:
        visits, visit = self._visits[use.memory], Visit(use.memory, use.span, stage, stage)
        while others := self._clashing(visit.memory, visit.span, visit.first):
            for other in others:
                del visits[-1 - operator.indexOf(reversed(visits), other)]  # it is among the last
                visit.absorb(other)
        visit.uploads |= use.reads and not covers(visit.written, use.span)
        if use.writes:
            visit.written = union(*visit.written, use.span)
        visits.append(visit)

    def _clashing(self, memory: HostMemory, span: range, first: int) -> list[Visit]:
        """The visits to any of these bytes that are not home in time for a stage."""
        found = []
        for visit in reversed(self._visits[memory]):
            if visit.last + _ROUND_TRIP <= first:
                break
            if visit.span.start < span.stop and span.start < visit.span.stop:
                found.append(visit)
        return found


def _stages(units: Sequence[Sequence[Uses]]) -> list[int]:
    """A unit that adds little, such as a lone norm, joins the stage before it, as no transfer could hide behind it."""
    sizes = [{use[:2]: len(use.span) for uses in unit for use in uses if use.moves} for unit in units]
    slight = _SLIGHT * sum(sum(size.values()) for size in sizes) / max(len(units), 1)
    stages: list[int] = []
    held: set[object] = set()
    spare = 0.0
    for size in sizes:
        spare -= sum(nbytes for place, nbytes in size.items() if place not in held)
        if spare < 0 or not stages:
            stages.append(stages[-1] + 1 if stages else 0)
            held, spare = set(size), slight
        else:
            stages.append(stages[-1])
            held.update(size)
    return stages
