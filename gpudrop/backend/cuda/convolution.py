"""Launches of `kernels/convolution.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.grids import blocks, row_packs
from gpudrop.backend.cuda.reduce import partial_sums
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.backend.ops import MOST_TAPS

RUN = 64  # tokens. With fewer, those that two runs both read would add more than a tenth at four taps.
_THREADS = 256


def convolution(
    gpu: Launcher,
    x: Array,
    weight: Array,
    positions: Array,
    starts: Array,
    out: Array,
    silu: bool,
    state: Array | None,
) -> None:
    (rows, length, channels), taps = out.shape, weight.shape[1]
    sizes, runs = (length, channels, taps, x.shape != out.shape), blocks(length, RUN)
    arrays = x, weight, positions, starts, out, state
    gpu.launch(
        _kernel("convolution", x, taps), *_grid(rows * runs, channels), *arrays, *sizes, silu, runs, RUN
    )
    if state is not None:
        kernel = _kernel("convolution_keep", x, taps)
        gpu.launch(kernel, *_grid(rows, channels), x, positions, starts, state, *sizes)


def convolution_backward(
    gpu: Launcher,
    dout: Array,
    x: Array,
    weight: Array,
    starts: Array,
    dx: Array,
    silu: bool,
    dweight: Array | None,
    add: bool,
) -> None:
    (rows, length, channels), taps = dout.shape, weight.shape[1]
    sizes, runs = (length, channels, taps, x.shape != dout.shape), blocks(length, RUN)
    with partial_sums(gpu, (dweight, rows * runs), add=add) as partials:
        kernel, arrays = _kernel("convolution_backward", x, taps), (dout, x, weight, starts, dx, *partials)
        gpu.launch(kernel, *_grid(rows * runs, channels), *arrays, *sizes, silu, runs, RUN)


def document_marks(gpu: Launcher, positions: Array, starts: Array, marks: Array) -> None:
    kernel, tokens = Kernel.of("convolution", "document_marks", marks.dtype), starts.size
    gpu.launch(kernel, blocks(tokens, _THREADS), _THREADS, positions, starts, marks, tokens, starts.shape[1])


def _kernel(function: str, x: Array, taps: int) -> Kernel:
    return Kernel.of("convolution", function, x.dtype, 4 if taps <= 4 else MOST_TAPS)


def _grid(runs: int, channels: int) -> tuple[int, int]:
    """A thread has four channels in every dtype."""
    return row_packs(runs, channels, FLOAT32)
