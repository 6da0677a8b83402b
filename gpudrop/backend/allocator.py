"""Places buffers at offsets. The same requests always get the same places."""

from bisect import bisect

ALIGNMENT = 256


class OffsetAllocator:
    """Best fit among the holes, else on top. It owns no memory, so a rehearsal can run it too."""

    def __init__(self) -> None:
        self.peak = 0
        self._top = 0
        self._holes: list[tuple[int, int]] = []  # (start, end) below the top: sorted, never touching

    def take(self, nbytes: int) -> "Lease":
        size = -(-max(nbytes, 1) // ALIGNMENT) * ALIGNMENT
        fits = [(end - start, index) for index, (start, end) in enumerate(self._holes) if end - start >= size]
        if fits:
            _, index = min(fits)
            start, end = self._holes[index]
            self._holes[index : index + 1] = [(start + size, end)] if start + size < end else []
        else:
            start = self._top
            self._top += size
            self.peak = max(self.peak, self._top)
        return Lease(self, start, start + size)

    def give_back(self, start: int, end: int) -> None:
        index = bisect(self._holes, (start, end))
        if index < len(self._holes) and self._holes[index][0] == end:
            _, end = self._holes.pop(index)
        if index > 0 and self._holes[index - 1][1] == start:
            index -= 1
            start, _ = self._holes.pop(index)
        if end == self._top:
            self._top = start
        else:
            self._holes.insert(index, (start, end))


class Lease:
    """A range of offsets, given back when the last array that views it goes."""

    __slots__ = ("_allocator", "end", "start")

    def __init__(self, allocator: OffsetAllocator, start: int, end: int) -> None:
        self._allocator = allocator
        self.start = start
        self.end = end

    def __del__(self) -> None:
        self._allocator.give_back(self.start, self.end)
