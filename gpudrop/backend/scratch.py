"""The memory of one call in an arena."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from gpudrop.backend.allocator import ALIGNMENT, Lease, OffsetAllocator
from gpudrop.backend.array import HostMemory
from gpudrop.backend.offload.pager import Pager, Tracer
from gpudrop.base.errors import StateError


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
