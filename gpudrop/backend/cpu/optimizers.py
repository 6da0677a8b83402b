"""What closes an update: the gradient's norm, the optimizers' steps, and the checksum of the weights.

Outside Muon's products, each operation of a step and its order is that of the CUDA kernels, so the bits are the same.
"""

from collections.abc import Callable, Iterable
from itertools import groupby, pairwise

import numpy as np

from gpudrop.backend.cpu.dropout import flag_nonfinite
from gpudrop.backend.cpu.products import matmul
from gpudrop.backend.cpu.threads import flat_pieces, piece_size, spread
from gpudrop.backend.dtypes import HostArray, widen
from gpudrop.backend.ops import CHUNK, LEAST_NORM, QUINTIC
from gpudrop.base import rng

_WORTH_A_THREAD_EACH = 4  # matrices in a stack

_MULTIPLIERS = rng.words(0, 0, 2 * CHUNK) | np.uint64(1)  # a float64 is two words


def tally(loss: HostArray, count: HostArray, total: HostArray, flag: HostArray) -> None:
    total += loss.item() * count
    flag_nonfinite(total, flag)


def sum_squares(gradient: HostArray, chunks: HostArray, squares: HostArray) -> None:
    def work(index: int, chunk: slice) -> None:
        squares[index] = gradient[chunk] @ gradient[chunk]

    _each_chunk(chunks, work)


def clip_factor(squares: HostArray, limits: HostArray, verdict: HostArray, flag: HostArray) -> None:
    divisor, ceiling = limits
    norm = np.sqrt(squares.sum()) / divisor
    verdict[...] = norm, divisor, ceiling / norm if norm > ceiling else 1
    flag_nonfinite(norm, flag)


def fold(source: HostArray, target: HostArray) -> None:
    def work(piece: slice) -> None:
        target[piece] += source[piece]

    spread(work, flat_pieces(source.size))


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
        m += (term := rest1 * g)  # `term` is reused, as a fresh temporary is not in cache
        v *= beta2
        v += np.multiply(np.square(g, out=term), rest2, out=term)
        if chunks[index, 2]:
            w -= np.multiply(decay, w, out=term)
        deviation = np.sqrt(v)
        deviation *= unbias
        deviation += eps
        w -= np.divide(np.multiply(rate, m, out=term), deviation, out=term)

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
    table = chunks.tolist()

    def work(run: range) -> None:
        piece = slice(table[run.start][0], sum(table[run.stop - 1][:2]))
        if not skip:
            rule(run.start, piece, _clipped(gradient[piece], verdict))
            if narrow is not None:
                narrow[piece] = weights[piece]
        if sums is not None:
            sums[run] = checksums(weights[piece], (table[index][1] for index in run))

    spread(work, _runs(table))


def _clipped(gradient: HostArray, verdict: HostArray | None) -> HostArray:
    g: HostArray = gradient + 0  # a sum that began with its first term may be -0
    if verdict is not None:
        divisor, factor = verdict[1:].astype(g.dtype)
        if divisor != 1:
            g /= divisor
        if factor != 1:
            g *= factor
    return g


def _runs(table: list[list[int]]) -> list[range]:
    """Chunks that touch and decay alike, joined into pieces that are long enough to be worth a thread."""
    firsts, size, following = [], 0, None
    total = sum(length for _, length, _ in table)
    enough = total / max(len(flat_pieces(total)), 1)
    for index, (start, length, decays) in enumerate(table):
        if (start, decays) != following or size >= enough:
            firsts.append(index)
            size = 0
        size, following = size + length, (start + length, decays)
    return [range(*edges) for edges in pairwise([*firsts, len(table)])]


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

    def work(index: int, part: slice, flat: slice) -> None:
        m, u = momentum[index].reshape(-1)[part], direction[index].reshape(-1)[part]
        g = _clipped(gradient[flat], verdict)
        g *= rest
        m *= keep
        m += g
        np.multiply(m, keep, out=u)
        u += g

    _each_piece_of_stack(work, places, momentum[0].size)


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

    _each_piece_of_stack(work, places, update[0].size)


def _each_piece_of_stack(work: Callable[[int, slice, slice], None], places: HostArray, size: int) -> None:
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
    matmul(a, b, out, transpose_a=False, transpose_b=False, add=False)
    return out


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

    _each_chunk(chunks, work)


def _each_chunk(chunks: HostArray, work: Callable[[int, slice], object]) -> None:
    """Call `work` with each chunk's index and its elements."""
    pieces = [
        (index, slice(start, start + length)) for index, (start, length, _) in enumerate(chunks.tolist())
    ]
    spread(lambda piece: work(*piece), pieces)
