"""Launches of `kernels/delta.cu`."""

from typing import NamedTuple

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Argument, Kernel, Launcher
from gpudrop.backend.cuda.grids import blocks
from gpudrop.backend.ops import DELTA_CHUNK, WIDEST_DELTA_HEAD, DeltaHeads

_THREADS = 128
_SCAN_VALUES, _STEP_VALUES = 64, 16  # of a block
SPAN = 64  # the chunks that backward has traces of at once. It changes no bit.
_GATES = 8  # the numbers for each token in `Gates`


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
        _launch(gpu, "delta_step", rows * heads.value * layout.slices, layout, *given, out, state)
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
        _launch(gpu, "delta_gradients", rows * span.span * heads.key, span, dout, *arrays)


def _prepare(gpu: Launcher, layout: _Layout, qkv: Array, beta_logit: Array, *others: Array) -> _Prepared:
    chunks = qkv.shape[0] * layout.chunks
    prepared = _Prepared(
        qkv.like((chunks, layout.key_heads, 2, DELTA_CHUNK, WIDEST_DELTA_HEAD)),
        qkv.like((chunks, layout.heads, 2, DELTA_CHUNK, DELTA_CHUNK)),
        beta_logit.like((chunks, layout.heads, _GATES, DELTA_CHUNK)),
    )
    _launch(gpu, "delta_prepare", chunks * layout.key_heads, layout, qkv, beta_logit, *others, *prepared)
    return prepared


def _scan(
    gpu: Launcher, layout: _Layout, given: Array, prepared: _Prepared, *results: Array | None, backward: bool
) -> None:
    kernel, grid = Kernel.of("delta", "delta_scan", given.dtype, int(backward)), layout.heads * layout.slices
    gpu.launch(kernel, given.shape[0] * grid, _THREADS, given, *prepared, *results, *layout)


def _launch(
    gpu: Launcher, function: str, grid: int, layout: _Layout, first: Array, *others: Argument
) -> None:
    gpu.launch(Kernel.of("delta", function, first.dtype), grid, _THREADS, first, *others, *layout)
