"""Normalisation over the last axis."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpudrop.autograd.arithmetic import add_bias, alike, astype, mean
from gpudrop.autograd.masks import Draw, arguments_of, drop
from gpudrop.autograd.recompute import offering, when_needed
from gpudrop.autograd.recording import record, record_several, recording_to
from gpudrop.autograd.slot import Slot, accumulating, converted
from gpudrop.autograd.tensor import Tensor, wide_data_of
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import DType, wide
from gpudrop.backend.ops import Mask
from gpudrop.base import checks
from gpudrop.base.errors import InputError


def rms_norm(x: Tensor, gain: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * gain`, with the statistics in float32 or better."""
    widened, gain = _operands("rms_norm", x, gain)
    return norm(widened, Norm(gain, checks.real("eps", eps, least=0)), x.element)


def layer_norm(
    x: Tensor, gain: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """The RMS norm of `x` less its mean, plus `bias`."""
    widened, gain = _operands("layer_norm", x, gain)
    if bias is not None and np.shape(bias) != gain.shape:
        raise InputError(f"layer_norm: the bias has shape {np.shape(bias)}, but the gain has {gain.shape}")
    centred = widened - mean(widened, -1, keepdims=True)
    y = norm(centred, Norm(gain, checks.real("eps", eps, least=0)), widened.element)
    return astype(y if bias is None else y + bias, x.dtype)


class Norm(NamedTuple):
    """An RMS norm or, with a `bias`, a layer norm."""

    gain: Tensor
    eps: float
    bias: Tensor | None = None


def norm(x: Tensor, how: Norm, dtype: DType) -> Tensor:
    """The norm of `x`, rounded to `dtype`."""
    as_it_is = x.element == dtype and how.bias is None  # the one form that reads 16 bits
    x = x if as_it_is else astype(x, wide(dtype).name)
    node = _Norm.of(x.data, how, dtype)
    return offering(node, record(node, [x, how.gain, how.bias], node.output()))


@dataclass
class _Norm:
    x: Array
    gain: Array
    bias: Array | None
    mean: Array | None
    rstd: Array
    eps: float
    dtype: DType

    @classmethod
    def of(cls, x: Array, how: Norm, dtype: DType) -> "_Norm":
        gain, rstd = how.gain.wide_data, x.like(x.matrix().shape[:1], wide(dtype))
        return cls(
            x, gain, wide_data_of(how.bias), None if how.bias is None else rstd.like(), rstd, how.eps, dtype
        )

    def output(self) -> Array:
        y = self.x.like(dtype=self.dtype)
        ops.rmsnorm(
            self.x.matrix(), self.gain, y.matrix(), self.rstd, self.eps, mean=self.mean, bias=self.bias
        )
        return y

    def backward(self, dy: Slot, dx: Slot, dgain: Slot, dbias: Slot) -> None:
        rows = self.x.matrix()
        through = rows.like()
        with accumulating(dgain, dbias) as ((gains, biases), add):
            kept = rows, self.gain, self.rstd
            ops.rmsnorm_backward(
                dy.take().matrix(), *kept, through, gains, add=add, mean=self.mean, dbias=biases
            )
        dx.add(through)


class Branch(NamedTuple):
    """What is added to a residual stream: `dropout(values + bias)`."""

    values: Tensor
    bias: Tensor | None
    draw: Draw | None

    def whole(self) -> Tensor:
        biased = add_bias(self.values, self.bias)
        return biased if self.draw is None else drop(biased, self.draw)

    def joined(self, x: Tensor) -> Tensor:
        """`x + whole()`, with the same bits. Its backward needs no values, so a second call can skip the branch."""
        stream, out = x.data, x.data.like()

        def add() -> None:
            with recording_to(None):
                ops.binary(stream, self.whole().data, out, "add")

        return when_needed(add, record(_Joined(self.draw), [x, self.values, self.bias], out))


@dataclass
class _Joined:
    draw: Draw | None

    def backward(self, dout: Slot, dx: Slot, dvalues: Slot, dbias: Slot) -> None:
        dx.add(g := dout.take())
        g = converted(g, dvalues.dtype)
        if self.draw is not None:
            undropped, g = g, g.like()
            ops.dropout(undropped, g, self.draw.cursor, self.draw.mask)
        dvalues.add(g)
        if dbias.wanted:
            with dbias.accumulator() as (total, add):
                ops.bias_backward(g.matrix(), total, add)


def drop_add_norm(x: Tensor, branch: Branch, how: Norm, dtype: DType) -> list[Tensor]:
    """`total = x + branch` and its norm. The fused form is one kernel, and stores no mask."""
    values, bias, draw = branch
    if values.element != dtype or (draw is not None and draw.explicit):
        summed = x + branch.whole()
        return [summed, norm(summed, how, dtype)]
    cursor, mask, flag = arguments_of(draw)
    kept, y = _Norm.of(x.data.like(), how, dtype), values.data.like()
    ops.rmsnorm(
        x.data.matrix(),
        kept.gain,
        y.matrix(),
        kept.rstd,
        how.eps,
        branch=values.data.matrix(),
        total=kept.x.matrix(),
        cursor=cursor,
        mask=mask,
        flag=flag,
        mean=kept.mean,
        bias=kept.bias,
        branch_bias=wide_data_of(bias),
    )
    inputs = [x, values, how.gain, how.bias, bias]
    total, normed = record_several(_DropAddNorm(kept, cursor, mask), inputs, [kept.x, y])
    return [total, offering(kept, normed)]


@dataclass
class _DropAddNorm:
    norm: _Norm
    cursor: Array | None
    mask: Mask | None

    def backward(self, dtotal: Slot, dy: Slot, dx: Slot, dbranch: Slot, *dweights: Slot) -> None:
        g, kept, rows = dy.take().matrix(), self.norm, self.norm.x.matrix()
        to_x, to_branch = rows.like(), g.like()
        fused = dtotal.take().matrix() if dtotal.reached else None, to_branch, self.cursor, self.mask
        with accumulating(*dweights) as ((dgain, *dbiases), add):
            ops.rmsnorm_backward(g, rows, kept.gain, kept.rstd, to_x, dgain, *fused, add, kept.mean, *dbiases)
        dx.add(to_x)
        dbranch.add(to_branch)


def _operands(name: str, x: Tensor, gain: Tensor | None) -> tuple[Tensor, Tensor]:
    alike(name, x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise InputError(f"{name}: needs a last axis with elements, not shape {x.shape}")
    _, (x, gain) = alike(name, x, np.ones(x.shape[-1]) if gain is None else gain)
    if gain.shape != x.shape[-1:]:
        raise InputError(
            f"{name}: the gain has shape {gain.shape}, but the last axis has {x.shape[-1]} elements"
        )
    return astype(x, wide(x.element).name), gain
