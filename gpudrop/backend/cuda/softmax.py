"""Launches of `kernels/softmax.cu` and `cross_entropy.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Argument, Kernel, Launcher, blocks, threads_for

_THREADS = 256

_LOSS_THREADS = 512


def softmax(gpu: Launcher, x: Array, y: Array, logarithm: bool) -> None:
    _block_a_row(gpu, "softmax", x, x, y, logarithm)


def softmax_backward(gpu: Launcher, dy: Array, y: Array, dx: Array, logarithm: bool) -> None:
    _block_a_row(gpu, "softmax_backward", y, dy, y, dx, logarithm)


def log_probabilities(gpu: Launcher, logits: Array, targets: Array, out: Array, lse: Array) -> None:
    _block_a_row(gpu, "log_probabilities", logits, logits, targets, out, lse)


def log_probabilities_backward(
    gpu: Launcher, dout: Array, logits: Array, targets: Array, lse: Array, dlogits: Array
) -> None:
    _block_a_row(gpu, "log_probabilities_backward", logits, dout, logits, targets, lse, dlogits)


def softmax_step(
    gpu: Launcher, scores: Array, maximum: Array, total: Array, weights: Array, correction: Array
) -> None:
    _block_a_row(gpu, "softmax_step", scores, scores, maximum, total, weights, correction)


def softmax_merge(
    gpu: Launcher,
    maximum: Array,
    total: Array,
    later_maximum: Array,
    later_total: Array,
    ours: Array,
    theirs: Array,
) -> None:
    _thread_a_row(gpu, "softmax_merge", maximum, total, later_maximum, later_total, ours, theirs)


def softmax_read(gpu: Launcher, maximum: Array, total: Array, reciprocal: Array, lse: Array) -> None:
    _thread_a_row(gpu, "softmax_read", maximum, total, reciprocal, lse)


def _block_a_row(gpu: Launcher, function: str, matrix: Array, *arguments: Argument) -> None:
    rows, width = matrix.shape
    threads = threads_for(width, matrix.dtype, _THREADS)
    gpu.launch(Kernel.of("softmax", function, matrix.dtype), rows, threads, *arguments, width)


def _thread_a_row(gpu: Launcher, function: str, *arrays: Array) -> None:
    rows = arrays[0].size
    gpu.launch(
        Kernel.of("softmax", function, arrays[0].dtype), blocks(rows, _THREADS), _THREADS, *arrays, rows
    )


def cross_entropy(
    gpu: Launcher,
    logits: Array,
    targets: Array,
    count: Array,
    losses: Array,
    vocab: int,
    upstream: Array | None,
    cap: float | None,
) -> None:
    rows, width = logits.shape
    kernel = Kernel.of("cross_entropy", "cross_entropy", logits.dtype, int(cap is not None))
    threads = threads_for(width, logits.dtype, _LOSS_THREADS)
    gpu.launch(kernel, rows, threads, logits, targets, count, upstream, losses, vocab, width, cap or 0.0)


def mean_loss(gpu: Launcher, losses: Array, count: Array, out: Array) -> None:
    gpu.launch(
        Kernel.of("cross_entropy", "mean_loss", out.dtype), 1, _LOSS_THREADS, losses, count, out, losses.size
    )
