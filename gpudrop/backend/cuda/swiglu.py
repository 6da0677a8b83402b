"""Launches of `kernels/swiglu.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.grids import row_packs


def swiglu(gpu: Launcher, gate_up: Array, out: Array) -> None:
    rows, width = out.shape
    gpu.launch(
        Kernel.of("swiglu", "swiglu", out.dtype), *row_packs(rows, width, out.dtype), gate_up, out, width
    )


def swiglu_backward(gpu: Launcher, dout: Array, gate_up: Array, dgate_up: Array) -> None:
    rows, width = dout.shape
    kernel = Kernel.of("swiglu", "swiglu_backward", dout.dtype)
    gpu.launch(kernel, *row_packs(rows, width, dout.dtype), dout, gate_up, dgate_up, width)
