"""Finds races between streams by the order that events and the host's waits establish, whichever ran first."""

import bisect
import math
from operator import attrgetter

from .errors import EmulatorError
from .work import first_shared

_count, _awaited = attrgetter("count"), attrgetter("awaited")


class Races:
    def __init__(self):
        self._logs = {}  # by stream: the steps, run or not, that some work may still be unordered against

    def add(self, step):
        self._logs.setdefault(step.stream, []).append(step)

    def clear(self):
        self._logs.clear()

    def rivals(self, step):
        """The steps of other streams that neither come before one that is running nor follow it."""

        def follows(other):
            return other.seen.get(step.stream, 0) >= step.count

        found = []
        for stream, log in self._logs.items():
            if stream is not step.stream:
                first = bisect.bisect_right(log, step.seen.get(stream, 0), key=_count)
                first = bisect.bisect_right(log, step.serial, first, key=_awaited)
                found += log[first : bisect.bisect_left(log, True, first, key=follows)]
        return found

    def check(self, step):
        """A kernel that has not run has no footprint yet, so its races are found when it does."""
        for rival in self.rivals(step):
            first, second = sorted((step, rival), key=attrgetter("serial"))
            (read, written), (reads, writes) = first.footprint, second.footprint
            for earlier, later, verbs in [
                (written, reads, "reads {} that {} writes"),
                (read, writes, "writes {} that {} reads"),
                (written, writes, "writes {} that {} writes"),
            ]:
                if shared := earlier and later and first_shared(earlier, later):
                    what = verbs.format(f"{shared[1]} bytes at {shared[0]:#x}", first)
                    raise EmulatorError("stream race", f"{second} {what}, and does not wait for it")

    def note_wait(self, serial):
        """The host has waited. Drops the steps that all work, queued or to come, is now sure to follow."""
        oldest = math.inf
        for stream, log in list(self._logs.items()):
            first = bisect.bisect_left(log, math.inf, key=_awaited)
            last = bisect.bisect_right(log, stream.awaited, key=_count)
            for step in log[first:last]:
                step.awaited = serial
            if stream.destroyed:  # what it left queued might stay so for good, and keep every log growing
                del self._logs[stream]
            elif (queued := bisect.bisect_right(log, stream.done, key=_count)) < len(log):
                oldest = min(oldest, log[queued].serial)
        for stream, log in list(self._logs.items()):
            del log[: bisect.bisect_right(log, min(oldest, serial), key=_awaited)]
            if not log:
                del self._logs[stream]
