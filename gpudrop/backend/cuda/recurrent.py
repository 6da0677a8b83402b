"""Launches of `kernels/convolution.cu` and `delta.cu`."""

from typing import NamedTuple

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Argument, Kernel, Launcher, blocks, row_packs
from gpudrop.backend.cuda.sums import partial_sums
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.backend.ops import DELTA_CHUNK, MOST_TAPS, WIDEST_DELTA_HEAD, DeltaHeads

RUN = 64  # tokens. With fewer, those that two runs both read would add more than a tenth at four taps.
_MARK_THREADS = 256

_DELTA_THREADS = 128
_SCAN_VALUES, _STEP_VALUES = 64, 16  # of a block
SPAN = 64  # the chunks that backward has traces of at once. It changes no bit.
_GATES = 8  # the numbers for each token in `Gates`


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
    kernel = _convolution_kernel("convolution", x, taps)
    gpu.launch(kernel, *_channel_grid(rows * runs, channels), *arrays, *sizes, silu, runs, RUN)
    if state is not None:
        kernel = _convolution_kernel("convolution_keep", x, taps)
        gpu.launch(kernel, *_channel_grid(rows, channels), x, positions, starts, state, *sizes)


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
        kernel, arrays = (
            _convolution_kernel("convolution_backward", x, taps),
            (dout, x, weight, starts, dx, *partials),
        )
        gpu.launch(kernel, *_channel_grid(rows * runs, channels), *arrays, *sizes, silu, runs, RUN)


def document_marks(gpu: Launcher, positions: Array, starts: Array, marks: Array) -> None:
    kernel, tokens = Kernel.of("convolution", "document_marks", marks.dtype), starts.size
    gpu.launch(
        kernel,
        blocks(tokens, _MARK_THREADS),
        _MARK_THREADS,
        positions,
        starts,
        marks,
        tokens,
        starts.shape[1],
    )


def _convolution_kernel(function: str, x: Array, taps: int) -> Kernel:
    return Kernel.of("convolution", function, x.dtype, 4 if taps <= 4 else MOST_TAPS)


def _channel_grid(runs: int, channels: int) -> tuple[int, int]:
    """A thread has four channels in every dtype."""
    return row_packs(runs, channels, FLOAT32)


class _Layout(NamedTuple):
    length: int
    chunks: int
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    slices: int  # the blocks that share a head's values
    first: int  # of the chunks that a launch takes
    span: int

    @classmethod
    def of(cls, length: int, heads: DeltaHeads, values: int = _SCAN_VALUES) -> "_Layout":
        chunks = blocks(length, DELTA_CHUNK)
        return cls(length, chunks, *heads, blocks(heads.value_size, values), 0, chunks)


class _Prepared(NamedTuple):
    units: Array  # Q and K
    squares: Array  # T and P
    gates: Array


def delta_rule(
    gpu: Launcher,
    qkv: Array,
    beta_logit: Array,
    log_decay: Array,
    positions: Array,
    starts: Array,
    out: Array,
    heads: DeltaHeads,
    state: Array | None,
) -> None:
    (rows, length, _), given = qkv.shape, (qkv, beta_logit, log_decay, positions, starts)
    if state is not None and length == 1:
        layout = _Layout.of(length, heads, _STEP_VALUES)
        _launch_delta(gpu, "delta_step", rows * heads.value * layout.slices, layout, *given, out, state)
        return
    layout = _Layout.of(length, heads)
    _scan(gpu, layout, qkv, _prepare(gpu, layout, *given), out, None, state, state, backward=False)


def delta_rule_backward(
    gpu: Launcher,
    dout: Array,
    qkv: Array,
    beta_logit: Array,
    log_decay: Array,
    positions: Array,
    starts: Array,
    dqkv: Array,
    dbeta_logit: Array,
    dlog_decay: Array,
    heads: DeltaHeads,
) -> None:
    rows, length, _ = qkv.shape
    layout = _Layout.of(length, heads)
    prepared = _prepare(gpu, layout, qkv, beta_logit, log_decay, positions, starts)
    spans = [
        layout._replace(first=first, span=min(SPAN, layout.chunks - first))
        for first in range(0, layout.chunks, SPAN)
    ]
    states: list[Array | None] = [None]  # as each span begins
    for span in spans[:-1]:
        states.append(log_decay.like((rows, heads.value, heads.value_size, heads.key_size)))
        _scan(gpu, span, qkv, prepared, None, None, *states[-2:], backward=False)

    shape = rows, spans[0].span, heads.value, layout.slices * _SCAN_VALUES, WIDEST_DELTA_HEAD + DELTA_CHUNK
    traces, dtraces, dstate = qkv.like(shape), qkv.like(shape), None
    for span, state in zip(reversed(spans), reversed(states), strict=True):
        _scan(gpu, span, qkv, prepared, None, traces, state, None, backward=False)
        _scan(gpu, span, dout, prepared, dqkv, dtraces, dstate, state, backward=True)
        dstate = state  # which its gradient has overwritten
        arrays = prepared.units, prepared.gates, traces, dtraces, dqkv, dbeta_logit, dlog_decay
        _launch_delta(gpu, "delta_gradients", rows * span.span * heads.key, span, dout, *arrays)


def _prepare(gpu: Launcher, layout: _Layout, qkv: Array, beta_logit: Array, *others: Array) -> _Prepared:
    chunks = qkv.shape[0] * layout.chunks
    prepared = _Prepared(
        qkv.like((chunks, layout.key_heads, 2, DELTA_CHUNK, WIDEST_DELTA_HEAD)),
        qkv.like((chunks, layout.heads, 2, DELTA_CHUNK, DELTA_CHUNK)),
        beta_logit.like((chunks, layout.heads, _GATES, DELTA_CHUNK)),
    )
    _launch_delta(
        gpu, "delta_prepare", chunks * layout.key_heads, layout, qkv, beta_logit, *others, *prepared
    )
    return prepared


def _scan(
    gpu: Launcher, layout: _Layout, given: Array, prepared: _Prepared, *results: Array | None, backward: bool
) -> None:
    kernel, grid = Kernel.of("delta", "delta_scan", given.dtype, int(backward)), layout.heads * layout.slices
    gpu.launch(kernel, given.shape[0] * grid, _DELTA_THREADS, given, *prepared, *results, *layout)


def _launch_delta(
    gpu: Launcher, function: str, grid: int, layout: _Layout, first: Array, *others: Argument
) -> None:
    gpu.launch(Kernel.of("delta", function, first.dtype), grid, _DELTA_THREADS, first, *others, *layout)
