"""Comparing elements, and choosing between them. A comparison gives 1 or 0, and has no gradient."""

from dataclasses import dataclass

from gpudrop.autograd.arithmetic import alike, binary, broadcast_shape, sum_to
from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Operand, Tensor, method
from gpudrop.backend.array import Array
from gpudrop.backend.ops import Binary
from gpudrop.base.errors import InputError


@method
def compare(kind: Binary, a: Operand, b: Operand) -> Tensor:
    dtype, (a, b) = alike("a comparison", a, b)
    return Tensor(binary(kind, a.data, b.data, broadcast_shape("a comparison", a, b), dtype))


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition is not 0, and else `b`. The other one may be NaN there."""
    dtype, (condition, a, b) = alike("where", condition, a, b)
    shape, first = broadcast_shape("where", condition, a, b), condition.detach().data
    kept, others = binary("keep", a.data, first, shape, dtype), binary("drop", b.data, first, shape, dtype)
    return record(_Choice(first), [a, b], binary("add", kept, others))


def minimum(a: Operand, b: Operand) -> Tensor:
    """The lesser of each two elements. Where they are equal, the gradient goes to `a`."""
    dtype, (a, b) = alike("minimum", a, b)
    out = binary("min", a.data, b.data, broadcast_shape("minimum", a, b), dtype)
    return record(_Choice((a <= b).data), [a, b], out)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The greater of each two elements. Where they are equal, the gradient goes to `a`."""
    dtype, (a, b) = alike("maximum", a, b)
    out = binary("max", a.data, b.data, broadcast_shape("maximum", a, b), dtype)
    return record(_Choice((a >= b).data), [a, b], out)


def clip(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """`x` within its bounds. Its slope is 1 up to and at a bound."""
    if low is None and high is None:
        raise InputError("clip: needs a `low` or a `high` bound")
    if low is not None:
        x = maximum(x, low)
    if high is not None:
        x = minimum(x, high)
    return x


@dataclass
class _Choice:
    first: Array  # not 0 where the first input was chosen

    def backward(self, dout: Slot, da: Slot, db: Slot) -> None:
        g = dout.take()
        if da.wanted:
            da.add(sum_to(binary("keep", g, self.first), da.shape))
        if db.wanted:
            db.add(sum_to(binary("drop", g, self.first), db.shape))
