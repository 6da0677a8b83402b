"""Launches of `kernels/clip.cu`, `optimizer.cu`, `muon.cu` and `fingerprint.cu`, and of Muon's products."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import CHUNK_THREADS, Kernel, Launcher, blocks, flat_packs
from gpudrop.backend.ops import CHUNK, LEAST_NORM, QUINTIC


def tally(gpu: Launcher, loss: Array, count: Array, total: Array, flag: Array) -> None:
    gpu.launch(Kernel.of("clip", "tally", loss.dtype), 1, 1, loss, count, total, flag)


def sum_squares(gpu: Launcher, gradient: Array, chunks: Array, squares: Array) -> None:
    gpu.launch(
        Kernel.of("clip", "sum_squares", gradient.dtype),
        squares.size,
        CHUNK_THREADS,
        gradient,
        chunks,
        squares,
    )


def clip_factor(gpu: Launcher, squares: Array, limits: Array, verdict: Array, flag: Array) -> None:
    gpu.launch(
        Kernel.of("clip", "clip_factor"), 1, CHUNK_THREADS, squares, limits, verdict, flag, squares.size
    )


def fold(gpu: Launcher, source: Array, target: Array) -> None:
    kernel = Kernel.of("optimizer", "fold", source.dtype)
    gpu.launch(kernel, *flat_packs(source.size, source.dtype), source, target, source.size)


def adamw(
    gpu: Launcher,
    weights: Array,
    gradient: Array,
    mean: Array,
    square: Array,
    chunks: Array,
    settings: Array,
    narrow: Array | None,
    verdict: Array | None,
    flag: Array | None,
    sums: Array | None,
) -> None:
    kernel = Kernel.of("optimizer", "adamw", (narrow or weights).dtype)
    buffers = weights, gradient, mean, square, narrow
    gpu.launch(kernel, chunks.shape[0], CHUNK_THREADS, *buffers, chunks, settings, verdict, flag, sums)


def sgd(
    gpu: Launcher,
    weights: Array,
    gradient: Array,
    velocity: Array,
    chunks: Array,
    settings: Array,
    narrow: Array | None,
    verdict: Array | None,
    flag: Array | None,
    sums: Array | None,
) -> None:
    kernel = Kernel.of("optimizer", "sgd", (narrow or weights).dtype)
    buffers = weights, gradient, velocity, narrow
    gpu.launch(kernel, chunks.shape[0], CHUNK_THREADS, *buffers, chunks, settings, verdict, flag, sums)


def muon_momentum(
    gpu: Launcher,
    gradient: Array,
    momentum: Array,
    direction: Array,
    places: Array,
    settings: Array,
    verdict: Array | None,
    flag: Array | None,
) -> None:
    kernel = Kernel.of("muon", "muon_momentum", gradient.dtype)
    _by_chunk(gpu, kernel, momentum, gradient, momentum, direction, places, settings, verdict, flag)


def orthogonalize(gpu: Launcher, x: Array, out: Array, steps: int) -> None:
    count, rows, columns = x.shape
    tall, side = rows > columns, min(rows, columns)
    spare, squares = out.like(), x.like((count, blocks(rows * columns, CHUNK)))
    gram, factor = (out.like((count, side, side)) for _ in range(2))
    now, then = (spare, out) if steps % 2 else (out, spare)
    _by_chunk(gpu, Kernel.of("muon", "matrix_squares", x.dtype), x, x, squares)
    _by_chunk(gpu, Kernel.of("muon", "normalize", out.dtype), x, x, squares, now, LEAST_NORM)
    quintic = Kernel.of("muon", "quintic", out.dtype)
    for _ in range(steps):
        gpu.gemm(now, now, gram, tall, not tall, False)
        gpu.gemm(gram, gram, factor, False, True, False)
        gpu.launch(quintic, *flat_packs(gram.size, gram.dtype), gram, factor, *QUINTIC, side, gram.size)
        gpu.gemm(*((now, factor) if tall else (factor, now)), then, False, False, False)
        now, then = then, now


def muon_step(
    gpu: Launcher,
    weights: Array,
    update: Array,
    places: Array,
    settings: Array,
    scale: float,
    narrow: Array | None,
    flag: Array | None,
    sums: Array | None,
) -> None:
    kernel = Kernel.of("muon", "muon_step", update.dtype)
    _by_chunk(gpu, kernel, update, weights, update, narrow, places, settings, scale, flag, sums)


def _by_chunk(gpu: Launcher, kernel: Kernel, stack: Array, *arguments: Array | float | None) -> None:
    """A block for each chunk of each matrix. The kernel's last argument is the size of one."""
    count, rows, columns = stack.shape
    gpu.launch(kernel, count * blocks(rows * columns, CHUNK), CHUNK_THREADS, *arguments, rows * columns)


def fingerprint(gpu: Launcher, weights: Array, chunks: Array, sums: Array) -> None:
    kernel = Kernel.of("fingerprint", "fingerprint", weights.dtype)
    gpu.launch(kernel, sums.size, CHUNK_THREADS, weights, chunks, sums)
