"""Named regions of the work, and ways to look at it as it runs: op by op, and so never as a graph.

Each region and each op is also an NVTX range in the `gpudrop` domain, for Nsight.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

import nvtx

from gpudrop.backend.array import Array
from gpudrop.backend.table import Op
from gpudrop.base import checks

Place = tuple[str, ...]
Observer = Callable[[Op, Mapping[str, Any], Place], None]
Value = TypeVar("Value")

DOMAIN = "gpudrop"


class Timed(NamedTuple):
    op: Op
    place: Place
    milliseconds: Callable[[], float]  # it waits for the device


class Listener(Protocol):
    """It is shown what an update works out on its way, and does not keep."""

    def token_losses(self, losses: Array, places: Array | None) -> None:
        """Of all the batch's tokens, or of those at some `places` in it."""

    def gradients_summed(self, limits: Array) -> None:
        """The gradients of a group are whole. The first of the `limits` is what they will be divided by."""


place: ContextVar[Place] = ContextVar("place", default=())
observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
timer: ContextVar[Callable[[Timed], None] | None] = ContextVar("timer", default=None)


def marked(name: str) -> AbstractContextManager[object]:
    """An NVTX range alone, which is no part of an op's place."""
    profiler_range: AbstractContextManager[object] = nvtx.annotate(name, domain=DOMAIN)
    return profiler_range


@contextmanager
def region(name: str) -> Iterator[None]:
    """Name some work, by `with` or as a decorator. With its backward, it is an NVTX range and a line of a profile."""
    checks.instance("a region's name", name, str)
    with setting(place, (*place.get(), name)), marked(name):
        yield


def watching(watcher: Observer) -> AbstractContextManager[None]:
    """Call `watcher(op, arguments, place)` after each op that really runs, but for those that it runs itself."""
    return setting(observer, watcher)


def is_watched() -> bool:
    return any(one.get() is not None for one in (observer, listener, timer))


@contextmanager
def setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    outer = variable.set(value)
    try:
        yield
    finally:
        variable.reset(outer)
