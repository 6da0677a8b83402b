"""Dropout as arithmetic: a mask that is regenerated, one that is a tensor, and one that the caller supplies."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.arithmetic import alike, combine
from gpudrop.autograd.recompute import once
from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import DType, wide
from gpudrop.backend.ops import Mask
from gpudrop.backend.select import select
from gpudrop.base import checks, rng
from gpudrop.base.errors import InputError, NonFiniteError


class Draw(NamedTuple):
    """All that a kernel needs to make one site's mask, now and again in backward."""

    cursor: Array
    mask: Mask
    flag: Array | None = None
    explicit: bool = False
    whole: int | None = None  # the elements of the whole mask, if this is only a tile's part of it


def arguments_of(draw: Draw | None) -> tuple[Array | None, Mask | None, Array | None]:
    """The `cursor`, `mask` and `flag` of an op that may drop on its way."""
    return (None, None, None) if draw is None else (draw.cursor, draw.mask, draw.flag)


def drop(x: Tensor, draw: Draw) -> Tensor:
    """`x` times the mask. Both forms give the same bits; only the explicit one stores the mask."""
    if draw.explicit:
        y = combine("mul", x, multiplier(draw, x.shape, x.element), x.element)
        if draw.flag is not None:
            ops.flag_nonfinite(y.data, draw.flag)
        return y
    values = x.data
    out = values.like()
    ops.dropout(values, out, draw.cursor, draw.mask, draw.flag)
    return record(_Dropout(draw.cursor, draw.mask), [x], out)


@dataclass
class _Dropout:
    cursor: Array
    mask: Mask

    def backward(self, dy: Slot, dx: Slot) -> None:
        g = dy.take()
        through = g.like()
        ops.dropout(g, through, self.cursor, self.mask)
        dx.add(through)


def multiplier(draw: Draw, shape: Shape, dtype: DType) -> Tensor:
    """The mask as an untracked tensor, in float32 or better."""
    out = draw.cursor.like(shape, wide(dtype))
    ops.dropout_mask(out, draw.cursor, draw.mask)
    return Tensor(out)


def check_finite(flag: Array) -> None:
    """This waits for the device."""
    if flag.read().item():
        raise NonFiniteError("an input or an output of dropout is NaN or infinite; no cursor has moved")


def upload_cursor(backend: Backend, position: int, p: float) -> Array:
    return backend.upload(rng.cursor_at(position, p))


def dropout_mask(
    shape: int | Shape,
    p: float,
    generator: rng.Generator,
    *,
    dtype: str = "float32",
    device: str | Backend = "auto",
) -> Tensor:
    """Draw a mask from `generator`: `1 / (1 - p)` where an element is kept, else 0.

    Below float64 the mask is float32, since 16 bits would round the scale.
    """
    p = checks.real("p", p, least=0, below=1)
    checks.instance("the generator", generator, rng.Generator)
    sides = tuple(checks.whole("each side", side, least=0) for side in np.atleast_1d(shape).tolist())
    backend = select(device)
    count = int(np.prod(sides, dtype=object))
    element = backend.dtype(dtype)
    cursor = upload_cursor(backend, once(lambda: generator.take(count)), p)
    return multiplier(Draw(cursor, Mask(generator.seed, 0)), sides, element)


def masked_dropout(x: Tensor, mask: ArrayLike, p: float, *, eps: float = 1e-6) -> Tensor:
    """`x / max(1 - p, eps)` where the boolean `mask` is true, and +0 elsewhere."""
    alike("masked_dropout", x)
    divisor = max(1 - checks.real("p", p, least=0, most=1), checks.real("eps", eps, above=0))
    kept = np.asarray(mask)
    if kept.dtype != bool or kept.shape != x.shape:
        raise InputError(
            f"masked_dropout: the mask must be boolean with shape {x.shape}, not {kept.dtype} with {kept.shape}"
        )
    return combine("keep", x, kept) / divisor


def inference_scale(x: Tensor, p: float) -> Tensor:
    """`(1 - p) * x`: the mean of dropout that does not rescale. Inverted dropout needs eval mode, not this."""
    alike("inference_scale", x)
    return x * (1 - checks.real("p", p, least=0, most=1))
