"""Arithmetic on tensors, with NumPy's broadcasting."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gpudrop.autograd.creation import tensor
from gpudrop.autograd.recompute import Kept, fetch, keep, when_needed
from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot, converted
from gpudrop.autograd.tensor import Axes, Operand, Tensor, method
from gpudrop.backend import ops
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import FLOAT32, DType, wide
from gpudrop.backend.ops import Binary
from gpudrop.base.errors import InputError


@method
def add(a: Operand, b: Operand) -> Tensor:
    return combine("add", a, b)


@method
def sub(a: Operand, b: Operand) -> Tensor:
    return combine("sub", a, b)


@method
def mul(a: Operand, b: Operand) -> Tensor:
    return combine("mul", a, b)


@method
def div(a: Operand, b: Operand) -> Tensor:
    return combine("div", a, b)


def combine(kind: Binary, a: Operand, b: Operand, dtype: DType | None = None) -> Tensor:
    """The result has `dtype`, or else the wider of the tensors' dtypes. Plain numbers widen nothing."""
    common, (a, b) = alike(kind, a, b)
    shape, left, right = broadcast_shape(kind, a, b), a.data, b.data
    out = binary(kind, left, right, shape, common if dtype is None else dtype)
    kept = () if kind in ("add", "sub") else (left, right)
    return record(_Binary(kind, *kept), [a, b], out)


@dataclass
class _Binary:
    kind: Binary
    a: Array | None = None
    b: Array | None = None

    def backward(self, dout: Slot, da: Slot, db: Slot) -> None:
        g = dout.take()
        if da.wanted:
            da.add(sum_to(g if self.b is None else binary(self.kind, g, self.b), da.shape))
        if db.wanted:
            if self.a is not None:
                g = binary("mul", g, self.a, dtype=wide(g.dtype))
            if self.b is not None and self.kind == "div":
                g = binary("div", binary("div", g, self.b), self.b)
            g = sum_to(g, db.shape)
            db.add(binary("mul", g, _constant(-1, g)) if self.kind in ("sub", "div") else g)


@method
def matmul(a: Operand, b: Operand) -> Tensor:
    """As NumPy's: the last two axes are a matrix, and those before them broadcast."""
    dtype, (a, b) = alike("matmul", a, b)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-2:][0]:
        raise InputError(f"matmul: needs shapes [..., k] and [..., k, n], not {a.shape} and {b.shape}")
    try:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise InputError(f"matmul: the leading axes of {a.shape} and {b.shape} do not broadcast") from None
    a, b = astype(a, dtype.name), astype(b, dtype.name)
    if b.ndim == 2:
        return product(a, b)
    if b.ndim == 1:
        return reshape(product(a, reshape(b, (b.size, 1))), a.shape[:-1])
    if a.ndim == 1:
        return reshape(matmul(reshape(a, (1, a.size)), b), (*stack, b.shape[-1]))
    return product(_broadcast(a, stack + a.shape[-2:]), _broadcast(b, stack + b.shape[-2:]))


