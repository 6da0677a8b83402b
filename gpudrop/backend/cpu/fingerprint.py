"""A checksum of the weights' bits."""

import numpy as np

from gpudrop import rng
from gpudrop.backend.cpu.chunks import each_chunk
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import CHUNK

_MULTIPLIERS = rng.words(0, 0, 2 * CHUNK) | np.uint64(1)  # a float64 is two words


def fingerprint(weights: HostArray, chunks: HostArray, sums: HostArray) -> None:
    def work(index: int, chunk: slice) -> None:
        words = weights[chunk].view(np.uint32)
        sums[index] = np.einsum("i,i", words, _MULTIPLIERS[: words.size])  # faster than `dot` on integers

    each_chunk(chunks, work)
