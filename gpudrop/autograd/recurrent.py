"""The parts of recurrent blocks: the short causal convolution, the gated delta rule, and the gated norm after it."""

from dataclasses import dataclass
from typing import Literal

from numpy.typing import ArrayLike

from gpudrop.autograd.arithmetic import alike, astype
from gpudrop.autograd.documents import places, state_of
from gpudrop.autograd.recompute import offering
from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot, accumulating
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import wide
from gpudrop.backend.ops import DeltaHeads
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


def gated_delta_rule(
    qkv: Tensor,
    beta_logit: Tensor,
    log_decay: Tensor,
    documents: Tokens | ArrayLike | None = None,
    *,
    key_heads: int | None = None,
    key_size: int | None = None,
    state: object = None,
) -> Tensor:
    """Gated DeltaNet's recurrence within each document: `[rows, length, heads * value size]`.

    The last axis of `qkv` holds the query heads, the key heads and the value heads. `beta_logit` and `log_decay` are
    `[rows, length, heads]`, with a number for each value head. Neighbouring value heads share one of the `key_heads`
    queries and keys, which by default are as many and as large as they. Each head has a matrix `S`, at first zero:

        S *= exp(log_decay);  S += sigmoid(beta_logit) * outer(v - S @ k, k);  out = S @ q / sqrt(key_size)

    `q` and `k` are first scaled to length 1. Only the inputs are kept for backward. In decoding, `S` is kept in a
    state, which a `State()` may name.
    """
    _, (qkv, beta_logit, log_decay) = alike("gated_delta_rule", qkv, beta_logit, log_decay)
    heads = _layout(qkv, beta_logit, log_decay, key_heads, key_size)
    beta_logit, log_decay = (astype(gate, wide(qkv.element).name) for gate in (beta_logit, log_decay))
    given = qkv.data, beta_logit.data, log_decay.data, *places("gated_delta_rule", qkv, documents)
    earlier = state_of(qkv, documents, state, (heads.value, heads.value_size, heads.key_size))
    out = qkv.data.like((*qkv.shape[:2], heads.value * heads.value_size))
    ops.delta_rule(*given, out, heads, earlier)
    if earlier is not None:
        return Tensor(out)
    return record(_DeltaRule(*given, heads), [qkv, beta_logit, log_decay], out)


@dataclass
class _DeltaRule:
    qkv: Array
    beta_logit: Array
    log_decay: Array
    positions: Array
    starts: Array
    heads: DeltaHeads

    def backward(self, dout: Slot, *dinputs: Slot) -> None:
        inputs = self.qkv, self.beta_logit, self.log_decay
        through = self.qkv.like(), self.beta_logit.like(), self.log_decay.like()
        ops.delta_rule_backward(dout.take(), *inputs, self.positions, self.starts, *through, self.heads)
        for slot, gradient in zip(dinputs, through, strict=True):
            slot.add(gradient)


def _layout(
    qkv: Tensor, beta_logit: Tensor, log_decay: Tensor, key_heads: int | None, key_size: int | None
) -> DeltaHeads:
    if qkv.ndim != 3 or not qkv.size:
        raise InputError(f"gated_delta_rule: needs qkv of [rows, length, width], not shape {qkv.shape}")
    if beta_logit.shape != log_decay.shape or log_decay.shape[:-1] != qkv.shape[:2] or not log_decay.size:
        raise InputError(
            f"gated_delta_rule: beta_logit and log_decay must both be [{qkv.shape[0]}, {qkv.shape[1]}, heads], "
            f"not {beta_logit.shape} and {log_decay.shape}"
        )
    heads, width = log_decay.shape[2], qkv.shape[2]
    keys = heads if key_heads is None else checks.whole("key_heads", key_heads)
    if heads % keys:
        raise InputError(f"gated_delta_rule: the heads ({heads}) must be a multiple of key_heads ({keys})")
    size = width // (2 * keys + heads) if key_size is None else checks.whole("key_size", key_size)
    value_size, spare = divmod(width - 2 * keys * size, heads)
    if spare or min(size, value_size) < 1 or (key_size is None and value_size != size):
        raise InputError(
            f"gated_delta_rule: a width of {width} is not 2 * {keys} * {key_size or 'size'} for the queries and "
            f"keys, and {heads} value heads"
        )
    if size > ops.WIDEST_DELTA_HEAD:
        raise InputError(
            f"gated_delta_rule: keys may have at most {ops.WIDEST_DELTA_HEAD} elements, not {size}"
        )
    return DeltaHeads(keys, heads, size, value_size)


def gated_rms_norm(x: Tensor, gate: Tensor, gain: Tensor, *, eps: float = 1e-6) -> Tensor:
    """`rms_norm(head, gain) * silu(gate)` in one pass, for each head in the last axis, which is as wide as `gain`."""
    dtype, (x, gate) = alike("gated_rms_norm", x, gate)
    _, (x, gain) = alike("gated_rms_norm", x, gain)
    if gain.ndim != 1 or not 1 <= gain.size <= ops.WIDEST_GATED_HEAD:
        raise InputError(
            f"gated_rms_norm: needs a gain of 1 to {ops.WIDEST_GATED_HEAD} elements, not shape {gain.shape}"
        )
    if x.shape != gate.shape or x.ndim == 0 or x.shape[-1] % gain.size:
        raise InputError(
            f"gated_rms_norm: x and the gate must both be [..., heads * {gain.size}], not {x.shape} and {gate.shape}"
        )
    x, gate = astype(x, dtype.name), astype(gate, dtype.name)
    heads = x.size // gain.size, gain.size
    eps = checks.real("eps", eps, least=0)
    node = _GatedNorm(x.data, gate.data.reshape(*heads), gain.wide_data, eps)
    return offering(node, record(node, [x, gate, gain], node.output()))


@dataclass
class _GatedNorm:
    x: Array
    gate: Array  # with a row for each head
    gain: Array
    eps: float

    def output(self) -> Array:
        y = self.gate.like()
        ops.gated_norm(self.x.reshape(*y.shape), self.gate, self.gain, y, self.eps)
        return y.reshape(*self.x.shape)

    def backward(self, dy: Slot, dx: Slot, dgate: Slot, dgain: Slot) -> None:
        to_x, to_gate = self.gate.like(), self.gate.like()
        upstream, x = dy.take().reshape(*to_x.shape), self.x.reshape(*to_x.shape)
        with accumulating(dgain) as ((total,), add):
            ops.gated_norm_backward(upstream, x, self.gate, self.gain, to_x, to_gate, self.eps, total, add)
        dx.add(to_x)
        dgate.add(to_gate)
