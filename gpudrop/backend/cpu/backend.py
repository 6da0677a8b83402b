"""The NumPy backend."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from gpudrop.backend.array import ALIGNMENT, Array
from gpudrop.backend.base import Backend, implementation
from gpudrop.backend.cpu import products, threads
from gpudrop.backend.dtypes import HostArray, wide
from gpudrop.backend.table import Op
from gpudrop.base.errors import InputError, OutOfMemoryError


class CpuBackend(Backend):
    name = "cpu"
    description = "CPU (NumPy)"

    def __init__(self) -> None:
        super().__init__()
        self._captured: _Graph | None = None
        # glibc keeps freed memory only up to the size of the largest block that it has seen freed. Shown a large
        # one, it stops handing each op's temporaries back to the system, to be paged in again by the next.
        np.empty(8 * 2**20, np.uint8)

    def allocate(self, nbytes: int, *, pooled: bool) -> HostArray:
        try:
            raw = np.empty(nbytes + ALIGNMENT, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"the host has no room for a buffer of {nbytes:,} bytes") from None
        start = -raw.ctypes.data % ALIGNMENT
        return raw[start : start + nbytes]

    def run(self, op: Op, arguments: dict[str, Any]) -> None:
        if self.in_dry_run:
            return
        views = {name: self.share(v) if isinstance(v, Array) else v for name, v in arguments.items()}
        self._do(implementation(self.name, op), **views)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        graph = self._captured = _Graph()
        try:
            work()
        finally:
            self._captured = None
        return graph.run

    def synchronize(self) -> None:
        """Ops finish before they return, so there is nothing to wait for."""

    def share(self, array: Array) -> HostArray:
        return np.ndarray(array.shape, array.dtype, array.memory, array.offset)

    def adopt(self, foreign: Any) -> Array:
        try:
            values = np.asarray(
                foreign if isinstance(foreign, np.ndarray) else np.from_dlpack(foreign), order="C"
            )
        except (BufferError, RuntimeError) as error:  # above all for bfloat16, which NumPy's DLPack lacks
            raise InputError(
                f"NumPy cannot share this array ({error}); gpudrop.tensor makes a copy"
            ) from error
        return Array(self, values.reshape(-1).view(np.uint8), 0, values.shape, values.dtype)

    def _read(self, array: Array, out: HostArray) -> None:
        out[...] = self.share(array)

    def _write(self, array: Array, values: HostArray) -> None:
        self.share(array)[...] = values

    def _clear(self, array: Array) -> None:
        self._do(array.memory[array.offset : array.offset + array.nbytes].fill, 0)

    def _copy(self, source: Array, target: Array) -> None:
        self._do(np.copyto, self.share(target), self.share(source).reshape(target.shape))

    def _do(self, function: Callable[..., object], *args: Any, **keywords: Any) -> None:
        if self._captured is None:
            with threads.owning_blas():
                function(*args, **keywords)
        else:
            self._captured.add(function, *args, **keywords)


class _Graph:
    """The CPU's form of a CUDA graph: calls with their arguments ready, which spares a small model's step the tape.

    Products that follow each other, and are independent, run as one: backward has such a pair for each weight.
    Threads then go from one's tiles to the other's without meeting. The tiles are the same, and so are the bits.
    """

    def __init__(self) -> None:
        self._calls: list[Callable[[], object]] = []
        # If the last call is of products: their tiles, and the arrays that they read and write.
        self._tiles: list[products.Tile] = []
        self._read: list[HostArray] = []
        self._written: list[HostArray] = []

    def add(self, function: Callable[..., object], *args: Any, **keywords: Any) -> None:
        # 16-bit operands are widened at each run, so their tiles cannot be cut beforehand.
        if function is products.matmul and keywords["a"].dtype == wide(keywords["a"].dtype):
            self._add_product(**keywords)
        else:
            self._calls.append(partial(function, *args, **keywords))
            self._tiles = []

    def run(self) -> None:
        with threads.owning_blas():
            for call in self._calls:
                call()

    def _add_product(self, a: HostArray, b: HostArray, out: HostArray, **form: bool) -> None:
        if not self._tiles or _overlap([a, b, out], self._written) or _overlap([out], self._read):
            self._tiles, self._read, self._written = [], [], []
            self._calls.append(partial(threads.spread, products.multiply, self._tiles))
        self._tiles += products.tiles(a, b, out, **form)
        self._read += [a, b]
        self._written.append(out)


def _overlap(some: list[HostArray], others: list[HostArray]) -> bool:
    return any(np.may_share_memory(one, other) for one in some for other in others)


def launch(
    kernel: Callable[..., object], outputs: Collection[str], geometry: object, **arguments: Any
) -> None:
    """A user's own kernel, which here is a function of NumPy arrays."""
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            value.flags.writeable = name in outputs  # each is a view of its own
    kernel(*arguments.values())
