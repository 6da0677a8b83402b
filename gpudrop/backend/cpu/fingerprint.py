"""A checksum of the weights' bits."""

import numpy as np

from gpudrop import rng
from gpudrop.backend.cpu.chunks import each_chunk
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import CHUNK

_MULTIPLIERS = rng.words(0, 0, 2 * CHUNK) | np.uint64(1)  # a float64 is two words


def checksum(chunk: HostArray) -> int:
    words = chunk.view(np.uint32)
    return int(np.einsum("i,i", words, _MULTIPLIERS[: words.size]))  # faster than `dot` on integers


def fingerprint(weights: HostArray, chunks: HostArray, sums: HostArray) -> None:
    def work(index: int, chunk: slice) -> None:
        sums[index] = checksum(weights[chunk])

    each_chunk(chunks, work)
