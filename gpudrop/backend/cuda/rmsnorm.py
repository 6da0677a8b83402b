"""Launches of `kernels/rmsnorm.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.dropout import NO_MASK
from gpudrop.backend.cuda.grids import short_runs, threads_for
from gpudrop.backend.cuda.reduce import partial_sums
from gpudrop.backend.ops import Mask

_THREADS = 512


def rmsnorm(
    gpu: Launcher,
    x: Array,
    gain: Array,
    y: Array,
    rstd: Array,
    eps: float,
    branch: Array | None,
    total: Array | None,
    cursor: Array | None,
    mask: Mask | None,
    flag: Array | None,
    mean: Array | None,
    bias: Array | None,
    branch_bias: Array | None,
) -> None:
    (rows, width), biased = x.shape, any(one is not None for one in (mean, bias, branch_bias))
    kernel = Kernel.of("rmsnorm", "rmsnorm", y.dtype, x.dtype, int(biased))
    arrays = x, branch, branch_bias, gain, bias, total, y, mean, rstd, flag
    threads = threads_for(width, gain.dtype, _THREADS)
    gpu.launch(kernel, rows, threads, *arrays, width, eps, cursor, *(mask or NO_MASK))


def rmsnorm_backward(
    gpu: Launcher,
    dy: Array,
    total: Array,
    gain: Array,
    rstd: Array,
    dx: Array,
    dgain: Array | None,
    dtotal: Array | None,
    dbranch: Array | None,
    cursor: Array | None,
    mask: Mask | None,
    add: bool,
    mean: Array | None,
    dbias: Array | None,
    dbranch_bias: Array | None,
) -> None:
    (rows, width), biased = dy.shape, any(one is not None for one in (mean, dbias, dbranch_bias))
    kernel = Kernel.of("rmsnorm", "rmsnorm_backward", dy.dtype, dx.dtype, int(biased))
    (runs, each), threads = short_runs(rows), threads_for(width, gain.dtype, _THREADS)
    with partial_sums(gpu, (dgain, runs), (dbias, runs), (dbranch_bias, runs), add=add) as partials:
        arrays = dy, dtotal, total, gain, mean, rstd, dx, dbranch, *partials
        gpu.launch(kernel, runs, threads, *arrays, rows, each, width, cursor, *(mask or NO_MASK))
