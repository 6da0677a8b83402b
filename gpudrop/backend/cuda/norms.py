"""Launches of `kernels/rmsnorm.cu` and `gated_norm.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher, blocks, short_runs, threads_for
from gpudrop.backend.cuda.dropout import NO_MASK
from gpudrop.backend.cuda.sums import partial_sums
from gpudrop.backend.ops import Mask

_THREADS = 512

_GATED_THREADS, _GATED_CELLS = 128, 8
_GATED_RUN = 32  # rows. The partial sums then add a fortieth to the bytes moved.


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


def gated_norm(gpu: Launcher, x: Array, gate: Array, gain: Array, y: Array, eps: float) -> None:
    (rows, size), lanes = x.shape, _lanes(gain.size)
    kernel = Kernel.of("gated_norm", "gated_norm", x.dtype)
    gpu.launch(
        kernel, blocks(rows * lanes, _GATED_THREADS), _GATED_THREADS, x, gate, gain, y, rows, size, lanes, eps
    )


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
    kernel, each = Kernel.of("gated_norm", "gated_norm_backward", x.dtype), 1 if dgain is None else _GATED_RUN
    runs = blocks(rows, each)
    with partial_sums(gpu, (dgain, runs), add=add) as partials:
        arrays = dy, x, gate, gain, dx, dgate, *partials
        gpu.launch(
            kernel,
            blocks(runs * lanes, _GATED_THREADS),
            _GATED_THREADS,
            *arrays,
            rows,
            each,
            size,
            lanes,
            eps,
        )


def _lanes(size: int) -> int:
    return 1 << (blocks(size, _GATED_CELLS) - 1).bit_length()
