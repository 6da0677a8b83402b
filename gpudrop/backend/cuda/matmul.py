"""Matrix products, by cuBLAS."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Launcher


def matmul(
    gpu: Launcher, a: Array, b: Array, out: Array, transpose_a: bool, transpose_b: bool, add: bool
) -> None:
    if a.size and b.size:
        gpu.gemm(a, b, out, transpose_a, transpose_b, add)
    elif not add:
        out.clear()
