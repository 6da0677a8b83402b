"""One reservation that holds every temporary of a call."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from gpudrop.backend.array import HostMemory
from gpudrop.backend.base import Backend
from gpudrop.backend.dry_run import NOTHING, Need
from gpudrop.backend.graphs import Shelf
from gpudrop.backend.scratch import Scratch


class Arena:
    """Scratch memory that training, evaluation and sampling share, because nothing in it outlives a call."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.largest = NOTHING
        # They point into the memory, so they go when it moves.
        self.graphs: WeakKeyDictionary[object, Shelf] = WeakKeyDictionary()
        self.takes_graphs = True  # until the device fails at one, or needs their memory
        self.constants: dict[Hashable, Any] = {}
        self.has_warned = False  # that its model cannot be captured
        self.host = HostMemory("inputs")
        self._memory: Any = None
        backend.graphs.holders.add(self)

    def make_room(self, need: Need) -> None:
        if need.nbytes > self.largest.nbytes:
            self._memory, self.largest = None, NOTHING  # the old and the new never exist at once
            self.graphs.clear()
            self._memory = self.backend.allocate(need.nbytes, pooled=False)
            self.largest = need
        if need.set_aside > self.host.nbytes:
            self.graphs.clear()
            self.backend.allocate_on_host(self.host, need.set_aside)

    def scratch(self) -> Scratch:
        """The whole arena, empty, for one call."""
        return Scratch(self._memory, self.largest.nbytes, constants=self.constants, host=self.host)
