"""A typed, row-major view of memory on some backend."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gpudrop.backend.dtypes import DType, HostArray

Shape = tuple[int, ...]

ALIGNMENT = 256  # of every allocation, in bytes


class Owner(Protocol):
    """The part of a `Backend` that is reached through its arrays: memory, and the transfers to and from it."""

    name: str

    @property
    def computing(self) -> bool: ...
    def empty(self, shape: Shape, dtype: DType) -> Array: ...
    def zeros(self, shape: Shape, dtype: DType) -> Array: ...
    def upload(self, values: HostArray) -> Array: ...
    def reserve(
        self, shape: Shape, dtype: DType, part: str = ..., offload: frozenset[str] = ...
    ) -> Array: ...
    def read(self, array: Array) -> HostArray: ...
    def write(self, array: Array, values: HostArray) -> None: ...
    def clear(self, array: Array) -> None: ...
    def copy(self, source: Array, target: Array) -> None: ...
    def transfer(self, copies: Sequence[tuple[Array, Array]]) -> Callable[[], None]: ...


@dataclass(eq=False)
class HostMemory:
    """What a card's backend keeps on the host, for one `part` of an offload. In a dry run it has no `values`."""

    part: str
    nbytes: int = 0
    values: Any = None
    is_pinned: bool = True


class Array:
    """Always contiguous, so that no op needs strides. It computes nothing: see `ops`."""

    __slots__ = ("backend", "dtype", "lease", "memory", "offset", "shape", "size")

    def __init__(
        self, backend: Owner, memory: Any, offset: int, shape: Shape, dtype: DType, lease: object = None
    ) -> None:
        self.backend = backend
        self.memory = memory  # whatever the backend's `allocate` returned, or a `HostMemory`
        self.offset = offset  # in bytes
        self.shape = shape
        self.size = math.prod(shape)
        self.dtype = dtype
        self.lease = lease  # holds a place in an arena for as long as any view lives

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def on_host(self) -> bool:
        """An op takes such an array as it takes any other, and is given a stand-in for it on the card."""
        return isinstance(self.memory, HostMemory)

    def view(self, start: int, shape: Shape, dtype: DType | None = None) -> Array:
        """The memory from element `start` on, in the given shape, and as another dtype if one is given."""
        skipped = start * self.dtype.itemsize
        element = self.dtype if dtype is None else dtype
        view = Array(self.backend, self.memory, self.offset + skipped, shape, element, self.lease)
        if start < 0 or skipped + view.nbytes > self.nbytes:
            raise IndexError(f"{shape} at element {start} lies outside an array of shape {self.shape}")
        return view

    def reshape(self, *shape: int) -> Array:
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        return self.view(0, shape)

    def matrix(self) -> Array:
        """The same elements with the leading axes flattened."""
        return self.view(0, (math.prod(self.shape[:-1]), self.shape[-1]))

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        return self.view(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))

    def like(self, shape: Shape | None = None, dtype: DType | None = None) -> Array:
        """A new, unwritten array on the same backend; shape and dtype default to this one's."""
        return self.backend.empty(
            self.shape if shape is None else shape, self.dtype if dtype is None else dtype
        )

    def read(self) -> HostArray:
        """A copy on the host. This waits for the device."""
        return self.backend.read(self)

    def write(self, values: HostArray) -> None:
        self.backend.write(self, values)

    def clear(self) -> None:
        self.backend.clear(self)

    def copy(self) -> Array:
        copy = self.like()
        self.backend.copy(self, copy)
        return copy

    def __repr__(self) -> str:
        return f"Array({self.shape}, {self.dtype.name}, {self.backend.name})"
