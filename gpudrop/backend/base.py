"""What every backend provides: memory, transfers, and a way to run the ops of the table."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any, NoReturn, cast

import numpy as np

from gpudrop.backend import dtypes
from gpudrop.backend.array import ALIGNMENT, Array, HostMemory, Shape
from gpudrop.backend.card import Card
from gpudrop.backend.dtypes import DType, HostArray
from gpudrop.backend.graphs import Graphs
from gpudrop.backend.offload.pager import Pager, in_pieces
from gpudrop.backend.offload.parts import NO_PART, Offload
from gpudrop.backend.offload.schedule import Schedule, Use, Uses
from gpudrop.backend.scratch import Scratch
from gpudrop.backend.table import Op
from gpudrop.backend.watch import setting
from gpudrop.base.errors import InputError, StateError

# What "auto" means while a model's own code runs. In a plan it is a dry backend, which also stands for its device.
default: ContextVar["Backend | None"] = ContextVar("default", default=None)


class Backend(ABC):
    name: str  # "cpu" or "cuda", which is also the package that holds its ops
    description: str
    card: Card | None = None
    holds_values = True  # a dry backend does not, so there is no point in computing any for it
    offloads = False  # whether any of its arrays has ever been on the host

    def __init__(self) -> None:
        self._scratch: ContextVar[Scratch | None] = ContextVar("scratch", default=None)
        # Threads share one stream and a model's one arena, so they take turns: an op or a program at a time.
        self.turn = threading.RLock()
        self.graphs = Graphs()

    def __reduce__(self) -> NoReturn:
        raise TypeError("device memory is not pickled or deep-copied; use numpy(), save() or a snapshot")

    @property
    def real(self) -> "Backend":
        """Itself, or the backend that a dry one stands for."""
        return self

    @property
    def launched(self) -> int:
        """The kernels, products and copies so far, by which graphs are sized. Only a card counts them."""
        return 0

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
        with setting(self._scratch, scratch), self.as_default():
            yield

    def as_default(self) -> AbstractContextManager[None]:
        return setting(default, self)

    @property
    def in_dry_run(self) -> bool:
        scratch = self._scratch.get()
        return scratch is not None and scratch.capacity is None

    @property
    def computing(self) -> bool:
        """Whether ops run, rather than being run dry or captured."""
        scratch = self._scratch.get()
        return scratch is None or not (self.in_dry_run or scratch.capturing)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """An unwritten temporary, in the arena if one is in use."""
        nbytes = math.prod(shape) * dtype.itemsize
        scratch = self._scratch.get()
        if scratch is None or (lease := scratch.take(nbytes)) is None:
            return Array(self, self.allocate(nbytes, pooled=True), 0, shape, dtype)
        return Array(self, scratch.memory, lease.start, shape, dtype, lease)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        array = self.empty(shape, dtype)
        array.clear()
        return array

    def upload(self, values: HostArray) -> Array:
        """A graph cannot upload. So in an arena the values are a constant, which the dry run puts in place."""
        scratch = self._scratch.get()
        if scratch is not None and scratch.obstacle is None:
            key = values.dtype, values.shape, values.tobytes()
            if self.in_dry_run and key not in scratch.constants:
                scratch.constants[key] = self.lasting(values)
            if key in scratch.constants:
                return cast(Array, scratch.constants[key])
            scratch.obstruct("makes a tensor from values that change from call to call")
        array = self.empty(values.shape, values.dtype)
        array.write(values)
        return array

    def lasting(self, values: HostArray, part: str = "workspace") -> Array:
        """As `reserve`, with these values. They are written even in a dry run."""
        with self.using(None):
            array = self.reserve(values.shape, values.dtype, part)
            array.write(values)
        return array

    def reserve(
        self, shape: Shape, dtype: DType, part: str = "workspace", offload: Offload = NO_PART
    ) -> Array:
        """Zeros that last: never in an arena, and back with the system as soon as they are dropped.

        `part` is the line of a memory plan that they count under. If it is among the `offload`, they are on the host.
        """
        if part in offload and self.card is not None:
            self.offloads, memory = True, HostMemory(part)
            self.allocate_on_host(memory, math.prod(shape) * dtype.itemsize)
            return Array(self, memory, 0, shape, dtype)
        with self.using(None):
            array = Array(
                self, self.allocate(math.prod(shape) * dtype.itemsize, pooled=False), 0, shape, dtype
            )
            array.clear()
        return array

    def set_aside(self, array: Array) -> Array:
        """A copy on the host, for later in the same program. Outside one, the array stays where it is."""
        scratch, skew = self._scratch.get(), array.offset % ALIGNMENT
        if scratch is None or array.on_host or (start := scratch.take_on_host(skew + array.nbytes)) is None:
            return array
        self.offloads, copy = True, Array(self, scratch.host, start + skew, array.shape, array.dtype)
        self._copy_on_card(array, copy)
        return copy

    @contextmanager
    def on_card(self, arrays: Sequence[Array], uses: Uses) -> Iterator[Sequence[Array]]:
        """Stand-ins for some arrays on the host, for one op. Only a program knows of them in time to send ahead."""
        scratch = self._scratch.get()
        if not arrays:
            yield arrays
        elif scratch is not None and scratch.pager is not None:
            with scratch.pager.on_card(arrays, uses) as stand_ins:
                yield stand_ins
        else:
            with self.turn, ExitStack() as stack:
                stack.callback((pager := Pager(self, Schedule())).finish)
                yield stack.enter_context(pager.on_card(arrays, uses))

    @contextmanager
    def reaching(self, read: Sequence[Array], written: Sequence[Array]) -> Iterator[list[Array]]:
        """These arrays in order, with a stand-in for each that is on the host. Those `written` are filled."""
        arrays = [*read, *written]
        away = {index: array for index, array in enumerate(arrays) if array.on_host}
        uses = (Use.of(one, reads=at < len(read), writes=at >= len(read)) for at, one in away.items())
        with self.on_card([*away.values()], tuple(uses)) as stand_ins:
            found = dict(zip(away, stand_ins, strict=True))
            yield [found.get(index, array) for index, array in enumerate(arrays)]

    def transfer(self, copies: Sequence[tuple[Array, Array]]) -> Callable[[], None]:
        """Start copies that all go one way between host and card, after the work so far and beside the work to come.

        The work that comes after the returned call waits for them. The host never does.
        """
        return self._transfer(copies) if copies and not self.in_dry_run else lambda: None

    def read(self, array: Array) -> HostArray:
        if self.in_dry_run:
            raise StateError("a value was read during a dry run, which computes nothing")
        out = np.empty(array.shape, array.dtype)
        if array.size:
            with self.turn:
                if array.on_host and (scratch := self._scratch.get()) and scratch.pager:
                    scratch.pager.write_back()
                self._read(array, out)
        return out

    def show(self, array: Array) -> HostArray:
        """`read`, for a model's own code. Where there are no values it gets ones, which are safe to divide by."""
        self._obstruct("reads a value on the host")
        return (
            self.read(array)
            if self.holds_values and not self.in_dry_run
            else np.ones(array.shape, array.dtype)
        )

    def lend(self, array: Array) -> Any:
        """`share`, for a model's own code, with ones where there are no values."""
        self._obstruct("shares a tensor through DLPack")
        if self.holds_values and not self.in_dry_run:
            return self.share(array.copy() if array.on_host else array)
        return self.real.share(self.real.lasting(np.ones(array.shape, array.dtype)))

    def borrow(self, foreign: Any) -> Array:
        """`adopt`, for a model's own code."""
        self._obstruct("takes a tensor through DLPack")
        array = self.real.adopt(foreign)
        return array if self.holds_values else self.empty(array.shape, array.dtype)

    def _obstruct(self, reason: str) -> None:
        if (scratch := self._scratch.get()) is not None:
            scratch.obstruct(reason)

    def write(self, array: Array, values: HostArray) -> None:
        if array.size and not self.in_dry_run:
            with self.turn:
                self._write(array, np.ascontiguousarray(values, array.dtype).reshape(array.shape))

    def clear(self, array: Array) -> None:
        if array.on_host:
            for piece in in_pieces(array):
                with self.reaching([], piece) as (stand_in,):
                    self._clear_on_card(stand_in)
        else:
            self._clear_on_card(array)

    def copy(self, source: Array, target: Array) -> None:
        if (source.size, source.dtype) != (target.size, target.dtype):
            raise ValueError(f"cannot copy {source} to {target}")
        for pair in in_pieces(source, target):
            self._copy_on_card(*pair)

    def _clear_on_card(self, array: Array) -> None:
        if array.size and not self.in_dry_run:
            with self.turn:
                self._clear(array)

    def _copy_on_card(self, source: Array, target: Array) -> None:
        with self.reaching([source], [target]) as pair:
            if source.size and not self.in_dry_run:
                with self.turn:
                    self._copy(*pair)

    def timed(self, work: Callable[[], object]) -> Callable[[], float]:
        """Run `work`, and return a call that gives the milliseconds that the device took over it."""
        began = time.perf_counter()
        work()
        milliseconds = (time.perf_counter() - began) * 1e3
        return lambda: milliseconds

    def allocate_on_host(self, memory: HostMemory, nbytes: int) -> None:
        """Give it so many zeros in place of what it had. Only a card has a host apart from itself."""
        raise NotImplementedError

    def _transfer(self, copies: Sequence[tuple[Array, Array]]) -> Callable[[], None]:
        raise NotImplementedError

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
