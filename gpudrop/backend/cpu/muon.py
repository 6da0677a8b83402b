"""Muon's step. Outside the products, each operation and its order is that of the CUDA kernels."""

from collections.abc import Callable

import numpy as np

from gpudrop.backend.cpu import matmul
from gpudrop.backend.cpu.fingerprint import checksums
from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import piece_size, spread
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import CHUNK, LEAST_NORM, QUINTIC

_WORTH_A_THREAD_EACH = 4  # matrices in a stack


def muon_momentum(
    gradient: HostArray,
    momentum: HostArray,
    direction: HostArray,
    places: HostArray,
    settings: HostArray,
    verdict: HostArray | None,
    flag: HostArray | None,
) -> None:
    if flag is not None and flag.item():
        direction[...] = 0
        return
    keep, rest = settings[2:].astype(gradient.dtype)
    divisor, factor = (1, 1) if verdict is None else verdict[1:].astype(gradient.dtype)

    def work(index: int, part: slice, flat: slice) -> None:
        m, u = momentum[index].reshape(-1)[part], direction[index].reshape(-1)[part]
        g = gradient[flat] + 0  # a sum that began with its first term may be -0
        if divisor != 1:
            g /= divisor
        if factor != 1:
            g *= factor
        g *= rest
        m *= keep
        m += g
        np.multiply(m, keep, out=u)
        u += g

    _each_piece(work, places, momentum[0].size)


def orthogonalize(x: HostArray, out: HostArray, steps: int) -> None:
    def alone(index: int) -> None:
        out[index] = _iterated(x[index], out.dtype, steps, np.matmul)

    if len(x) >= _WORTH_A_THREAD_EACH:  # a whole matrix stays in one core's cache, and BLAS sees the symmetry
        spread(alone, range(len(x)))
    else:
        for index, matrix in enumerate(x):
            out[index] = _iterated(matrix, out.dtype, steps, _on_all_threads)


def muon_step(
    weights: HostArray,
    update: HostArray,
    places: HostArray,
    settings: HostArray,
    scale: float,
    narrow: HostArray | None,
    flag: HostArray | None,
    sums: HostArray | None,
) -> None:
    skip = flag is not None and flag.item() != 0
    rate, decay = np.array([settings[0] * scale, settings[1]], weights.dtype)

    def work(index: int, part: slice, flat: slice) -> None:
        w, (_, first, decays) = weights[flat], places[index].tolist()
        if not skip:
            if decays:
                w -= decay * w
            w -= rate * widen(update[index].reshape(-1)[part])
            if narrow is not None:
                narrow[flat] = w
        if sums is not None:
            found = checksums(w, (min(CHUNK, w.size - at) for at in range(0, w.size, CHUNK)))
            sums[first + part.start // CHUNK :][: len(found)] = found

    _each_piece(work, places, update[0].size)


def _each_piece(work: Callable[[int, slice, slice], None], places: HostArray, size: int) -> None:
    """`work` gets a matrix's number, some whole chunks of it, and where those lie in the flat buffers."""
    most = piece_size(size)
    pieces = [
        (index, slice(at, end := min(at + most, size)), slice(start + at, start + end))
        for index, start in enumerate(places[:, 0].tolist())
        for at in range(0, size, most)
    ]
    spread(lambda piece: work(*piece), pieces)


def _iterated(
    x: HostArray, dtype: np.dtype, steps: int, product: Callable[[HostArray, HostArray], HostArray]
) -> HostArray:
    def stored(values: HostArray) -> HostArray:
        return widen(values.astype(dtype, copy=False))

    a, b, c = QUINTIC
    tall, norm = x.shape[0] > x.shape[1], np.linalg.norm(x)
    x = stored(x / max(norm, LEAST_NORM))
    for _ in range(steps if norm else 0):  # zeros stay zeros, and a rank has them for the others' matrices
        gram = stored(product(x.T, x) if tall else product(x, x.T))
        factor = stored(product(gram, gram.T))
        factor *= c
        gram *= b
        factor += gram
        factor.reshape(-1)[:: len(factor) + 1] += a
        x = stored(product(x, stored(factor)) if tall else product(stored(factor), x))
    return x


def _on_all_threads(a: HostArray, b: HostArray) -> HostArray:
    out = np.empty((a.shape[0], b.shape[1]), a.dtype)
    matmul.matmul(a, b, out, transpose_a=False, transpose_b=False, add=False)
    return out
