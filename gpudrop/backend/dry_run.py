"""Finding out what a call needs by running it dry: nothing is allocated, computed or written."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from gpudrop.backend import watch
from gpudrop.backend.allocator import Lease, OffsetAllocator
from gpudrop.backend.array import HostMemory
from gpudrop.backend.base import Backend
from gpudrop.backend.offload.pager import Pager, Tracer
from gpudrop.backend.scratch import Scratch


class Need(NamedTuple):
    """A call's scratch at its peak: the bytes, where in the call that is, and the live bytes by where they were made.

    `kept` is what a forward made and still held when its backward began.
    An `obstacle` keeps the call from being a graph. `set_aside` is its scratch on the host.
    """

    nbytes: int
    place: watch.Place
    live: Mapping[watch.Place, int]
    kept: int
    obstacle: str | None = None
    set_aside: int = 0


NOTHING = Need(0, (), {}, 0)


def dry_run(
    backend: Backend,
    work: Callable[[], object],
    constants: dict[Hashable, Any] | None = None,
    host: HostMemory | None = None,
    pager: Pager | Tracer | None = None,
) -> Need:
    """What the work uploads is added to the `constants`."""
    census = _Census()
    scratch = Scratch(None, None, census, {} if constants is None else constants, host=host, pager=pager)
    with backend.using(scratch), watch.region("dry run"):
        work()
    return census.need._replace(kept=census.kept or 0, obstacle=scratch.obstacle, set_aside=scratch.set_aside)


class _Census(OffsetAllocator):
    def __init__(self) -> None:
        super().__init__()
        self.need = NOTHING
        self.kept: int | None = None
        self._made_in: dict[int, watch.Place] = {}
        self._live: Counter[watch.Place] = Counter()

    def take(self, nbytes: int) -> Lease:
        place = tuple(name for name in watch.place.get() if name != "dry run")
        self.collect()
        if self.kept is None and "backward" in place:
            self.kept = sum(size for made_in, size in self._live.items() if "forward" in made_in)
        lease = super().take(nbytes)
        self._made_in[lease.start] = place
        self._live[place] += lease.end - lease.start
        if self.peak > self.need.nbytes:
            self.need = Need(self.peak, place, dict(self._live), 0)
        return lease

    def give_back(self, start: int, end: int) -> None:
        super().give_back(start, end)
        self._live[self._made_in.pop(start)] -= end - start
