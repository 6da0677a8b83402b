"""A record of the work that was submitted, and a model of how long it would take at given rates."""

import bisect
from collections import Counter
from typing import NamedTuple

from .work import DOWNLOAD, UPLOAD

HOST_WAIT = "host wait"


class Entry(NamedTuple):
    stream: str | None  # None for a wait of the host's
    kind: str  # kernel, product, memset, copy, upload, download, nccl or host wait
    name: str
    nbytes: int  # that a copy, memset or NCCL group moves, or that the arrays of a RawKernel span
    flops: int  # of a product
    after: tuple[int, ...]  # the indices of entries that must finish first; their own `after` gives the rest


class Recorder:
    def __init__(self):
        self.entries = []
        self._places = {}  # by stream: the count in it and the index here, for each of its steps
        self._last_wait = []

    def add_step(self, step):
        work, index = step.work, len(self.entries)
        after = self._after(step.seen | {step.stream: step.count})
        self.entries.append(Entry(step.stream.name, work.kind, work.name, work.nbytes, work.flops, after))
        self._places.setdefault(step.stream, []).append((step.count, index))

    def add_wait(self, marks):
        after = {index for mark in marks for index in self._after(mark.past)}
        self.entries.append(
            Entry(None, HOST_WAIT, HOST_WAIT, 0, 0, tuple(sorted({*after, *self._last_wait})))
        )
        self._last_wait = [len(self.entries) - 1]

    def _after(self, past):
        indices = list(self._last_wait)
        for stream, count in past.items():
            places = self._places.get(stream, [])
            if earlier := bisect.bisect_left(places, (count + 1,)):
                indices.append(places[earlier - 1][1])
        return tuple(sorted(indices))


class Schedule(NamedTuple):
    """In seconds."""

    total: float
    computing: float
    uploading: float
    downloading: float

    @property
    def waiting(self):
        """The time in which the card computes nothing."""
        return self.total - self.computing


def schedule(record, *, transfer_rate=12e9, flop_rate=30e12, memory_rate=float("inf")):
    """Starts each entry once those that it follows are done and its engine is free. Rates are for a second.

    One engine computes and one copies each way, each in the order of submission. The host takes no time.
    """
    ends, free, busy = [], Counter(), Counter()
    for entry in record:
        if entry.kind in (UPLOAD, DOWNLOAD):
            engine, seconds = entry.kind, entry.nbytes / transfer_rate
        elif entry.kind in (HOST_WAIT, "nccl"):
            engine, seconds = entry.kind, 0
        else:
            engine, seconds = "compute", entry.flops / flop_rate + entry.nbytes / memory_rate
        free[engine] = max([free[engine], *(ends[index] for index in entry.after)]) + seconds
        busy[engine] += seconds
        ends.append(free[engine])
    return Schedule(max(ends, default=0), busy["compute"], busy[UPLOAD], busy[DOWNLOAD])
