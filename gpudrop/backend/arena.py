"""One reservation that holds every temporary of a call, sized by rehearsing the call."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gpudrop.backend.base import Backend, Scratch

Result = TypeVar("Result")


class Arena:
    """Scratch memory for work whose allocations depend on shapes alone.

    Nothing that the work allocates may be used after the call.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.capacity = 0
        self._memory: Any = None
        self._needs: dict[Hashable, int] = {}

    def run(self, kind: Hashable, work: Callable[[], Result], rehearsal: Callable[[], object]) -> Result:
        """Call `work` in the arena. A new `kind` of work is first measured by running `rehearsal` dry."""
        if kind not in self._needs:
            self._needs[kind] = measure(self.backend, rehearsal)
        if self._needs[kind] > self.capacity:
            self._memory, self.capacity = None, 0  # the old and the new never exist at once
            self._memory = self.backend.allocate(self._needs[kind], pooled=False)
            self.capacity = self._needs[kind]
        with self.backend.using(Scratch(self._memory, self.capacity)):
            return work()


def measure(backend: Backend, work: Callable[[], object]) -> int:
    """The bytes of scratch that `work` takes. Nothing is allocated, computed or written."""
    scratch = Scratch(memory=None, capacity=None)
    with backend.using(scratch):
        work()
    return scratch.allocator.peak
