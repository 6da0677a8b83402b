"""Launches of `kernels/fingerprint.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.grids import CHUNK_THREADS


def fingerprint(gpu: Launcher, weights: Array, chunks: Array, sums: Array) -> None:
    kernel = Kernel.of("fingerprint", "fingerprint", weights.dtype)
    gpu.launch(kernel, sums.size, CHUNK_THREADS, weights, chunks, sums)
