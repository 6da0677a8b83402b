"""Launches of `kernels/attention.cu`, for whatever the tensor-core kernels do not take."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda import flash_attention
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.dropout import NO_MASK
from gpudrop.backend.cuda.grids import warp_rows
from gpudrop.backend.ops import Heads, Mask, Scoring


def attention(
    gpu: Launcher,
    qkv: Array,
    starts: Array,
    ends: Array,
    out: Array,
    lse: Array,
    heads: Heads,
    scoring: Scoring,
    cursor: Array | None,
    mask: Mask | None,
) -> None:
    if flash_attention.takes(gpu.card, heads, qkv, out):
        flash_attention.forward(gpu, qkv, starts, ends, out, lse, heads, scoring, cursor, mask)
    else:
        _launch(
            gpu, "attention", qkv, heads, scoring, heads.query, (qkv, starts, ends, out, lse), cursor, mask
        )


def attention_backward(
    gpu: Launcher,
    dout: Array,
    qkv: Array,
    out: Array,
    lse: Array,
    starts: Array,
    ends: Array,
    dqkv: Array,
    heads: Heads,
    scoring: Scoring,
    cursor: Array | None,
    mask: Mask | None,
) -> None:
    if flash_attention.takes(gpu.card, heads, dout, qkv, out, dqkv):
        flash_attention.backward(gpu, dout, qkv, out, lse, starts, ends, dqkv, heads, scoring, cursor, mask)
    else:
        delta = lse.like()
        of_queries = dout, qkv, out, lse, starts, ends, dqkv, delta
        of_keys = dout, qkv, lse, delta, starts, ends, dqkv
        _launch(gpu, "attention_backward_queries", qkv, heads, scoring, heads.query, of_queries, cursor, mask)
        _launch(gpu, "attention_backward_keys", qkv, heads, scoring, heads.kv, of_keys, cursor, mask)


def _launch(
    gpu: Launcher,
    function: str,
    qkv: Array,
    heads: Heads,
    scoring: Scoring,
    owners: int,
    arrays: tuple[Array, ...],
    cursor: Array | None,
    mask: Mask | None,
) -> None:
    """A warp for each token in each of `owners` heads."""
    batch, length, _ = qkv.shape
    tasks = batch * owners * length
    kernel = Kernel.of("attention", function, qkv.dtype, int(cursor is not None))
    sizes = tasks, length, *heads, *scoring.reach(length), scoring.factor(heads)
    gpu.launch(kernel, *warp_rows(tasks, heads.size), *arrays, *sizes, cursor, *(mask or NO_MASK))
