"""Launches of `kernels/optimizer.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.grids import CHUNK_THREADS, flat_packs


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
