"""Optimizer steps. Each operation and its order is that of the CUDA kernels, so the bits are the same."""

from collections.abc import Callable

import numpy as np

from gpudrop.backend.cpu.chunks import each_chunk
from gpudrop.backend.cpu.fingerprint import checksum
from gpudrop.backend.cpu.threads import PIECE_ELEMENTS, cut, spread
from gpudrop.backend.dtypes import HostArray


def fold(source: HostArray, target: HostArray) -> None:
    def work(piece: slice) -> None:
        target[piece] += source[piece]
        source[piece] = 0

    spread(work, cut(source.size, PIECE_ELEMENTS))


def adamw(
    weights: HostArray,
    gradient: HostArray,
    mean: HostArray,
    square: HostArray,
    chunks: HostArray,
    settings: HostArray,
    narrow: HostArray | None,
    verdict: HostArray | None,
    flag: HostArray | None,
    sums: HostArray | None,
) -> None:
    rate, decay, beta1, rest1, beta2, rest2, unbias, eps = settings.astype(weights.dtype)

    def rule(index: int, chunk: slice, g: HostArray) -> None:
        w, m, v = weights[chunk], mean[chunk], square[chunk]
        m *= beta1
        m += rest1 * g
        v *= beta2
        v += g * g * rest2
        if chunks[index, 2]:
            w -= decay * w
        w -= rate * m / (np.sqrt(v) * unbias + eps)

    _step(rule, weights, gradient, chunks, narrow, verdict, flag, sums)


def sgd(
    weights: HostArray,
    gradient: HostArray,
    velocity: HostArray,
    chunks: HostArray,
    settings: HostArray,
    narrow: HostArray | None,
    verdict: HostArray | None,
    flag: HostArray | None,
    sums: HostArray | None,
) -> None:
    rate, momentum = settings.astype(weights.dtype)

    def rule(index: int, chunk: slice, g: HostArray) -> None:
        velocity[chunk] = momentum * velocity[chunk] + g
        weights[chunk] -= rate * velocity[chunk]

    _step(rule, weights, gradient, chunks, narrow, verdict, flag, sums)


def _step(
    rule: Callable[[int, slice, HostArray], None],
    weights: HostArray,
    gradient: HostArray,
    chunks: HostArray,
    narrow: HostArray | None,
    verdict: HostArray | None,
    flag: HostArray | None,
    sums: HostArray | None,
) -> None:
    skip = flag is not None and flag.item() != 0
    divisor, factor = (1, 1) if verdict is None else verdict[1:].astype(weights.dtype)

    def work(index: int, chunk: slice) -> None:
        g = gradient[chunk]
        if not skip:
            rule(index, chunk, g if divisor == factor == 1 else g / divisor * factor)
            if narrow is not None:
                narrow[chunk] = weights[chunk]
        if verdict is not None:
            g[...] = 0
        if sums is not None:
            sums[index] = checksum(weights[chunk])

    each_chunk(chunks, work)
