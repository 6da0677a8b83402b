"""Bringing the host's arrays to the card for the ops that use them, and taking back what those write."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from gpudrop.backend import watch
from gpudrop.backend.array import ALIGNMENT, Array, Owner
from gpudrop.backend.offload.schedule import Schedule, Uses, Visit
from gpudrop.backend.ranges import Ranges, union

BYTE = np.dtype(np.uint8)

_unit: ContextVar[object | None] = ContextVar("unit", default=None)

# In elements. Many pieces, since the first arrives and the last leaves with nothing to hide behind.
_PIECES, _LARGEST, _GRAIN = 32, 2**23, 2**8


@contextmanager
def together() -> Iterator[None]:
    """The ops within share a stage: all that they need of the host's is on the card at once, and comes only once."""
    with watch.setting(_unit, _unit.get() or object()):
        yield


def apart() -> AbstractContextManager[None]:
    """The ops within are a stage of their own, even within `together`, so that a long array may come in pieces."""
    return watch.setting(_unit, object())


class Tracer:
    """Stands in for a pager in the dry run from which its schedule is made."""

    def __init__(self) -> None:
        self.units: list[list[Uses]] = []
        self._unit: object = None

    @contextmanager
    def on_card(self, arrays: Sequence[Array], uses: Uses) -> Iterator[Sequence[Array]]:
        if (unit := _unit.get()) is None or unit is not self._unit:
            self.units.append([])
        self._unit = unit
        self.units[-1].append(uses)
        yield arrays

    def write_back(self) -> None:
        """Nothing has moved."""

    finish = write_back


@dataclass(eq=False)
class _Guest:
    """The card's memory for a visit, and what has been `written` there since it was last sent home."""

    visit: Visit
    array: Array
    written: Ranges = ()

    def on_card(self, span: range) -> Array:
        return self.array.view(span.start - self.visit.span.start, (len(span),))

    def at_home(self, span: range) -> Array:
        return Array(self.array.backend, self.visit.memory, span.start, (len(span),), BYTE)


class Pager:
    """It follows a schedule for as long as the ops do. From then on, each op waits for its own arrays."""

    def __init__(self, backend: Owner, schedule: Schedule) -> None:
        self._backend = backend
        self._follow(schedule)

    @contextmanager
    def on_card(self, arrays: Sequence[Array], uses: Uses) -> Iterator[Sequence[Array]]:
        """Stand-ins for the arrays of one op."""
        stage, expected = next(self._ops, (0, None))
        if uses != expected:
            self.finish()
            self._follow(Schedule([[uses]]))
            stage, _ = next(self._ops)
        while self._stage < stage:
            self._begin_stage()
        if not all(use.moves for use in uses):
            self.write_back()
        guests = [
            next((one for one in self._guests if use.moves and one.visit.holds(use)), None) for use in uses
        ]
        yield [
            array if guest is None else guest.on_card(use.span).view(0, array.shape, array.dtype)
            for array, use, guest in zip(arrays, uses, guests, strict=True)
        ]
        for use, guest in zip(uses, guests, strict=True):
            if guest is not None and use.writes:
                guest.written = union(*guest.written, use.span)

    def write_back(self) -> None:
        """Work that comes after this finds the host's memory up to date."""
        self._send_home(self._guests)
        self._await_departures()

    def finish(self) -> None:
        """Work that comes after this follows every transfer."""
        self.write_back()
        self._await_arrivals()
        self._follow(Schedule())

    def _follow(self, schedule: Schedule) -> None:
        self._ops, self._arrivals = iter(schedule.ops), schedule.arrivals
        self._stage = -2  # so that the first one's arrays are sent for, and then awaited
        self._guests: list[_Guest] = []
        self._leaving: list[_Guest] = []  # whose memory must not be used again until they are home
        self._await_arrivals = self._await_departures = self._backend.transfer([])

    @watch.region("offload")
    def _begin_stage(self) -> None:
        self._await_departures()
        self._leaving = [guest for guest in self._guests if guest.visit.last == self._stage and guest.written]
        self._guests = [guest for guest in self._guests if guest.visit.last > self._stage]
        self._await_departures = self._backend.transfer([])
        self._send_home(self._leaving)
        self._stage += 1
        coming = [_Guest(visit, self._room_for(visit)) for visit in self._arrivals.get(self._stage + 1, ())]
        self._guests += coming
        # The next stage's set out before this one's are awaited, so that the stream of uploads never pauses.
        uploads = [(one.at_home(one.visit.span), one.array) for one in coming if one.visit.uploads]
        arrived, self._await_arrivals = self._await_arrivals, self._backend.transfer(uploads)
        arrived()

    def _room_for(self, visit: Visit) -> Array:
        """As far off the alignment as it is at home, since that decides how a product rounds."""
        skew = visit.span.start % ALIGNMENT
        return self._backend.empty((skew + len(visit.span),), BYTE)[skew:]

    def _send_home(self, guests: Sequence[_Guest]) -> None:
        downloads = [(guest.on_card(span), guest.at_home(span)) for guest in guests for span in guest.written]
        for guest in guests:
            guest.written = ()
        if downloads:  # they follow any earlier ones, so a wait for them is a wait for all
            self._await_departures = self._backend.transfer(downloads)


def piece_size(size: int) -> int:
    return min(-(-max(size, 1) // (_PIECES * _GRAIN)) * _GRAIN, _LARGEST)


def in_pieces(*arrays: Array) -> Iterator[Sequence[Array]]:
    """Arrays of one size, cut for an op that treats each element by itself. Those on the card stay whole.

    The card then never has to hold one of the host's buffers whole.
    """
    if not any(array.on_host for array in arrays):
        yield arrays
        return
    size = arrays[0].size
    for start in range(0, size, step := piece_size(size)):
        yield [array.view(start, (min(step, size - start),)) for array in arrays]
