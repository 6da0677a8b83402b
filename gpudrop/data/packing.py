"""Cutting a corpus into windows, each of which fills a row."""

import tempfile
from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from gpudrop.backend.dtypes import INT64, HostArray
from gpudrop.data.corpus import PADDING, Corpus, release

DOCUMENTS_AT_ONCE = 2**16  # best fit looks no further, which bounds its memory


class Windows(ABC):
    """Between them they hold each token of the corpus once."""

    count: int
    packing: ClassVar[str]  # a run records it, as another way would give other rows

    def __init__(self, corpus: Corpus, context: int) -> None:
        self._corpus, self.context = corpus, context

    @property
    def padding(self) -> float:
        """The share of the rows that no token fills."""
        return 1 - len(self._corpus) / (self.count * self.context)

    def places(self, windows: Iterable[int], rows: int, shift: int = 0) -> HostArray:
        """Where in the corpus each input of some windows lies, padded out to so many `rows`."""
        places = np.full((rows, self.context), PADDING, INT64)
        for row, window in zip(places, windows, strict=False):
            held = self._held(window, shift)
            row[: len(held)] = held
        return places

    @abstractmethod
    def _held(self, window: int, shift: int) -> HostArray: ...


def windows_of(corpus: Corpus, context: int) -> Windows:
    """Plain text is cut anywhere, but an answer is never parted from its prompt."""
    if corpus.learned is None:
        return _Tiled(corpus, context)
    return _BestFit(corpus, context)


class _Tiled(Windows):
    """The tiling begins at token `shift` and goes round the end."""

    packing = "in order"

    def __init__(self, corpus: Corpus, context: int) -> None:
        super().__init__(corpus, context)
        self.count = -(-len(corpus) // context)

    def _held(self, window: int, shift: int) -> HostArray:
        first = window * self.context
        return shift + np.arange(first, min(first + self.context, len(self._corpus)))


class Alone(Windows):
    """A window for each document, in their order."""

    packing = "one to a row"

    def __init__(self, corpus: Corpus, context: int) -> None:
        super().__init__(corpus, context)
        self.count = len(corpus.starts)

    def _held(self, window: int, shift: int) -> HostArray:
        return np.arange(*self._corpus.bounds(window, 1))


class _BestFit(Windows):
    """A table on the disk has the window, the first token and the end of each part, sorted by window."""

    packing = "best fit"

    def __init__(self, corpus: Corpus, context: int) -> None:
        super().__init__(corpus, context)
        self.count = 0
        with tempfile.TemporaryFile() as file:
            for document in range(0, len(corpus.starts), DOCUMENTS_AT_ONCE):
                firsts, ends = _parts(corpus.bounds(document, DOCUMENTS_AT_ONCE), context)
                windows = self.count + _best_fit(ends - firsts, context)
                file.write(np.column_stack([windows, firsts, ends])[np.argsort(windows, kind="stable")].data)
                self.count = int(windows.max()) + 1
            file.flush()
            self._table = np.asarray(np.memmap(file, INT64, "r")).reshape(-1, 3)

    def _held(self, window: int, shift: int) -> HostArray:
        # NumPy's own search would first copy the column.
        low, high = (bisect_left(self._table[:, 0], one) for one in (window, window + 1))
        held = np.concatenate([np.arange(first, end) for _, first, end in self._table[low:high].tolist()])
        release(self._table)
        return held


def _parts(bounds: HostArray, context: int) -> tuple[HostArray, HostArray]:
    """The firsts and ends of some documents, of which a text that is longer than a row is cut into rows."""
    long = np.flatnonzero(np.diff(bounds) > context)
    cuts = np.sort(
        np.concatenate([bounds, *(np.arange(bounds[n] + context, bounds[n + 1], context) for n in long)])
    )
    return cuts[:-1], cuts[1:]


def _best_fit(lengths: HostArray, context: int) -> HostArray:
    """The window of each part. The longest goes first, and each into the fullest window that has room for it."""
    windows, opened = np.empty(len(lengths), INT64), 0
    with_room: defaultdict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # those that some window has, in order
    order = np.argsort(-lengths, kind="stable")
    for part, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect_left(rooms, length)
        if at == len(rooms):
            window, room = opened, context
            opened += 1
        else:
            room = rooms[at]
            window = with_room[room].pop()
            if not with_room[room]:
                del rooms[at]
        if not with_room[room - length]:
            insort(rooms, room - length)
        with_room[room - length].append(window)
        windows[part] = window
    return windows
