"""One reservation that holds every temporary of a call, and the dry run that finds out how large it must be."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from gpudrop.backend import watch
from gpudrop.backend.array import HostMemory
from gpudrop.backend.base import Backend
from gpudrop.backend.graphs import Shelf
from gpudrop.backend.offload.pager import Pager, Tracer
from gpudrop.backend.scratch import Lease, OffsetAllocator, Scratch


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
    """Nothing is allocated, computed or written. What the work uploads is added to the `constants`."""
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
