"""Streams, events and capture. Work is as late as CUDA allows: it runs only when something waits for it."""

import functools
from collections import deque
from dataclasses import dataclass, field

from .errors import EmulatorError

LEGACY_HANDLES = (0, 1)
PER_THREAD_HANDLE = 2


@dataclass(eq=False)
class Capture:
    """Work that is being recorded. The order of recording respects every dependency."""

    origin: "Stream"
    work: list = field(default_factory=list)
    broken: bool = False


@dataclass(eq=False)
class Stream:
    blocking: bool  # whether it synchronises with the legacy default stream
    queue: deque = field(default_factory=deque)
    submitted: int = 0
    capture: Capture | None = None
    seen: dict = field(default_factory=dict)  # during capture: how much of each stream's work it follows

    def mark(self):
        return Mark(self, self.submitted, self.capture, dict(self.seen))

    def run_until(self, count):
        while self.submitted - len(self.queue) < count:
            self.queue.popleft()()


@dataclass(eq=False)
class Mark:
    """A point in a stream, as an event records it."""

    stream: Stream
    count: int
    capture: Capture | None
    seen: dict
    asked: bool = False

    def reach(self):
        self.stream.run_until(self.count)

    @property
    def reached(self):
        return self.stream.submitted - len(self.stream.queue) >= self.count


def _nothing():
    """What an event puts in a queue."""


def _latest_work(mark):
    """The places in queues of the work after which nothing but events and waits holds the mark back."""
    queue = mark.stream.queue
    for index in reversed(range(mark.count - mark.stream.submitted + len(queue))):
        if isinstance(awaited := getattr(queue[index], "__self__", None), Mark):
            yield from _latest_work(awaited)
        elif queue[index] is not _nothing:
            yield mark.stream, index
            return


class Streams:
    def __init__(self):
        self.legacy = Stream(blocking=False)
        self._busy = {}  # streams with work in their queues, as an ordered set
        self._capturing = []

    def submit(self, stream, work):
        if stream.capture:
            stream.capture.work.append(work)
            stream.seen[stream] = len(stream.capture.work)
            return
        if stream is self.legacy:
            if any(other.blocking for other in self._capturing):
                self.refuse_during_capture("work on the default stream")
            earlier = [other for other in self._busy if other.blocking]
        else:
            earlier = [self.legacy] if stream.blocking and self.legacy.queue else []
        for item in [*(other.mark().reach for other in earlier), work]:
            stream.queue.append(item)
            stream.submitted += 1
        self._busy[stream] = None

    def record(self, stream):
        """The mark for an event, which like any work is ordered against the default stream."""
        if not stream.capture:
            self.submit(stream, _nothing)
        return stream.mark()

    def follow(self, stream, mark):
        """Makes the stream's later work wait for the mark."""
        if not mark.capture:
            if stream.capture:
                self.refuse_during_capture("a wait for an event recorded outside the capture", stream)
            self.submit(stream, mark.reach)
            return
        if mark.capture is not mark.stream.capture or stream.capture not in (None, mark.capture):
            raise EmulatorError("illegal during capture", "a wait for an event of another capture")
        if not stream.capture:
            self._join(stream, mark.capture)
        for other, count in mark.seen.items():
            stream.seen[other] = max(stream.seen.get(other, 0), count)

    def as_soon_as(self, mark, action):
        """Calls `action` at the first moment at which the mark could be reached, and hurries no work for it."""
        places = set(_latest_work(mark))

        def noting(place, work):
            work()
            places.remove(place)
            if not places:
                action()

        for stream, index in places:
            stream.queue[index] = functools.partial(noting, (stream, index), stream.queue[index])
        if not places:
            action()

    def wait(self, mark):
        if mark.capture:
            self.refuse_during_capture("a wait", mark.stream)
        marks = [mark]
        if mark.stream is self.legacy:
            marks += [other.mark() for other in self._busy if other.blocking]
        self._reach(marks)

    def poll(self, mark):
        """Says no the first time, so that both answers get tested, and yes the next, so that loops end."""
        if mark.capture:
            self.refuse_during_capture("a query", mark.stream)
        if mark.asked:
            self._reach([mark])
        mark.asked = True
        return mark.reached

    def marks(self):
        """The end of all the work submitted so far."""
        return [stream.mark() for stream in list(self._busy)]

    def drain(self):
        self._reach(self.marks())

    def begin_capture(self, stream):
        if stream is self.legacy or stream.capture:
            raise EmulatorError("illegal during capture", "this stream cannot begin a capture")
        self._join(stream, Capture(stream))

    def end_capture(self, stream):
        capture = stream.capture
        if not capture or capture.origin is not stream:
            raise EmulatorError("illegal during capture", "this stream did not begin a capture")
        members = [other for other in self._capturing if other.capture is capture]
        unjoined = any(stream.seen.get(other, 0) < other.seen.get(other, 0) for other in members)
        for other in members:
            other.capture, other.seen = None, {}
            self._capturing.remove(other)
        if capture.broken:
            raise EmulatorError("illegal during capture", "an earlier fault has spoiled the capture")
        if unjoined:
            raise EmulatorError(
                "illegal during capture", "a stream that joined the capture was never waited for"
            )
        return capture.work

    def refuse_during_capture(self, what, stream=None):
        """Fails if the stream, or with none given any stream, is capturing."""
        captures = [other.capture for other in self._capturing if stream in (None, other)]
        for capture in captures:
            capture.broken = True
        if captures:
            raise EmulatorError("illegal during capture", f"{what} cannot be part of a graph")

    def _join(self, stream, capture):
        stream.capture = capture
        self._capturing.append(stream)

    def _reach(self, marks):
        try:
            for mark in marks:
                mark.reach()
        except EmulatorError:
            # What was queued after a fault would only fail in turn, and hide it.
            for stream in list(self._busy):
                stream.queue.clear()
            raise
        finally:
            self._busy = {stream: None for stream in list(self._busy) if stream.queue}
