"""Launches of `kernels/muon.cu`, and of the products between them."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.grids import CHUNK_THREADS, blocks, flat_packs
from gpudrop.backend.ops import CHUNK, LEAST_NORM, QUINTIC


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
