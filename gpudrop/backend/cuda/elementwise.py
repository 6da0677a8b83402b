"""Launches of `kernels/elementwise.cu` and `swiglu.cu`."""

import itertools
import math
from functools import lru_cache
from typing import get_args

from gpudrop.backend.array import Array, Shape
from gpudrop.backend.cuda.device import (
    Argument,
    Kernel,
    Launcher,
    blocks,
    flat_packs,
    long_runs,
    pack,
    row_packs,
)
from gpudrop.backend.cuda.sums import partial_sums
from gpudrop.backend.dtypes import DType
from gpudrop.backend.ops import Binary, Unary

_AXES = 3  # that the kernel broadcasts over


def unary(gpu: Launcher, x: Array, y: Array, kind: Unary) -> None:
    dtype = _narrowest(x, y)
    kernel, code = Kernel.of("elementwise", "unary", dtype), get_args(Unary).index(kind)
    gpu.launch(kernel, *flat_packs(x.size, dtype), x, x.dtype != dtype, y, y.dtype != dtype, x.size, code)


def unary_backward(gpu: Launcher, dy: Array, x: Array, dx: Array, kind: Unary) -> None:
    kernel, code = Kernel.of("elementwise", "unary_backward", x.dtype), get_args(Unary).index(kind)
    gpu.launch(kernel, *flat_packs(x.size, x.dtype), dy, x, dx, x.size, code)


def binary(gpu: Launcher, a: Array, b: Array, out: Array, kind: Binary) -> None:
    if out.size == 0:
        return
    a, b, out = map(Array.view, (a, b, out), (0, 0, 0), _merged_axes(a.shape, b.shape, out.shape))
    if len(out.shape) > _AXES:
        for index in range(out.shape[0]):
            left, right, result = (x if x.shape[0] == 1 else x[index : index + 1] for x in (a, b, out))
            binary(gpu, left, right, result, kind)
        return
    dtype = _narrowest(a, b, out)
    outer, middle, inner = out.shape
    grid = flat_packs(outer * middle * blocks(inner, pack(dtype)) * pack(dtype), dtype)
    arguments: list[Argument] = []
    for array, sizes in ((a, _strides(a.shape)), (b, _strides(b.shape)), (out, out.shape)):
        arguments += [array, array.dtype != dtype, *sizes]
    gpu.launch(Kernel.of("elementwise", "binary", dtype), *grid, *arguments, get_args(Binary).index(kind))


def _narrowest(*arrays: Array) -> DType:
    return min((array.dtype for array in arrays), key=lambda dtype: dtype.itemsize)


@lru_cache(1024)
def _merged_axes(*shapes: Shape) -> list[Shape]:
    """With as few axes as will do, but at least three: neighbours that broadcast alike become one."""
    padded = [(1,) * (len(shapes[-1]) - len(shape)) + shape for shape in shapes]
    axes = [sides for sides in zip(*padded, strict=True) if sides[-1] > 1]
    runs = [list(run) for _, run in itertools.groupby(axes, lambda sides: [side > 1 for side in sides])]
    return [
        (*[1] * (_AXES - len(runs)), *(math.prod(sides[index] for sides in run) for run in runs))
        for index in range(len(shapes))
    ]


@lru_cache(1024)
def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) if side > 1 else 0 for axis, side in enumerate(shape)]


def swiglu(gpu: Launcher, gate_up: Array, out: Array, gelu: bool, bias: Array | None) -> None:
    (rows, width), gated = out.shape, gate_up.shape != out.shape
    kernel = Kernel.of("swiglu", "swiglu", out.dtype, int(gelu or not gated or bias is not None))
    gpu.launch(kernel, *row_packs(rows, width, out.dtype), gate_up, bias, out, width, gelu, gated)


def swiglu_backward(
    gpu: Launcher,
    dout: Array,
    gate_up: Array,
    dgate_up: Array,
    gelu: bool,
    bias: Array | None,
    dbias: Array | None,
    add: bool,
) -> None:
    (rows, width), gated = dout.shape, gate_up.shape != dout.shape
    kernel = Kernel.of("swiglu", "swiglu_backward", dout.dtype, int(gelu or not gated or bias is not None))
    runs, each = (rows, 1) if dbias is None else long_runs(rows)
    with partial_sums(gpu, (dbias, runs), add=add) as partials:
        arrays = dout, gate_up, bias, dgate_up, *partials
        gpu.launch(kernel, *row_packs(runs, width, dout.dtype), *arrays, rows, each, width, gelu, gated)
