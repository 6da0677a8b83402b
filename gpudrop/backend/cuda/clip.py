"""Launches of `kernels/clip.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.grids import CHUNK_THREADS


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
