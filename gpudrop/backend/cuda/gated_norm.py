"""Launches of `kernels/gated_norm.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.grids import blocks
from gpudrop.backend.cuda.reduce import partial_sums

_THREADS, _CELLS = 128, 8
_RUN = 32  # rows. The partial sums then add a fortieth to the bytes moved.


def gated_norm(gpu: Launcher, x: Array, gate: Array, gain: Array, y: Array, eps: float) -> None:
    (rows, size), lanes = x.shape, _lanes(gain.size)
    kernel = Kernel.of("gated_norm", "gated_norm", x.dtype)
    gpu.launch(kernel, blocks(rows * lanes, _THREADS), _THREADS, x, gate, gain, y, rows, size, lanes, eps)


def gated_norm_backward(
    gpu: Launcher,
    dy: Array,
    x: Array,
    gate: Array,
    gain: Array,
    dx: Array,
    dgate: Array,
    eps: float,
    dgain: Array | None,
    add: bool,
) -> None:
    (rows, size), lanes = x.shape, _lanes(gain.size)
    kernel, each = Kernel.of("gated_norm", "gated_norm_backward", x.dtype), 1 if dgain is None else _RUN
    runs = blocks(rows, each)
    with partial_sums(gpu, (dgain, runs), add=add) as partials:
        arrays = dy, x, gate, gain, dx, dgate, *partials
        gpu.launch(kernel, blocks(runs * lanes, _THREADS), _THREADS, *arrays, rows, each, size, lanes, eps)


def _lanes(size: int) -> int:
    return 1 << (blocks(size, _CELLS) - 1).bit_length()
