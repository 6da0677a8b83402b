"""Which windows of a corpus go into which batch: shuffled for training, and in order for evaluation."""

from __future__ import annotations

import copy
import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base.records import Strict
from gpudrop.base.rng import Generator, Purpose
from gpudrop.data.corpus import Corpus
from gpudrop.data.packing import Alone, windows_of
from gpudrop.model.batch import Batch

PILE = 2**18  # the most windows that are sorted at once


class Shuffled:
    """Endless microbatches of one shape. Each is a function of its index: there is no state to save.

    An epoch holds every target once. It cuts the windows at its own shift, and takes them in its own order.
    The windows of a large corpus are first dealt into piles, like cards, and the piles are shuffled one by one.
    Prompts are `alone` in their rows, to leave room for their answers.
    """

    def __init__(
        self, corpus: Corpus, *, rows: int, context: int, every: int, seed: int, alone: bool = False
    ) -> None:
        self._corpus, self._seed = corpus, seed
        self.windows = Alone(corpus, context) if alone else windows_of(corpus, context)
        self._count = self.windows.count
        self.shape = (min(rows, self._count), context)
        self.pace = Pace(self._count, self.shape[0], every)
        self._piles = -(-self._count // PILE)
        sizes = [len(range(pile, self._count, self._piles)) for pile in range(self._piles)]
        self._pile_starts = [0, *itertools.accumulate(sizes)]
        self._pile = lru_cache(maxsize=2)(self._shuffle_pile)

    def starting(self, place: Place) -> Shuffled:
        """The same order, for a run that takes it up at this place."""
        later = copy.copy(self)
        later.pace = replace(self.pace, start=place)
        return later

    def microbatch(self, index: int) -> Batch:
        """Microbatches count from 0, through all the epochs."""
        return self._corpus.batch(self.places(index))

    def positions(self, index: int) -> HostArray:
        """Where in the corpus each input of a microbatch lies."""
        return self.places(index) % len(self._corpus)

    def group(self, step: int) -> range:
        """The indices of the microbatches of an update, which counts from 1. An epoch's last may have fewer."""
        return range(self.pace.after(step - 1).microbatches, self.pace.after(step).microbatches)

    def epoch(self, step: int) -> int:
        """The epoch of an update. Both count from 1."""
        return self.pace.after(step - 1).epoch + 1

    def windows_of(self, index: int) -> list[int]:
        """Those of a microbatch."""
        epoch, turns = self.pace.rows_of(index)
        return [self._window(epoch, turn) for turn in turns]

    def places(self, index: int) -> HostArray:
        """As `Corpus.batch` takes them."""
        epoch, _ = self.pace.rows_of(index)
        rows, context = self.shape
        shifts = Generator.for_purpose(self._seed, Purpose.PACKING, cursor=epoch)
        shift = int(shifts.words(1)[0]) % context
        return self.windows.places(self.windows_of(index), rows, shift)

    def _window(self, epoch: int, turn: int) -> int:
        pile = bisect_right(self._pile_starts, turn) - 1
        return pile + self._piles * int(self._pile(epoch, pile)[turn - self._pile_starts[pile]])

    def _shuffle_pile(self, epoch: int, pile: int) -> HostArray:
        first, end = self._pile_starts[pile : pile + 2]
        order = Generator.for_purpose(self._seed, Purpose.CORPUS_ORDER, cursor=epoch * self._count + first)
        return np.argsort(order.words(end - first), kind="stable")


def in_order(corpus: Corpus, *, rows: int, context: int) -> Iterator[Batch]:
    """Every target once, unshuffled, in batches of one shape."""
    windows = windows_of(corpus, context)
    for first in range(0, windows.count, rows):
        some = range(windows.count)[first : first + rows]
        yield corpus.batch(windows.places(some, min(rows, windows.count)))


class Place(Strict, frozen=True):
    """After so many `updates` and `microbatches`, the next row is this `window` of this `epoch`, both from 0."""

    updates: int = 0
    microbatches: int = 0
    epoch: int = 0
    window: int = 0


@dataclass(frozen=True)
class Pace:
    """An epoch of so many `windows` goes in microbatches of `rows`, and those in updates of `every`.

    The last of each in an epoch may be short. A branch's `start` may lie anywhere in an epoch.
    """

    windows: int
    rows: int
    every: int
    start: Place = field(default_factory=Place)

    def microbatches(self, first_window: int = 0) -> int:
        """Those of an epoch, from one of its windows on."""
        return -(-(self.windows - first_window) // self.rows)

    def updates(self, first_window: int = 0) -> int:
        return -(-self.microbatches(first_window) // self.every)

    def after(self, step: int) -> Place:
        start = self.start
        first, epoch, window = start.microbatches, start.epoch, start.window
        done, rest = step - start.updates, self.updates(window)
        if done >= rest:
            epochs, done = divmod(done - rest, self.updates())
            first += self.microbatches(window) + epochs * self.microbatches()
            epoch, window = epoch + 1 + epochs, 0
        return Place(step, first + done * self.every, epoch, window + done * self.every * self.rows)

    def last_update_of(self, epochs: float) -> int:
        """A part of an epoch is rounded up to whole updates."""
        start = self.start
        later = math.ceil((Fraction(str(epochs)) - start.epoch - 1) * self.updates())
        return start.updates + self.updates(start.window) + later

    def rows_of(self, microbatch: int) -> tuple[int, range]:
        """Its epoch, and its turns in that epoch's order."""
        epoch, window = self.start.epoch, self.start.window
        done, rest = microbatch - self.start.microbatches, self.microbatches(window)
        if done >= rest:
            epochs, done = divmod(done - rest, self.microbatches())
            epoch, window = epoch + 1 + epochs, 0
        return epoch, range(window, self.windows)[done * self.rows : (done + 1) * self.rows]
