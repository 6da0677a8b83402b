"""Launches of `kernels/rope.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.grids import row_packs
from gpudrop.backend.ops import Heads


def rope(
    gpu: Launcher, qkv: Array, positions: Array, turns: Array, out: Array, heads: Heads, inverse: bool
) -> None:
    rows, width = qkv.shape
    kernel, rotated = Kernel.of("rope", "rope", qkv.dtype), (heads.query + heads.kv) * heads.size
    gpu.launch(
        kernel,
        *row_packs(rows, width, turns.dtype),
        qkv,
        positions,
        turns,
        out,
        width,
        rotated,
        heads.size,
        inverse,
    )
