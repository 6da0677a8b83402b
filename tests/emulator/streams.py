"""Streams and events. Work is as late as CUDA allows: it runs only when something waits for it."""

import contextlib
import gc
from collections import deque
from dataclasses import dataclass, field

from .captures import Capture, CapturedMark, Captures
from .errors import EmulatorError
from .races import Races
from .work import Step

LEGACY_HANDLES = (0, 1)
PER_THREAD_HANDLE = 2


@dataclass(eq=False)
class Stream:
    name: str
    blocking: bool  # whether it synchronises with the legacy default stream
    queue: deque = field(default_factory=deque)  # steps, marks to wait for, and None for each event
    # Counts of items, each no larger than the one before.
    submitted: int = 0
    done: int = 0
    observed: int = 0  # by the host, through a wait or a query
    awaited: int = 0  # by the host, through a wait
    seen: dict = field(
        default_factory=dict
    )  # how many items of other streams it follows; never changed in place
    capture: Capture | None = None
    branches: list = field(default_factory=list)  # the streams on which its graphs run their forks
    destroyed: bool = False

    def end(self):
        return Mark(self, self.submitted, self.seen)


@dataclass(eq=False)
class Mark:
    """A point in a stream, as an event records it."""

    stream: Stream
    count: int
    seen: dict
    asked: bool = False

    @property
    def reached(self):
        return self.stream.done >= self.count

    @property
    def awaited(self):
        return self.stream.awaited >= self.count

    @property
    def past(self):
        """How many items of each stream come before it."""
        return self.seen | {self.stream: self.count}


@dataclass(eq=False)
class Graph:
    capture: Capture
    last: Mark | None = None  # the end of its latest launch, which the next one follows on any stream
    nbytes: int = 0  # of the card's memory


