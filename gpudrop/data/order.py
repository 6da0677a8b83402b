"""Which windows of a corpus go into which batch: shuffled for training, and in order for evaluation."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.data.corpus import Corpus
from gpudrop.model.batch import Batch
from gpudrop.rng import Generator, Purpose


class Shuffled:
    """Endless microbatches of one shape. Each is a function of its index: there is no state to save.

    An epoch holds every target once. It cuts the windows at its own shift, and takes them in its own order.
    """

    def __init__(self, corpus: Corpus, *, rows: int, context: int, every: int, seed: int) -> None:
        self._corpus, self._every, self._seed = corpus, every, seed
        self._windows = corpus.window_count(context)
        self.shape = (min(rows, self._windows), context)
        self.microbatches_an_epoch = -(-self._windows // self.shape[0])
        self.updates_an_epoch = -(-self.microbatches_an_epoch // every)
        self._draw = lru_cache(maxsize=1)(self._draw_epoch)

    def microbatch(self, index: int) -> Batch:
        """Microbatches count from 0, through all the epochs."""
        return self._corpus.batch(*self._cut(index))

    def positions(self, index: int) -> HostArray:
        """Where in the corpus each input of a microbatch lies."""
        return self._corpus.positions(*self._cut(index))

    def group(self, step: int) -> range:
        """The indices of the microbatches of an update, which counts from 1. An epoch's last may have fewer."""
        epoch, place = divmod(step - 1, self.updates_an_epoch)
        whole = range(epoch * self.microbatches_an_epoch, (epoch + 1) * self.microbatches_an_epoch)
        return whole[place * self._every : (place + 1) * self._every]

    def epoch(self, step: int) -> int:
        """The epoch of an update. Both count from 1."""
        return (step - 1) // self.updates_an_epoch + 1

    def _cut(self, index: int) -> tuple[HostArray, tuple[int, int], int]:
        epoch, place = divmod(index, self.microbatches_an_epoch)
        order, shift = self._draw(epoch)
        rows = self.shape[0]
        return order[place * rows : (place + 1) * rows], self.shape, shift

    def _draw_epoch(self, epoch: int) -> tuple[HostArray, int]:
        order = Generator.for_purpose(self._seed, Purpose.CORPUS_ORDER, cursor=epoch * self._windows)
        packing = Generator.for_purpose(self._seed, Purpose.PACKING, cursor=epoch)
        return np.argsort(order.words(self._windows), kind="stable"), int(packing.words(1)[0]) % self.shape[1]


def in_order(corpus: Corpus, *, rows: int, context: int) -> Iterator[Batch]:
    """Every target once, from the first to the last, in batches of one shape."""
    windows = np.arange(corpus.window_count(context))
    shape = (min(rows, len(windows)), context)
    for first in range(0, len(windows), rows):
        yield corpus.batch(windows[first : first + rows], shape)
