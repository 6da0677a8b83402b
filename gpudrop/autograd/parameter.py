"""Parameters: tensors that view a flat store of master weights, 16-bit weights and gradients."""

from __future__ import annotations

import itertools
import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.slot import Accumulator, Slot
from gpudrop.autograd.tensor import Tensor, as_numbers
from gpudrop.backend import ops
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import DType, HostArray, wide
from gpudrop.backend.offload.pager import in_pieces
from gpudrop.backend.offload.parts import NO_PART, Offload
from gpudrop.backend.ranges import Ranges, covers, union, without
from gpudrop.base.errors import InputError, StateError

# These numbers name things and never touch a result. They start at random so that a ticket from another
# process cannot pass for one of ours.
_serials = itertools.count(secrets.randbits(52))


class Gradient:
    """A store's gradient, which is zeroed without being written: the next backward overwrites it.

    Its `state` is the ranges of elements that count as zeros, whatever their memory holds. cuBLAS may round a product
    that overwrites otherwise than one that adds. So only zeroing and backward change the state, and a mere look never
    does.
    """

    def __init__(self, weights: Array, offload: Offload = NO_PART) -> None:
        self._weights, self._offload = weights, offload
        self.on_host = "gradients" in offload
        self.whole = range(weights.size)
        self.state: Ranges = (self.whole,)
        self._memory: Array | None = None

    def reserve(self) -> Array:
        """Its memory, which is made on first use: a model that only samples never pays for it."""
        if self._memory is None:
            self._memory = self._weights.backend.reserve(
                self._weights.shape, self._weights.dtype, "gradients", self._offload
            )
        return self._memory

    def zero(self, part: range) -> None:
        self.state = union(*self.state, part)

    def is_zeroed(self, part: range) -> bool:
        return covers(self.state, part)

    def values(self, part: range) -> Array:
        """To read, or to scale."""
        for zeroed in self.state:
            if both := range(max(zeroed.start, part.start), min(zeroed.stop, part.stop)):
                self.reserve()[both.start : both.stop].clear()
        return self.reserve()[part.start : part.stop]

    def accumulator(self, part: range) -> Accumulator:
        """For an op that is about to write all of `part` that is not padding."""
        add = not self.is_zeroed(part)
        total = self.values(part) if add else self.reserve()[part.start : part.stop]
        self.state = without(self.state, part)
        return Accumulator(total, add)


class Store:
    """Flat buffers that parameters share, so that one launch can update them all.

    The `weights` are the masters, and `narrow` is their 16-bit copy. A `frozen` store has only the one in `dtype`.
    The parts of the `offload` are on the host, where the copy that is computed with counts as `part`.
    """

    def __init__(
        self,
        backend: Backend,
        dtype: DType,
        size: int,
        *,
        frozen: bool = False,
        offload: Offload = NO_PART,
        part: str = "weights",
    ) -> None:
        self.backend, self.frozen, self.offload = backend, frozen, offload
        has_masters = not frozen and dtype != wide(dtype)
        working = backend.reserve((size,), dtype, part, offload)
        self.weights = backend.reserve((size,), wide(dtype), "masters", offload) if has_masters else working
        self.narrow = working if has_masters else None
        self.gradient = Gradient(self.weights, offload)
        self.serial = self.revision = next(_serials)
        self.in_open_group: Callable[[], bool] = lambda: False  # whether a trainer is summing its gradients
        self.has_stray_gradients = False  # from a backward that was no trainer's

    def round(self, part: range) -> None:
        """Make the 16-bit copy of some masters."""
        if self.narrow is not None:
            for masters, narrow in in_pieces(
                self.weights[part.start : part.stop], self.narrow[part.start : part.stop]
            ):
                ops.unary(masters, narrow, "copy")

    def touch(self) -> None:
        """Note that the weights changed. No revision is ever used twice."""
        self.revision = next(_serials)


class Seat(NamedTuple):
    """A matrix of this `shape` in memory has this `number` `among` those that its model trains. Muon stacks them."""

    shape: Shape
    number: int = 0
    among: int = 1


