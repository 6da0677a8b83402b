"""The live graphs of one device. A card gives memory to each kernel in them, which no plan counts.

So their kernels are bounded, and they are the first thing to go when memory runs out. A graph changes only the speed.
"""

import logging
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet

from gpudrop.base.errors import DeviceError

# Work takes the room of a graph only after so many runs in which that graph had none. A run that cycles through more
# work than there is room for thus keeps the graphs that it has, and runs the rest eagerly.
RUNS_TO_DISPLACE = 8

_log = logging.getLogger(__name__)


class NoGraphError(DeviceError):
    """The device failed to make a graph, or had no memory to start a new one. None of its work has run."""


@dataclass(eq=False)
class Graph:
    """Products and copies count among its `kernels`. `last_run` is by the clock of `Graphs`."""

    launch: Callable[[], None]
    kernels: int
    last_run: int = 0


Shelf = dict[Hashable, Graph]  # the graphs of one program, by the states that they start from


class Holder(Protocol):
    """An arena, whose graphs go when it does."""

    graphs: WeakKeyDictionary[object, Shelf]
    takes_graphs: bool


class Graphs:
    """With no `most_kernels` there is no bound. `wait` waits for the device, which frees no graph that is running."""

    def __init__(self, most_kernels: int | None = None, wait: Callable[[], None] = lambda: None) -> None:
        self.most_kernels, self._wait = most_kernels, wait
        self.holders: WeakSet[Holder] = WeakSet()
        self._clock = 0

    @property
    def kernels(self) -> int:
        return sum(graph.kernels for graph, _, _ in self._live())

    def tick(self) -> int:
        """A time for one run of a program."""
        self._clock += 1
        return self._clock

    def make_room(self, kernels: int, idle_since: int) -> bool:
        """Whether a new graph fits. Those that have not run since that time give way, if that is enough."""
        if self.most_kernels is None:
            return True
        excess = self.kernels + kernels - self.most_kernels
        leaving = []
        for graph, shelf, states in sorted(self._live(), key=lambda place: place[0].last_run):
            if excess > 0 and graph.last_run < idle_since:
                leaving.append((shelf, states))
                excess -= graph.kernels
        if excess > 0:
            return False
        if leaving:
            self._wait()
        for shelf, states in leaving:
            del shelf[states]
        return True

    def drop(self) -> None:
        self._wait()
        for holder in list(self.holders):
            holder.graphs.clear()

    def give_up(self, cause: str) -> None:
        """Free them all. The models that are on the device now make no more."""
        self.drop()
        for holder in list(self.holders):
            holder.takes_graphs = False
        _log.warning(
            "going on without graphs, which is slower and gives identical results, because %s", cause
        )

    def _live(self) -> Iterator[tuple[Graph, Shelf, Hashable]]:
        for holder in list(self.holders):
            for shelf in list(holder.graphs.values()):
                for states, graph in list(shelf.items()):
                    yield graph, shelf, states
