"""Launches of `kernels/attention.cu`, for whatever the tensor-core kernels do not take."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda import flash_attention
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.grids import warp_rows
from gpudrop.backend.ops import Heads


def attention(gpu: Launcher, qkv: Array, starts: Array, out: Array, lse: Array, heads: Heads) -> None:
    if flash_attention.takes(gpu.card, heads, qkv, out):
        flash_attention.forward(gpu, qkv, starts, out, lse, heads)
    else:
        _launch(gpu, "attention", qkv, heads.query, heads, qkv, starts, out, lse)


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
) -> None:
    if flash_attention.takes(gpu.card, heads, dout, qkv, out, dqkv):
        flash_attention.backward(gpu, dout, qkv, out, lse, starts, ends, dqkv, heads)
    else:
        delta = lse.like()
        _launch(
            gpu,
            "attention_backward_queries",
            qkv,
            heads.query,
            heads,
            dout,
            qkv,
            out,
            lse,
            starts,
            dqkv,
            delta,
        )
        _launch(gpu, "attention_backward_keys", qkv, heads.kv, heads, dout, qkv, lse, delta, ends, dqkv)


def _launch(gpu: Launcher, function: str, qkv: Array, owners: int, heads: Heads, *arrays: Array) -> None:
    """A warp for each token in each of `owners` heads."""
    batch, length, _ = qkv.shape
    tasks, kernel = batch * owners * length, Kernel.of("attention", function, qkv.dtype)
    gpu.launch(kernel, *warp_rows(tasks, heads.size), *arrays, tasks, length, *heads, heads.size**-0.5)