class Parameter(Tensor):
    """A tensor that keeps its gradient, and changes only through an optimizer, a restore or `assign`."""

    def __init__(
        self,
        store: Store,
        offset: int,
        shape: Shape,
        *,
        dtype: DType,
        transposed: bool = False,
        padding: int = 0,
    ) -> None:
        """A `transposed` matrix is stored column by column. The `padding` after it is zeros that nobody owns."""
        self.store = store
        self.offset = offset
        self.transposed, self.views_weights = transposed, not transposed
        self.reach = offset + math.prod(shape) + padding
        self._shape = shape
        self._stored_shape = shape[::-1] if transposed else shape
        self.seat = Seat(self._stored_shape) if len(shape) == 2 and self.size else None
        working = store.weights if store.narrow is None or dtype == store.weights.dtype else store.narrow
        super().__init__(self._within(working))
        if not store.frozen:
            self.slot = _ParameterSlot(working.view(offset, shape), store, self.part, transposed)

    @property
    def part(self) -> range:
        """Of the store, with the padding."""
        return range(self.offset, self.reach)

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def data(self) -> Array:
        return _transposed(self._data) if self.transposed else self._data

    @property
    def finest_data(self) -> Array:
        return self._upright(self._within(self.store.weights))

    @property
    def grad(self) -> Tensor:
        """A copy of the gradient so far, in float32 or better."""
        if self.store.frozen:
            raise StateError("a frozen weight has no gradient")
        stored = self.store.gradient.values(self.part).view(0, self._stored_shape)
        copy, zero = stored.like(), self.backend.zeros((), stored.dtype)
        ops.binary(stored, zero, copy, "add")  # so that its zeros are positive
        return Tensor(self._upright(copy))

    def numpy(self) -> HostArray:
        """A copy of the master weights, which are float32 when the dtype has 16 bits."""
        return self.read(self.store.weights, self.offset).astype(wide(self.element), copy=False)

    def assign(self, values: ArrayLike | Tensor) -> None:
        """Replace the values with others of the same shape."""
        self.write(self.store.weights, self.offset, values)
        self.store.round(range(self.offset, self.offset + self.size))
        self.store.touch()

    def read(self, flat: Array, offset: int) -> HostArray:
        """This parameter's part of a buffer that is laid out as the weights are, such as a moment."""
        stored = self.backend.show(flat.view(offset, self._stored_shape))
        return np.ascontiguousarray(stored.T) if self.transposed else stored

    def write(self, flat: Array, offset: int, values: ArrayLike | Tensor) -> None:
        host = as_numbers(values)
        if host.shape != self.shape:
            raise InputError(
                f"cannot assign values of shape {host.shape} to a parameter of shape {self.shape}"
            )
        flat.view(offset, self._stored_shape).write(host.T if self.transposed else host)

    def _within(self, flat: Array) -> Array:
        return flat.view(self.offset, self._stored_shape)

    def _upright(self, stored: Array) -> Array:
        return _transposed(stored) if self.transposed else stored


class _ParameterSlot(Slot):
    def __init__(self, like: Array, store: Store, part: range, transposed: bool) -> None:
        super().__init__(like)
        self.store = store
        self._part = part
        self._transposed = transposed

    def add(self, gradient: Array) -> None:
        gradient = gradient.reshape(*self.shape)
        if self._transposed:
            gradient = _transposed(gradient)
        stored = self.store.gradient.accumulator(self._part).for_adding().view(0, gradient.shape)
        ops.binary(stored, gradient, stored, "add")

    @contextmanager
    def accumulator(self) -> Iterator[Accumulator]:
        if self._transposed:
            with super().accumulator() as buffer:
                yield buffer
        else:
            total, add = self.store.gradient.accumulator(self._part)
            yield Accumulator(total.view(0, self.shape), add)


def _transposed(matrix: Array) -> Array:
    out = matrix.like(matrix.shape[::-1])
    ops.transpose(matrix, out)
    return out
