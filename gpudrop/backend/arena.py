"""One reservation that holds every temporary of a call."""

from typing import Any

from gpudrop.backend.base import Backend, Scratch
from gpudrop.backend.rehearsal import NOTHING, Need


class Arena:
    """Scratch memory that training, evaluation and sampling share, because nothing in it outlives a call."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.largest = NOTHING
        self.generation = 0  # rises whenever the memory moves, which ends every graph that points into it
        self._memory: Any = None

    def make_room(self, need: Need) -> None:
        if need.nbytes > self.largest.nbytes:
            self._memory, self.largest = None, NOTHING  # the old and the new never exist at once
            self.generation += 1
            self._memory = self.backend.allocate(need.nbytes, pooled=False)
            self.largest = need

    def scratch(self) -> Scratch:
        """The whole arena, empty, for one call."""
        return Scratch(self._memory, self.largest.nbytes)
