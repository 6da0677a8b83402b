"""The short causal convolution, with its activation or its gates."""

from dataclasses import dataclass
from typing import Literal

from numpy.typing import ArrayLike

from gpudrop.autograd.arithmetic import alike
from gpudrop.autograd.documents import places, state_of
from gpudrop.autograd.recompute import offering
from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot, accumulating
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.base import checks
from gpudrop.base.errors import InputError


def causal_convolution(
    x: Tensor,
    weight: Tensor,
    documents: Tokens | ArrayLike | None = None,
    *,
    activation: Literal["silu"] | None = None,
    gated: bool = False,
    state: object = None,
) -> Tensor:
    """Each channel's weighted sum over its last few tokens, within each document: `[rows, length, channels]`.

    `weight` is `[channels, taps]`, and its last tap is that of the token itself. If `gated`, the last axis of `x`
    holds three equal parts `before`, `after` and `values`, and the result is `after * convolution(before * values)`.
    The `activation` comes right after the sum. In decoding, the last inputs are kept in a state, which a
    `State()` may name.
    """
    _, (x, weight) = alike("causal_convolution", x, weight)
    if activation not in (None, "silu"):
        raise InputError(f"causal_convolution: activation must be 'silu' or None, not {activation!r}")
    if weight.ndim != 2 or not weight.size or weight.shape[1] > ops.MOST_TAPS:
        raise InputError(
            f"causal_convolution: needs a weight of [channels, 1 to {ops.MOST_TAPS} taps], not shape {weight.shape}"
        )
    channels, taps = weight.shape
    width = 3 * channels if checks.switch("gated", gated) else channels
    if x.ndim != 3 or not x.size or x.shape[2] != width:
        raise InputError(
            f"causal_convolution: needs [rows, length, {width}] for {channels} channels, not shape {x.shape}"
        )
    node = _Convolution(
        x.data, weight.wide_data, *places("causal_convolution", x, documents), bool(activation)
    )
    earlier = state_of(x, documents, state, (taps - 1, channels))
    if earlier is not None:
        return Tensor(node.output(earlier))
    return offering(node, record(node, [x, weight], node.output()))


@dataclass
class _Convolution:
    x: Array
    weight: Array
    positions: Array
    starts: Array
    silu: bool

    def output(self, state: Array | None = None) -> Array:
        out = self.x.like((*self.starts.shape, self.weight.shape[0]))
        ops.convolution(self.x, self.weight, self.positions, self.starts, out, self.silu, state)
        return out

    def backward(self, dout: Slot, dx: Slot, dweight: Slot) -> None:
        through = self.x.like()
        with accumulating(dweight) as ((total,), add):
            ops.convolution_backward(
                dout.take(), self.x, self.weight, self.starts, through, self.silu, total, add
            )
        dx.add(through)
