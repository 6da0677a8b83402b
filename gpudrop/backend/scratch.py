"""The memory of one call in an arena, and the places of its buffers."""

import weakref
from bisect import bisect
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from gpudrop.backend.array import ALIGNMENT, HostMemory
from gpudrop.backend.offload.pager import Pager, Tracer
from gpudrop.base.errors import StateError


@dataclass(eq=False)
class Lease:
    """A range of offsets, which is free again when the last array that views it goes."""

    start: int
    end: int


class OffsetAllocator:
    """Places buffers at offsets: the best fit among the holes, else on top.

    The same requests always get the same places. It owns no memory, so a dry run can use it too.
    """

    def __init__(self) -> None:
        self.peak = 0
        self._top = 0
        self._holes: list[tuple[int, int]] = []  # (start, end) below the top: sorted, never touching
        self._out: dict[weakref.ref[Lease], tuple[int, int]] = {}
        self._dropped: list[weakref.ref[Lease]] = []

    def collect(self) -> None:
        while self._dropped:
            self.give_back(*self._out.pop(self._dropped.pop()))

    def take(self, nbytes: int) -> Lease:
        self.collect()
        size = -(-max(nbytes, 1) // ALIGNMENT) * ALIGNMENT
        fits = [(end - start, index) for index, (start, end) in enumerate(self._holes) if end - start >= size]
        if fits:
            _, index = min(fits)
            start, end = self._holes[index]
            self._holes[index : index + 1] = [(start + size, end)] if start + size < end else []
        else:
            start = self._top
            self._top += size
            self.peak = max(self.peak, self._top)
        lease = Lease(start, start + size)
        # No Python runs when a lease goes: a Ctrl-C that landed in a finalizer would be lost, and the range too.
        self._out[weakref.ref(lease, self._dropped.append)] = lease.start, lease.end
        return lease

    def give_back(self, start: int, end: int) -> None:
        index = bisect(self._holes, (start, end))
        if index < len(self._holes) and self._holes[index][0] == end:
            _, end = self._holes.pop(index)
        if index > 0 and self._holes[index - 1][1] == start:
            index -= 1
            start, _ = self._holes.pop(index)
        if end == self._top:
            self._top = start
        else:
            self._holes.insert(index, (start, end))


class UncapturableError(BaseException):
    """Ends a capture. It passes through a model's own code, which must not catch it."""


@dataclass
class Scratch:
    """Where new arrays go. With no capacity, the call is a dry run.

    `constants` are the arrays that the call uploads, by their values. An `obstacle` is what it did that no graph can.
    """

    memory: Any
    capacity: int | None
    allocator: OffsetAllocator = field(default_factory=OffsetAllocator)
    constants: dict[Hashable, Any] = field(default_factory=dict)
    obstacle: str | None = None
    capturing: bool = False
    host: HostMemory | None = None  # for what the call sets aside
    set_aside: int = 0  # bytes
    pager: Pager | Tracer | None = None

    def take(self, nbytes: int) -> Lease | None:
        """None if there is no room, for a call that looks at values and so may take more than its dry run did."""
        lease = self.allocator.take(nbytes)
        if self.capacity is None or lease.end <= self.capacity:
            return lease
        if self.obstacle is None:
            raise StateError("a call took more memory than its dry run: it depends on more than shapes")
        return None

    def take_on_host(self, nbytes: int) -> int | None:
        """An offset in `host`. Nothing is given back, since backward begins with all that forward set aside."""
        start, end = self.set_aside, self.set_aside + -(-nbytes // ALIGNMENT) * ALIGNMENT
        if self.host is None or (self.capacity is not None and end > self.host.nbytes):
            return None
        self.set_aside = end
        return start

    def obstruct(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason
        if self.capturing:
            raise UncapturableError
