"""Launches of `kernels/dropout.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher, flat_packs
from gpudrop.backend.ops import Mask

NO_MASK = Mask(0, 0)  # goes with a null cursor


def dropout_mask(gpu: Launcher, out: Array, cursor: Array, mask: Mask) -> None:
    kernel = Kernel.of("dropout", "dropout_mask", out.dtype)
    gpu.launch(kernel, *flat_packs(out.size, out.dtype), out, out.size, cursor, *mask)


def dropout(gpu: Launcher, x: Array, y: Array, cursor: Array, mask: Mask, flag: Array | None) -> None:
    kernel = Kernel.of("dropout", "dropout", x.dtype)
    gpu.launch(kernel, *flat_packs(x.size, x.dtype), x, y, flag, x.size, cursor, *mask)


def flag_nonfinite(gpu: Launcher, x: Array, flag: Array) -> None:
    gpu.launch(Kernel.of("dropout", "flag_nonfinite", x.dtype), *flat_packs(x.size, x.dtype), x, flag, x.size)
