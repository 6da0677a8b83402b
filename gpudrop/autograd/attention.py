"""Rotary positions and causal attention, over queries, keys and values that share one tensor."""

from dataclasses import dataclass

from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import wide
from gpudrop.backend.ops import Heads


def rope(qkv: Tensor, positions: Array, turns: Array, heads: Heads) -> Tensor:
    node = _Rope(positions.reshape(positions.size), turns, heads)
    return record(node, [qkv], node.rotate(qkv.data, inverse=False))


@dataclass
class _Rope:
    positions: Array
    turns: Array
    heads: Heads

    def rotate(self, qkv: Array, *, inverse: bool) -> Array:
        out = qkv.like()
        ops.rope(qkv.matrix(), self.positions, self.turns, out.matrix(), self.heads, inverse)
        return out

    def backward(self, dout: Slot, dqkv: Slot) -> None:
        dqkv.add(self.rotate(dout.take(), inverse=True))


def attention(qkv: Tensor, starts: Array, ends: Array, heads: Heads) -> Tensor:
    """Only each query's log-sum-exp is kept, and backward rebuilds the probabilities from it."""
    batch, length, _ = qkv.shape
    out = qkv.data.like((batch, length, heads.query * heads.size))
    lse = out.like((batch, heads.query, length), wide(out.dtype))
    ops.attention(qkv.data, starts, out, lse, heads)
    return record(_Attention(qkv.data, out, lse, starts, ends, heads), [qkv], out)


@dataclass
class _Attention:
    qkv: Array
    out: Array
    lse: Array
    starts: Array
    ends: Array
    heads: Heads

    def backward(self, dout: Slot, dqkv: Slot) -> None:
        through = self.qkv.like()
        ops.attention_backward(
            dout.take(), self.qkv, self.out, self.lse, self.starts, self.ends, through, self.heads
        )
        dqkv.add(through)


def cached_attention(qkv: Tensor, positions: Array, cache: Array, heads: Heads) -> Tensor:
    """Add these tokens to the cache, and attend over all of it. There is no gradient."""
    out = qkv.data.like((*qkv.shape[:2], heads.query * heads.size))
    ops.cache_store(qkv.data, positions, cache, heads)
    ops.decode(qkv.data, positions, cache, out, heads)
    return Tensor(out)