@contextlib.contextmanager
def without_collection():
    """A finalizer may free memory or wait for the card, which must not happen halfway through other work."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _latest_steps(mark):
    """The queued steps after which nothing but events and waits holds the mark back."""
    queue = mark.stream.queue
    for index in reversed(range(mark.count - mark.stream.done)):
        if isinstance(queue[index], Mark):
            yield from _latest_steps(queue[index])
        elif queue[index]:
            yield queue[index]
            return


class Streams:
    def __init__(self, on_submit):
        """`on_submit` gets each step before it can run."""
        self.legacy = Stream("the default stream", blocking=False)
        self.captures = Captures(self.legacy)
        self.races = Races()
        self._on_submit = on_submit
        self._busy = {}  # streams with work that the host has not waited for, as an ordered set
        self._serial = 0
        self._early_steps = 0  # that are queued
        self._hurrying = self._polling = self._forked = False

    def submit(self, stream, work):
        if stream.capture:
            stream.capture.add(stream, "submit", work)
            return
        self._follow_implicitly(stream)
        step = Step(work, stream, stream.submitted + 1, stream.seen, self._serial)
        self._serial += 1
        self._on_submit(step)
        self._append(stream, step)
        self.races.add(step)
        self._forked |= not stream.blocking and stream is not self.legacy
        if step.early:
            self._early_steps += 1
            with self._running():
                self._hurry()

    def record(self, stream):
        """The mark for an event, which like any work is ordered against the default stream."""
        if stream.capture:
            return self.captures.record(stream)
        self._follow_implicitly(stream)
        self._append(stream, None)
        return stream.end()

    def follow(self, stream, mark):
        """Makes the stream's later work wait for the mark."""
        if stream.capture or isinstance(mark, CapturedMark):
            self.captures.follow(stream, mark)
        else:
            self._follow_implicitly(stream)
            self._follow(stream, mark)

    def replay(self, stream, graph):
        """Makes a capture's calls again. Each fork gets a stream of its own, so it is ordered by its events alone."""
        self.captures.refuse("the launch of a graph", stream)
        capture = graph.capture
        if graph.last and graph.last.stream is not stream:
            self.follow(stream, graph.last)
        for number in range(len(stream.branches) + 1, len(capture.seen)):
            stream.branches.append(Stream(f"branch {number} of a graph on {stream.name}", blocking=False))
        places, marks = dict(zip(capture.seen, [stream, *stream.branches], strict=False)), {}
        for member, verb, subject in capture.calls:
            if verb == "submit":
                self.submit(places[member], subject)
            elif verb == "record":
                marks[subject] = self.record(places[member])
            else:
                self.follow(places[member], marks[subject])
        graph.last = stream.end()

    def as_soon_as(self, mark, action):
        """Calls `action` at the first moment at which the mark could be reached, and hurries no work for it."""
        steps = set(_latest_steps(mark))

        def note(step):
            steps.remove(step)
            if not steps:
                action()

        for step in steps:
            step.then.append(note)
        if not steps:
            action()

    def may_race(self, step):
        """Whether a running step has a rival, or may get one because the host is only asking after it."""
        return (self._polling and self._forked) or bool(self.races.rivals(step))

    def wait(self, mark):
        """Returns the marks that the host has waited for."""
        self.captures.refuse_captured("a wait", mark)
        marks = [mark]
        if mark.stream is self.legacy:
            marks += [other.end() for other in self._busy if other.blocking]
        self._await(marks)
        return marks

    def poll(self, mark):
        """Says no the first time, so that both answers get tested, and yes the next, so that loops end.

        A yes orders no later work: on a card it depends on timing, and so it would hide a missing wait.
        """
        self.captures.refuse_captured("a query", mark)
        if mark.asked:
            self._polling = True
            with self._running():
                self._reach(mark)
        mark.asked = True
        if mark.reached:
            for stream, count in mark.past.items():
                stream.observed = max(stream.observed, count)
        return mark.reached

    def marks(self):
        """The end of all the work submitted so far."""
        return [stream.end() for stream in list(self._busy)]

    def drain(self):
        self._await(self.marks())
        self._forked = False

    def _append(self, stream, item):
        stream.queue.append(item)
        stream.submitted += 1
        self._busy[stream] = None

    def _follow(self, stream, mark):
        seen = dict(stream.seen)
        for other, count in mark.past.items():
            seen[other] = max(seen.get(other, 0), count)
        stream.seen = {other: count for other, count in seen.items() if count > other.awaited}
        self._append(stream, mark)

    def _follow_implicitly(self, stream):
        if stream is self.legacy:
            self.captures.refuse_default(stream)
            earlier = [other for other in self._busy if other.blocking]
        else:
            earlier = [self.legacy] if stream.blocking and self.legacy in self._busy else []
        for other in earlier:
            if stream.seen.get(other, 0) < other.submitted:
                self._follow(stream, other.end())

    def _await(self, marks):
        with self._running():
            for mark in marks:
                self._reach(mark)
            for mark in marks:
                for stream, count in mark.past.items():
                    stream.observed, stream.awaited = max(stream.observed, count), max(stream.awaited, count)
            self._busy = {stream: None for stream in self._busy if stream.awaited < stream.submitted}
            self.races.note_wait(self._serial)

    @contextlib.contextmanager
    def _running(self):
        with without_collection():
            try:
                yield
            except EmulatorError:
                # What was queued after a fault would only fail in turn, and hide it.
                for stream in self._busy:
                    stream.queue.clear()
                    stream.done = stream.observed = stream.awaited = stream.submitted
                self._busy, self._early_steps = {}, 0
                self.races.clear()
                raise
            finally:
                self._hurrying = self._polling = False

    def _reach(self, mark):
        while not mark.reached:
            self._advance(mark.stream)
            if self._early_steps and not self._hurrying:
                self._hurry()

    def _advance(self, stream):
        if isinstance(item := stream.queue[0], Mark) and not item.reached:
            self._reach(item)  # which may hurry this stream along too
            return
        stream.queue.popleft()
        stream.done += 1
        if isinstance(item, Step):
            self._early_steps -= item.early
            item.work.run(item)
            for call in item.then:
                call(item)

    def _hurry(self):
        """Runs every early step that nothing holds back but events."""

        def is_ready(item):
            return item.reached if isinstance(item, Mark) else item is None or item.early

        self._hurrying = True
        while ready := [stream for stream in self._busy if stream.queue and is_ready(stream.queue[0])]:
            for stream in ready:
                self._advance(stream)
        self._hurrying = False
