"""What every backend provides: memory, transfers, and a way to run the ops of the table."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any, NoReturn

import numpy as np

from gpudrop.backend import dtypes
from gpudrop.backend.allocator import OffsetAllocator
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.cuda.device import Card
from gpudrop.backend.dtypes import DType, HostArray
from gpudrop.backend.table import Op
from gpudrop.errors import InputError, StateError


@dataclass
class Scratch:
    """Where new arrays go during one call in an arena. With no capacity, the call is a rehearsal."""

    memory: Any
    capacity: int | None
    allocator: OffsetAllocator = field(default_factory=OffsetAllocator)
    capturing: bool = False


class Backend(ABC):
    name: str  # "cpu" or "cuda", which is also the package that holds its ops
    description: str
    card: Card | None = None
    holds_values = True  # a dry backend does not, so there is no point in computing any for it

    def __init__(self) -> None:
        self._scratch: ContextVar[Scratch | None] = ContextVar("scratch", default=None)
        # Threads share one stream and a model's one arena, so they take turns: an op or a program at a time.
        self.turn = threading.RLock()

    def __reduce__(self) -> NoReturn:
        raise TypeError("device memory is not pickled or deep-copied; use numpy(), save() or a snapshot")

    @property
    def default_dtype(self) -> DType:
        if self.card is None:
            return dtypes.FLOAT32
        return dtypes.BFLOAT16 if self.card.has_bfloat16 else dtypes.FLOAT16

    def dtype(self, dtype: object) -> DType:
        """The dtype that a user's argument means here."""
        parsed = self.default_dtype if dtype is None else dtypes.parse(dtype)
        if parsed == dtypes.BFLOAT16 and self.card is not None and not self.card.has_bfloat16:
            raise InputError(f"the {self.card.name} has no bfloat16, which starts at sm_80; use float16")
        return parsed

    @contextmanager
    def using(self, scratch: Scratch | None) -> Iterator[None]:
        token = self._scratch.set(scratch)
        try:
            yield
        finally:
            self._scratch.reset(token)

    @property
    def rehearsing(self) -> bool:
        scratch = self._scratch.get()
        return scratch is not None and scratch.capacity is None

    @property
    def computing(self) -> bool:
        """Whether ops run, rather than being rehearsed or captured."""
        scratch = self._scratch.get()
        return scratch is None or not (self.rehearsing or scratch.capturing)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """An unwritten temporary, in the arena if one is in use."""
        nbytes = math.prod(shape) * dtype.itemsize
        scratch = self._scratch.get()
        if scratch is None:
            return Array(self, self.allocate(nbytes, pooled=True), 0, shape, dtype)
        lease = scratch.allocator.take(nbytes)
        if scratch.capacity is not None and lease.end > scratch.capacity:
            raise StateError("a call took more memory than its rehearsal: it depends on more than shapes")
        return Array(self, scratch.memory, lease.start, shape, dtype, lease)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        array = self.empty(shape, dtype)
        array.clear()
        return array

    def upload(self, values: HostArray) -> Array:
        array = self.empty(values.shape, values.dtype)
        array.write(values)
        return array

    def reserve(self, shape: Shape, dtype: DType, part: str = "workspace") -> Array:
        """Zeros that last: never in an arena, and back with the system as soon as they are dropped.

        `part` is the line of a memory plan that they count under.
        """
        with self.using(None):
            array = Array(
                self, self.allocate(math.prod(shape) * dtype.itemsize, pooled=False), 0, shape, dtype
            )
            array.clear()
        return array

    def read(self, array: Array) -> HostArray:
        if self.rehearsing:
            raise StateError("a value was read during a rehearsal, which computes nothing")
        out = np.empty(array.shape, array.dtype)
        if array.size:
            with self.turn:
                self._read(array, out)
        return out

    def write(self, array: Array, values: HostArray) -> None:
        if array.size and not self.rehearsing:
            with self.turn:
                self._write(array, np.ascontiguousarray(values, array.dtype).reshape(array.shape))

    def clear(self, array: Array) -> None:
        if array.size and not self.rehearsing:
            with self.turn:
                self._clear(array)

    def copy(self, source: Array, target: Array) -> None:
        if (source.size, source.dtype) != (target.size, target.dtype):
            raise ValueError(f"cannot copy {source} to {target}")
        if source.size and not self.rehearsing:
            with self.turn:
                self._copy(source, target)

    @abstractmethod
    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """A graph: a call that repeats the ops of `work`, none of which runs now."""

    @abstractmethod
    def allocate(self, nbytes: int, *, pooled: bool) -> Any:
        """Raw, 256-byte-aligned memory. Pooled memory may be kept for reuse after it is dropped."""

    @abstractmethod
    def run(self, op: Op, arguments: dict[str, Any]) -> None: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all the work so far."""

    @abstractmethod
    def share(self, array: Array) -> Any:
        """A NumPy or CuPy array over the same memory."""

    @abstractmethod
    def adopt(self, foreign: Any) -> Array:
        """An array over the memory of a DLPack producer. One that is not contiguous is copied."""

    @abstractmethod
    def _read(self, array: Array, out: HostArray) -> None: ...

    @abstractmethod
    def _write(self, array: Array, values: HostArray) -> None: ...

    @abstractmethod
    def _clear(self, array: Array) -> None: ...

    @abstractmethod
    def _copy(self, source: Array, target: Array) -> None: ...


@cache
def implementation(backend: str, op: Op) -> Callable[..., None]:
    """One name finds everything: op `f` of family `m` is the function `f` in `backend/<name>/m.py`."""
    function: Callable[..., None] = getattr(import_module(f"gpudrop.backend.{backend}.{op.family}"), op.name)
    return function
