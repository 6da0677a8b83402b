"""The NumPy backend."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpudrop.backend.allocator import ALIGNMENT
from gpudrop.backend.array import Array
from gpudrop.backend.base import Backend, implementation
from gpudrop.backend.cpu import threads
from gpudrop.backend.cpu.graph import Graph
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.table import Op
from gpudrop.base.errors import InputError, OutOfMemoryError


class CpuBackend(Backend):
    name = "cpu"
    description = "CPU (NumPy)"

    def __init__(self) -> None:
        super().__init__()
        self._captured: Graph | None = None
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
        graph = self._captured = Graph()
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
