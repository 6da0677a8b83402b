"""Launches of `kernels/transpose.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.grids import WARP, blocks


def transpose(gpu: Launcher, x: Array, out: Array) -> None:
    rows, columns = x.shape
    tiles = blocks(rows, WARP) * blocks(columns, WARP)
    gpu.launch(Kernel.of("transpose", "transpose", x.dtype), tiles, 8 * WARP, x, out, rows, columns)
