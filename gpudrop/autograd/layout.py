"""Moving elements about: slices, transposes and concatenation. Arrays are contiguous, so each one copies."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from gpudrop.autograd.arithmetic import alike, astype, axes_of
from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Operand, Tensor, method
from gpudrop.backend import ops, watch
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.ops import Slices
from gpudrop.base.errors import InputError


@method
def sliced(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, by NumPy's basic indexing."""
    items = index if isinstance(index, tuple) else (index,)
    for item in items:
        if isinstance(item, bool) or not (item is None or item is ... or isinstance(item, Integral | slice)):
            raise InputError(
                f"a tensor is indexed by whole numbers, slices, None and ..., not by a {type(item).__name__}; "
                "`embedding` and `log_probabilities` pick by ids"
            )
    outline = np.broadcast_to(0, x.shape)
    try:
        shape = outline[items].shape
    except (IndexError, TypeError, ValueError) as error:
        raise InputError(f"cannot index a tensor of shape {x.shape}: {error}") from None
    given, slices = [item for item in items if item is not None], list[slice]()
    for item in given:
        if item is ...:
            slices += [slice(None)] * (x.ndim - len(given) + 1)
        else:
            slices.append(item if isinstance(item, slice) else slice(int(item), int(item) + 1 or None))
    node = _Sliced(tuple(slices), outline[tuple(slices)].shape)
    return record(node, [x], _part(x.data, node.slices, node.shape).reshape(*shape))


@dataclass
class _Sliced:
    slices: Slices
    shape: Shape

    def backward(self, dy: Slot, dx: Slot) -> None:
        through = dx.backend.zeros(dx.shape, dx.dtype)
        ops.strided_copy(dy.take().reshape(*self.shape), through, target=self.slices)
        dx.add(through)


@method
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Axis `i` of the result is axis `axes[i]` of `x`. By default the axes are reversed."""
    order = axes_of("transpose", x, axes)
    if len(order) != x.ndim:
        raise InputError(f"transpose: {axes!r} must name each axis of a tensor of shape {x.shape} once")
    order = order[::-1] if axes is None else order
    return record(_Transposed(order), [x], _permuted(x.data, order))


@dataclass
class _Transposed:
    axes: Shape

    def backward(self, dy: Slot, dx: Slot) -> None:
        dx.add(_permuted(dy.take(), tuple(map(self.axes.index, range(len(self.axes))))))


def concatenate(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Tensors end to end along `axis`. Their other sides must agree."""
    if not isinstance(tensors, list | tuple) or not tensors:
        raise InputError("concatenate: needs a list of one tensor or more")
    dtype, parts = alike("concatenate", *tensors)
    (axis,) = axes_of("concatenate", parts[0], (axis,))
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    if any(part.ndim <= axis or part.shape != (*before, part.shape[axis], *after) for part in parts):
        shapes = " and ".join(str(part.shape) for part in parts)
        raise InputError(f"concatenate: shapes {shapes} may differ only along axis {axis}")
    parts = [astype(part, dtype.name) for part in parts]
    edges = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    places = [(*[slice(None)] * axis, slice(*ends)) for ends in itertools.pairwise(edges)]
    out = parts[0].backend.empty((*before, edges[-1], *after), dtype)
    if watch.observer.get():  # it looks at the whole of `out` after each part
        out.clear()
    for part, place in zip(parts, places, strict=True):
        ops.strided_copy(part.data, out, target=place)
    return record(_Concatenated(places), parts, out)


@dataclass
class _Concatenated:
    places: Sequence[Slices]

    def backward(self, dout: Slot, *dparts: Slot) -> None:
        g = dout.take()
        for place, dpart in zip(self.places, dparts, strict=True):
            if dpart.wanted:
                dpart.add(_part(g, place, dpart.shape))


def _part(x: Array, slices: Slices, shape: Shape) -> Array:
    out = x.like(shape)
    ops.strided_copy(x, out, source=slices)
    return out


def _permuted(x: Array, axes: Shape) -> Array:
    out = x.like(tuple(x.shape[axis] for axis in axes))
    if axes == (1, 0):
        ops.transpose(x, out)  # which reads and writes along rows
    else:
        ops.strided_copy(x, out, axes=axes)
    return out
