"""A piece of work for a stream, and the bytes that it touches."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

UPLOAD, DOWNLOAD = "upload", "download"


class Footprint(NamedTuple):
    """Each part is sorted, and holds in turn the start and the end of each stretch of bytes."""

    reads: Sequence[int] = ()
    writes: Sequence[int] = ()


def edges(stretches):
    """A part of a footprint, from pairs of an address and a size."""
    result = []
    for begin, size in sorted(stretches):
        if result and begin <= result[-1]:
            result[-1] = max(result[-1], begin + size)
        elif size:
            result += begin, begin + size
    return result


def first_shared(one, other):
    """The first stretch that two parts of footprints share, as an address and a size, or None."""
    if len(one) > len(other):
        one, other = other, one
    for begin, end in zip(one[::2], one[1::2], strict=True):
        index = bisect.bisect_right(other, begin) // 2 * 2
        if index < len(other) and other[index] < end:
            start = max(begin, other[index])
            return start, min(end, other[index + 1]) - start
    return None


@dataclass(eq=False, slots=True)
class Work:
    """What a call asks for. A graph submits the same work at each of its launches."""

    kind: str  # kernel, product, memset, copy, upload, download, nccl or forget
    name: str
    run: Callable  # takes the step
    footprint: Callable | None = None  # a kernel has none, and finds its own as it runs
    nbytes: int = 0
    flops: int = 0
    pinned: Sequence[
        tuple
    ] = ()  # blocks of host memory, each with a start and an end; only a download writes them


@dataclass(eq=False, slots=True)
class Step:
    """Work at its place in a stream."""

    work: Work
    stream: object
    count: int  # of the stream's items, this one included
    seen: dict  # how many items of each other stream it follows through events
    serial: int  # among the steps of all streams
    awaited: float = math.inf  # the serial of the first step that was submitted after the host waited for it
    early: bool = False  # whether it runs as soon as it may
    touched: Footprint | None = None
    then: list = field(default_factory=list)  # what to call once it has run

    @property
    def footprint(self):
        if self.touched is None and self.work.footprint:
            self.touched = self.work.footprint()
        return self.touched or Footprint()

    def __str__(self):
        return f"{self.work.name} on {self.stream.name}"
