"""Normalisation over the last axis."""

from dataclasses import dataclass

import numpy as np

from gpudrop import checks
from gpudrop.autograd.arithmetic import alike, astype, mean
from gpudrop.autograd.masks import Draw, drop
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tape import record, record_several
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import DType, wide
from gpudrop.backend.ops import Mask
from gpudrop.errors import InputError


def rms_norm(x: Tensor, gain: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * gain`, with the statistics in float32 or better."""
    widened, gain = _operands("rms_norm", x, gain)
    return norm(widened, gain, checks.real("eps", eps, least=0), x.element)


def layer_norm(
    x: Tensor, gain: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """The RMS norm of `x` less its mean, plus `bias`."""
    widened, gain = _operands("layer_norm", x, gain)
    centred = widened - mean(widened, -1, keepdims=True)
    y = norm(centred, gain, checks.real("eps", eps, least=0), widened.element)
    return astype(y if bias is None else y + bias, x.dtype)


def norm(x: Tensor, gain: Tensor, eps: float, dtype: DType) -> Tensor:
    """The RMS norm of a wide `x`, rounded to `dtype`."""
    rows, scale = x.data.matrix(), gain.wide_data
    y, rstd = rows.like(x.shape, dtype), rows.like(rows.shape[:1])
    ops.rmsnorm(rows, scale, y.matrix(), rstd, eps)
    return record(_Norm(rows, scale, rstd), [x, gain], y)


@dataclass
class _Norm:
    x: Array
    gain: Array
    rstd: Array

    def backward(self, dy: Slot, dx: Slot, dgain: Slot) -> None:
        through = self.x.like()
        with dgain.accumulator() as total:
            ops.rmsnorm_backward(dy.take().matrix(), self.x, self.gain, self.rstd, through, total)
        dx.add(through)


def drop_add_norm(x: Tensor, branch: Tensor, draw: Draw | None, gain: Tensor, eps: float) -> list[Tensor]:
    """`total = x + dropout(branch)` and its RMS norm. The fused form is one kernel, and stores no mask."""
    if draw is not None and draw.explicit:
        summed = x + drop(branch, draw)
        return [summed, norm(summed, gain, eps, branch.element)]
    cursor, mask, flag = (None, None, None) if draw is None else draw[:3]
    rows, scale = x.data.matrix(), gain.wide_data
    total, y, rstd = x.data.like(), branch.data.like(), rows.like(rows.shape[:1])
    ops.rmsnorm(rows, scale, y.matrix(), rstd, eps, branch.data.matrix(), total.matrix(), cursor, mask, flag)
    return record_several(
        _DropAddNorm(total.matrix(), scale, rstd, cursor, mask), [x, branch, gain], [total, y]
    )


@dataclass
class _DropAddNorm:
    total: Array
    gain: Array
    rstd: Array
    cursor: Array | None
    mask: Mask | None

    def backward(self, dtotal: Slot, dy: Slot, dx: Slot, dbranch: Slot, dgain: Slot) -> None:
        g, carried = dy.take().matrix(), dtotal.take().matrix() if dtotal.reached else None
        to_x, to_branch = self.total.like(), g.like()
        with dgain.accumulator() as total:
            ops.rmsnorm_backward(
                g, self.total, self.gain, self.rstd, to_x, total, carried, to_branch, self.cursor, self.mask
            )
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
