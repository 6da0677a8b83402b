"""A checksum of the weights' bits."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np

from gpudrop.backend.cpu.chunks import each_chunk
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import CHUNK
from gpudrop.base import rng

_MULTIPLIERS = rng.words(0, 0, 2 * CHUNK) | np.uint64(1)  # a float64 is two words


def checksums(values: HostArray, lengths: Iterable[int]) -> list[int]:
    """Of chunks that lie end to end. Those of one length take one call, so threads seldom wait for each other."""
    sums, start = [], 0
    for length, alike in groupby(lengths):
        count = len(list(alike))
        words = values[start : (start := start + count * length)].view(np.uint32).reshape(count, -1)
        sums += np.einsum(
            "ji,i->j", words, _MULTIPLIERS[: words.shape[1]]
        ).tolist()  # faster than `dot` on integers
    return sums


def fingerprint(weights: HostArray, chunks: HostArray, sums: HostArray) -> None:
    def work(index: int, chunk: slice) -> None:
        (sums[index],) = checksums(weights[chunk], [chunk.stop - chunk.start])

    each_chunk(chunks, work)
