"""Launches of `kernels/embedding.cu`, `transpose.cu` and `strided.cu`."""

import itertools
import math
from typing import NamedTuple

from gpudrop.backend.array import Array, Shape
from gpudrop.backend.cuda.device import WARP, Kernel, Launcher, blocks, flat_packs, pack, row_packs
from gpudrop.backend.cuda.dropout import NO_MASK, dropout
from gpudrop.backend.cuda.gpu import Gpu
from gpudrop.backend.ops import Mask, Slices

_BUCKET_WARPS, _BUCKET_PACKS = 4, 4

_AXES = 4  # that a strided copy walks


def embedding(
    gpu: Launcher,
    table: Array,
    ids: Array,
    out: Array,
    cursor: Array | None,
    mask: Mask | None,
    flag: Array | None,
) -> None:
    """Of a table on the host, only the rows that are wanted cross to the card."""
    if table.on_host and not table.memory.is_pinned:  # which the card cannot reach
        if isinstance(gpu, Gpu):
            out.write(gpu.on_host(table)[ids.read()])
        if cursor is not None and mask is not None:
            dropout(gpu, out, out, cursor, mask, flag)
        return
    rows, width = out.shape
    kernel = Kernel.of("embedding", "embedding", table.dtype)
    gpu.launch(
        kernel, *row_packs(rows, width, out.dtype), table, ids, out, flag, width, cursor, *(mask or NO_MASK)
    )


def embedding_backward(
    gpu: Launcher,
    dout: Array,
    ids: Array,
    order: Array,
    bucket_ends: Array,
    dtable: Array,
    cursor: Array | None,
    mask: Mask | None,
) -> None:
    rows, width = dout.shape
    kernel = Kernel.of("embedding", "embedding_backward", dout.dtype)
    grid = rows, blocks(width, _BUCKET_PACKS * WARP * pack(dout.dtype))
    gpu.launch(
        kernel,
        grid,
        _BUCKET_WARPS * WARP,
        dout,
        ids,
        order,
        bucket_ends,
        dtable,
        width,
        cursor,
        *(mask or NO_MASK),
    )


def transpose(gpu: Launcher, x: Array, out: Array) -> None:
    rows, columns = x.shape
    tiles = blocks(rows, WARP) * blocks(columns, WARP)
    gpu.launch(Kernel.of("transpose", "transpose", x.dtype), tiles, 8 * WARP, x, out, rows, columns)


class _Axis(NamedTuple):
    side: int
    read: int  # the strides
    written: int


def strided_copy(
    gpu: Launcher, x: Array, out: Array, source: Slices, target: Slices, axes: Shape | None
) -> None:
    (start, reads), (place, writes) = _part(x, source), _part(out, target)
    walk: list[_Axis] = []
    for axis, (side, written) in zip(axes or range(len(reads)), writes, strict=True):
        read = reads[axis][1] if reads[axis][0] == side else 0
        if side == 0:
            return
        if walk and (walk[-1].read, walk[-1].written) == (side * read, side * written):
            walk[-1] = _Axis(walk[-1].side * side, read, written)  # neighbours that run on become one
        elif side > 1:
            walk.append(_Axis(side, read, written))
    _copy_along(gpu, x, start, out, place, walk)


def _copy_along(gpu: Launcher, x: Array, start: int, out: Array, place: int, walk: list[_Axis]) -> None:
    if len(walk) > _AXES:
        shortest = min(walk[:-1])
        rest = [axis for axis in walk if axis is not shortest]
        for i in range(shortest.side):
            _copy_along(gpu, x, start + i * shortest.read, out, place + i * shortest.written, rest)
        return
    sides, reads, writes = zip(*[_Axis(1, 1, 1)] * (_AXES - len(walk)), *walk, strict=True)
    size = math.prod(sides[:-1]) * blocks(sides[-1], pack(x.dtype)) * pack(x.dtype)
    # A 64-bit argument is passed unsigned.
    taken, put = ([stride % 2**64 for stride in strides] for strides in (reads, writes))
    kernel = Kernel.of("strided", "strided_copy", x.dtype)
    gpu.launch(kernel, *flat_packs(size, x.dtype), x, start, *taken, out, place, *put, *sides)


def _part(array: Array, slices: Slices) -> tuple[int, list[tuple[int, int]]]:
    """The first element of `array[slices]`, and the side and the stride of each axis."""
    start, axes = 0, []
    for axis, (side, chosen) in enumerate(itertools.zip_longest(array.shape, slices)):
        indices, stride = range(side)[chosen or slice(None)], math.prod(array.shape[axis + 1 :])
        start += indices.start * stride
        axes.append((len(indices), indices.step * stride))
    return start, axes