def _broadcast(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    out = x.backend.empty(shape, x.element)
    ops.strided_copy(x.data.reshape(*[1] * (len(shape) - x.ndim), *x.shape), out)
    return record(_Broadcast(), [x], out)


@dataclass
class _Broadcast:
    def backward(self, dy: Slot, dx: Slot) -> None:
        dx.add(sum_to(dy.take(), dx.shape))


def product(x: Tensor, weight: Tensor, *, transposed: bool = False, dtype: DType | None = None) -> Tensor:
    """`x @ weight`, or `x @ weight.T`, for operands that are known to agree: one matrix, or two equal stacks."""
    values, matrix = x.data, weight.data
    y = values.like((*x.shape[:-1], weight.shape[-2 if transposed else -1]), dtype)
    multiply = partial(ops.matmul, _rows(values, matrix), matrix, _rows(y, matrix), transpose_b=transposed)
    node = _Product(keep(x) if weight.requires_grad else None, keep(weight), transposed)
    return when_needed(multiply, record(node, [x, weight], y))


@dataclass
class _Product:
    x: Kept | None  # only the weight's gradient needs it
    weight: Kept
    transposed: bool

    def backward(self, dy: Slot, dx: Slot, dweight: Slot) -> None:
        weight = fetch(self.weight)
        g = _rows(converted(dy.take(), weight.dtype), weight)
        if self.x is not None and dweight.wanted:
            self._to_weight(_rows(fetch(self.x), weight), g, dweight)
        if dx.wanted:
            through = g.like(dx.shape)
            ops.matmul(g, weight, _rows(through, weight), transpose_b=not self.transposed)
            dx.add(through)

    def _to_weight(self, x: Array, g: Array, dweight: Slot) -> None:
        first, second = (g, x) if self.transposed else (x, g)
        with dweight.accumulator() as (total, add):
            ops.matmul(first, second, total, transpose_a=True, add=add)


def _rows(x: Array, weight: Array) -> Array:
    """A single matrix takes all the rows of `x` in one product."""
    return x.matrix() if len(weight.shape) == 2 else x


@method
def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum over some axes, or all. It is taken, and returned, in float32 or better."""
    axes = axes_of("sum", x, axis)
    kept = tuple(1 if index in axes else side for index, side in enumerate(x.shape))
    shape = kept if keepdims else tuple(side for index, side in enumerate(x.shape) if index not in axes)
    total = converted(sum_to(x.data, kept), wide(x.element))
    return record(_Sum(kept), [x], _own(total, x).reshape(*shape))


@dataclass
class _Sum:
    kept: Shape

    def backward(self, dy: Slot, dx: Slot) -> None:
        g = dy.take().reshape(*self.kept)
        dx.add(binary("mul", g, _constant(1, g), dx.shape, dx.dtype))


@method
def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean over some axes, or all, in float32 or better."""
    return sum(x, axis, keepdims=keepdims) / math.prod(x.shape[index] for index in axes_of("mean", x, axis))


@method
def reshape(x: Tensor, shape: int | Shape) -> Tensor:
    """The same elements in another shape. One side may be -1."""
    alike("reshape", x)
    try:
        resolved = np.broadcast_to(0, x.size).reshape(shape).shape
    except (ValueError, TypeError):
        raise InputError(f"reshape: cannot give shape {shape} to a tensor of shape {x.shape}") from None
    return record(_PassThrough(), [x], _own(x.data, x).reshape(*resolved))


@method
def astype(x: Tensor, dtype: str) -> Tensor:
    """`x` in another dtype: between float32 and a 16-bit one."""
    target = x.backend.dtype(dtype)
    if target == x.element:
        return x
    if wide(target) not in (x.element, target) or wide(target) != wide(x.element):
        raise InputError(f"astype: converts between float32 and 16 bits, not from {x.dtype} to {target.name}")
    return record(_PassThrough(), [x], converted(x.data, target))


@dataclass
class _PassThrough:
    def backward(self, dy: Slot, dx: Slot) -> None:
        dx.add(dy.take())


def alike(name: str, *operands: Operand) -> tuple[DType, list[Tensor]]:
    """Check that operands can meet. Return the dtype of their result, and each of them as a tensor."""
    given = [operand for operand in operands if isinstance(operand, Tensor)]
    if not given:
        raise InputError(f"{name}: needs a tensor, not a {type(operands[0]).__name__}; see gpudrop.tensor")
    first = given[0]
    if any(other.backend is not first.backend for other in given):
        raise InputError(
            f"{name}: the tensors are on different devices: {', '.join(t.device for t in given)}"
        )
    found = {operand.element for operand in given}
    if len(found) > 1 and (len(found) > 2 or FLOAT32 not in found or {*map(wide, found)} != {FLOAT32}):
        raise InputError(f"{name}: cannot mix {' and '.join(sorted(dtype.name for dtype in found))}")
    tensors = [
        o if isinstance(o, Tensor) else tensor(o, dtype=wide(first.element).name, device=first.backend)
        for o in operands
    ]
    return first.element if len(found) == 1 else FLOAT32, tensors


def broadcast_shape(name: str, *tensors: Tensor) -> Shape:
    shapes = [tensor.shape for tensor in tensors]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def axes_of(name: str, x: Tensor, axis: int | Sequence[int] | None) -> tuple[int, ...]:
    """Some axes of `x`, or with None all of them, each counted from the first."""
    alike(name, x)
    try:
        return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    except (ValueError, TypeError):
        raise InputError(f"{name}: {axis!r} does not name axes of a tensor of shape {x.shape}") from None


def _own(array: Array, source: Tensor) -> Array:
    """A result never views a parameter's memory, which the next update will change."""
    return array.copy() if source.views_weights and array.memory is source.data.memory else array


def _constant(value: float, beside: Array) -> Array:
    return beside.backend.upload(np.array(value, wide(beside.dtype)))


def binary(kind: Binary, a: Array, b: Array, shape: Shape | None = None, dtype: DType | None = None) -> Array:
    out = a.like(shape, dtype)
    ops.binary(a, b, out, kind)
    return out


def sum_to(x: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape`: one pass for each run of neighbouring axes that it stretched."""
    sides = zip(x.shape, (1,) * (len(x.shape) - len(shape)) + shape, strict=True)
    runs = [
        (stretched, math.prod(side for side, _ in run))
        for stretched, run in itertools.groupby(sides, lambda pair: pair[0] != pair[1])
    ]
    outer = 1
    for index, (stretched, length) in enumerate(runs):
        if stretched:
            inner = math.prod(side for _, side in runs[index + 1 :])
            total = x.like((outer, inner), wide(x.dtype))
            ops.sum_middle(x.reshape(outer, length, inner), total)
            x = total
        else:
            outer *= length
    return x.reshape(*shape)


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """A bias that no neighbouring kernel adds, in the dtype of `x`.

    It and its gradients have the bits that a fused norm gives them.
    """
    if bias is None:
        return x
    out = x.data.like()
    ops.binary(x.data, bias.wide_data, out, "add")
    return record(_Biased(), [x, bias], out)


class _Biased:
    def backward(self, dy: Slot, dx: Slot, dbias: Slot) -> None:
        dx.add(gradient := dy.take())
        if dbias.wanted:
            with dbias.accumulator() as (total, add):
                ops.bias_backward(gradient.matrix(), total, add)
