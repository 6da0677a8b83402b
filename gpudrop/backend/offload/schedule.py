"""When the host's arrays are on the card, worked out from the ops that a dry run saw using them.

The ops are cut into stages. While one stage computes, the arrays of the next arrive and those of the last leave.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpudrop.backend.array import Array, HostMemory
from gpudrop.backend.ranges import Ranges, covers, union

# What left after one stage is home after the next, and only then may it set out again, for the stage after that.
_ROUND_TRIP = 2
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
            use.memory is self.memory and self.span.start <= use.span.start < use.span.stop <= self.span.stop
        )

    def overlaps(self, other: "Visit") -> bool:
        return (
            other.memory is self.memory
            and other.span.start < self.span.stop
            and self.span.start < other.span.stop
        )

    def absorb(self, other: "Visit") -> None:
        (self.span,) = union(self.span, other.span)
        self.first, self.uploads = min(self.first, other.first), self.uploads or other.uploads
        self.written = union(*self.written, *other.written)


class Schedule:
    """Each of the `units` is ops that must share a stage, such as those of a block."""

    def __init__(self, units: Sequence[Sequence[Uses]] = ()) -> None:
        self.ops = [(stage, uses) for stage, unit in zip(_stages(units), units, strict=True) for uses in unit]
        self.memories = {use.memory for _, uses in self.ops for use in uses}
        self.arrivals: dict[int, list[Visit]] = {}  # by their first stage
        for visit in _visits(self.ops):
            self.arrivals.setdefault(visit.first, []).append(visit)

    @property
    def is_pinned(self) -> bool:
        return all(memory.is_pinned for memory in self.memories)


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


def _visits(ops: Sequence[tuple[int, Uses]]) -> list[Visit]:
    """No byte has two visits that are closer than a round trip, so the card never holds two copies of it."""
    visits: list[Visit] = []  # in the order of their last stages
    for stage, uses in ops:
        for use in sorted((use for use in uses if use.moves), key=lambda use: not use.reads):
            visit = Visit(use.memory, use.span, stage, stage)
            while (index := _clash(visits, visit)) is not None:
                visit.absorb(visits.pop(index))
            visit.uploads |= use.reads and not covers(visit.written, use.span)
            if use.writes:
                visit.written = union(*visit.written, use.span)
            visits.append(visit)
    return visits


def _clash(visits: Sequence[Visit], visit: Visit) -> int | None:
    for index in reversed(range(len(visits))):
        if visits[index].last < visit.first - _ROUND_TRIP:
            break
        if visits[index].overlaps(visit):
            return index
    return None
