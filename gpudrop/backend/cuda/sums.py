"""Launches of `kernels/reduce.cu`."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher, blocks, pack, row_packs, short_runs, threads_for

_ROWS, _PACKS = 32, 8
_SEGMENT = 4096


def sum_middle(gpu: Launcher, x: Array, out: Array) -> None:
    outer, n, inner = x.shape
    if n == 0:
        out.clear()
        return
    segments = blocks(n, _SEGMENT)
    sums = out if segments == 1 else out.like((outer, segments, inner))
    if inner == 1:
        threads = threads_for(n, x.dtype, _ROWS * _PACKS)
        gpu.launch(Kernel.of("reduce", "sum_rows", x.dtype), outer * segments, threads, x, sums, n, _SEGMENT)
    else:
        _sum_columns(gpu, x, sums, _SEGMENT, add=False)
    if segments > 1:
        sum_middle(gpu, sums, out)


def document_sums(gpu: Launcher, x: Array, starts: Array, ends: Array, out: Array) -> None:
    gpu.launch(Kernel.of("reduce", "document_sums", x.dtype), x.size, 64, x, starts, ends, out, x.shape[1])


def bias_backward(gpu: Launcher, dy: Array, dbias: Array, add: bool) -> None:
    (rows, width), kernel = dy.shape, Kernel.of("reduce", "sum_runs", dy.dtype)
    runs, each = short_runs(rows)
    with partial_sums(gpu, (dbias, runs), add=add) as partials:
        gpu.launch(kernel, *row_packs(runs, width, dbias.dtype), dy, *partials, rows, each, width)


@contextmanager
def partial_sums(gpu: Launcher, *wanted: tuple[Array | None, int], add: bool) -> Iterator[list[Array | None]]:
    """For each total that is not None, so many rows for a kernel to fill. An ordered pass then sums them."""
    partials = [None if total is None else total.like((1, rows, total.size)) for total, rows in wanted]
    yield partials
    for partial, (total, rows) in zip(partials, wanted, strict=True):
        if partial is not None and total is not None and rows:
            _sum_columns(gpu, partial, total, rows, add=add)
        elif total is not None and not add:
            total.clear()


def _sum_columns(gpu: Launcher, x: Array, out: Array, each: int, *, add: bool) -> None:
    outer, n, inner = x.shape
    grid = outer * blocks(n, each) * blocks(inner, _PACKS * pack(x.dtype))
    gpu.launch(Kernel.of("reduce", "sum_columns", x.dtype), grid, _ROWS * _PACKS, x, out, n, inner, each, add)
