"""`--mix`: the rows of several sources, dealt in turn so that each has its share of the tokens."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gpudrop.backend.dtypes import INT64, HostArray
from gpudrop.data.corpus import PADDING, Corpus
from gpudrop.data.order import Pace, Shuffled

_HALF = Fraction(1, 2)


class Mix(NamedTuple):
    """For each source: its share, where it ends in all the data, what it trains on, and the tokens that it holds out.

    Their tokens lie end to end in both splits. With files to validate on, none of them holds any out.
    """

    shares: Sequence[Fraction]
    ends: Sequence[int]
    training: Sequence[Corpus]
    held_out: Sequence[int]

    @property
    def epoch_tokens(self) -> int:
        return max(math.ceil(len(one) / share) for one, share in zip(self.training, self.shares, strict=True))


class Mixed(Shuffled):
    """Each source goes through its own epochs, and a row is the next of whichever source has its turn.

    The turns are spread evenly, so any stretch of rows keeps the shares. An epoch of the mix lasts until every
    source has been seen whole. The shares of prompts that are `alone` are of the rows, as their answers are unknown.
    """

    def __init__(
        self, corpus: Corpus, mix: Mix, *, rows: int, context: int, every: int, seed: int, alone: bool = False
    ) -> None:
        super().__init__(corpus, rows=rows, context=context, every=every, seed=seed, alone=alone)
        self._lengths = [len(one) for one in mix.training]
        self._sources = [
            Shuffled(one, rows=1, context=context, every=1, seed=(seed + number) % 2**64, alone=alone)
            for number, one in enumerate(mix.training)
        ]
        self._counts = [source.windows.count for source in self._sources]
        weights = list(mix.shares)
        if not alone:  # some sources fill their rows better than others
            sizes = zip(weights, self._counts, self._lengths, strict=True)
            weights = [share * count / length for share, count, length in sizes]
        # Of the turns that the sources before it have left.
        self._rates = [weight / sum(weights[number:]) for number, weight in enumerate(weights)]
        turns = bisect_left(range(2**62), True, key=lambda turns: min(self._passes(turns)) >= 1)
        self.shape = (min(rows, turns), context)
        self.pace = Pace(turns, self.shape[0], every)

    def passes(self, step: int) -> list[float]:
        """How often each source has been seen after an update."""
        place = self.pace.after(step)
        return self._passes(place.epoch * self.pace.windows + place.window)

    def windows_of(self, index: int) -> list[int]:
        return [
            sum(self._counts[:source]) + self._sources[source].windows_of(row)[0]
            for source, row in self._rows(index)
        ]

    def places(self, index: int) -> HostArray:
        places = np.full(self.shape, PADDING, INT64)
        for filled, (source, row) in zip(places, self._rows(index), strict=False):
            (own,) = self._sources[source].places(row)
            # A row that goes round its source's end goes round the corpus's, so a document still begins there.
            laps, within = np.divmod(own[own != PADDING], self._lengths[source])
            filled[: len(within)] = laps * len(self._corpus) + sum(self._lengths[:source]) + within
        return places

    def _rows(self, index: int) -> list[tuple[int, int]]:
        """For each row of a microbatch, its source, and how many rows that has given before."""
        epoch, turns = self.pace.rows_of(index)
        rows = []
        for turn in turns:
            before, after = (self._given(epoch * self.pace.windows + turn + more) for more in (0, 1))
            source = int(np.subtract(after, before).argmax())
            rows.append((source, before[source]))
        return rows

    def _given(self, turns: int) -> list[int]:
        """The rows that each source gives in the first so many turns."""
        given = []
        for rate in self._rates:
            given.append(math.floor(turns * rate + _HALF))
            turns -= given[-1]
        return given

    def _passes(self, turns: int) -> list[float]:
        return [given / count for given, count in zip(self._given(turns), self._counts, strict=True)]
