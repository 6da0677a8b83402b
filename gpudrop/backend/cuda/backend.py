"""The CUDA backend."""

import gc
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from gpudrop.backend.array import ALIGNMENT, Array, HostMemory
from gpudrop.backend.base import Backend, implementation
from gpudrop.backend.card import Card
from gpudrop.backend.cuda.cublas import workspace_bytes
from gpudrop.backend.cuda.device import DryLauncher, Geometry, Launcher
from gpudrop.backend.cuda.gpu import Gpu
from gpudrop.backend.cuda.transfers import Transfers
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.graphs import NoGraphError
from gpudrop.backend.table import Op
from gpudrop.base.errors import InputError, OutOfMemoryError


class CudaBackend(Backend):
    name = "cuda"
    card: Card

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu, self.card, self.graphs = gpu, gpu.card, gpu.graphs
        self._transfers = Transfers(gpu)
        self.description = f"{self.card.name} (sm_{self.card.arch}, {self.card.memory / 2**30:.0f} GB)"

    @property
    def launched(self) -> int:
        return self.gpu.launched

    def room(self) -> int:
        """The bytes that a run could hold now, with the cuBLAS workspace that this backend has already."""
        gc.collect()
        with self.gpu.failures(), self.gpu.device:
            self.gpu.cupy.get_default_memory_pool().free_all_blocks()
            return int(self.gpu.cupy.cuda.runtime.memGetInfo()[0]) + workspace_bytes(self.card)

    def allocate(self, nbytes: int, *, pooled: bool) -> Any:
        return self.gpu.allocate(nbytes, pooled=pooled)

    def allocate_on_host(self, memory: HostMemory, nbytes: int) -> None:
        self._transfers.allocate(memory, nbytes)

    def run(self, op: Op, arguments: dict[str, Any]) -> None:
        implementation(self.name, op)(DryLauncher(self.card) if self.in_dry_run else self.gpu, **arguments)

    def timed(self, work: Callable[[], object]) -> Callable[[], float]:
        with self.gpu.current():
            start = self.gpu.stream.record()
            work()
            end = self.gpu.stream.record()

        def milliseconds() -> float:
            with self.gpu.current():
                end.synchronize()
                return float(self.gpu.cupy.cuda.get_elapsed_time(start, end))

        return milliseconds

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        return _capture(self.gpu, work)

    def synchronize(self) -> None:
        self.gpu.synchronize()

    def share(self, array: Array) -> Any:
        self.synchronize()  # the reader may be on any stream
        return self.gpu.view(array)

    def adopt(self, foreign: Any) -> Array:
        cupy = self.gpu.cupy
        with self.gpu.failures():  # on the user's stream, and not on ours
            values = foreign if isinstance(foreign, cupy.ndarray) else cupy.from_dlpack(foreign)
            if values.device.id != self.gpu.device.id:
                raise InputError(
                    f"the array is on GPU {values.device.id}, but gpudrop uses GPU {self.gpu.device.id}"
                )
            if not values.flags.c_contiguous:
                values = values.copy(order="C")
            cupy.cuda.get_current_stream().synchronize()
        # Launchers judge alignment by the offset, so that a dry run, which has no addresses, agrees.
        offset = values.data.ptr % ALIGNMENT
        return Array(self, values.data - offset, offset, values.shape, values.dtype)

    def _read(self, array: Array, out: HostArray) -> None:
        if array.on_host:
            out[...] = self.gpu.on_host(array)
        else:
            self.gpu.download(array, out)

    def _write(self, array: Array, values: HostArray) -> None:
        if array.on_host:
            self.gpu.on_host(array)[...] = values
        else:
            self.gpu.upload(array, values)

    def _transfer(self, copies: Sequence[tuple[Array, Array]]) -> Callable[[], None]:
        return self._transfers.start(copies)

    def _clear(self, array: Array) -> None:
        self.gpu.clear(array)

    def _copy(self, source: Array, target: Array) -> None:
        self.gpu.copy(source, target)


def _capture(gpu: Gpu, work: Callable[[], object]) -> Callable[[], None]:
    """A CUDA graph of what `work` sends to the card's stream. None of it runs until the returned call is made."""
    stream, collecting = gpu.stream, gc.isenabled()
    gc.disable()  # a collection might free device memory, which waits for the device and spoils a capture
    try:
        with gpu.failures(), gpu.device:
            stream.begin_capture()
            try:
                work()
            except BaseException:
                with suppress(RuntimeError):  # the stream must leave capture, and the first error says more
                    stream.end_capture()
                raise
            graph = stream.end_capture()
            graph.upload(stream)  # so that it takes its memory now, and not when it is to run
    finally:
        if collecting:
            gc.enable()

    is_new = True

    def launch() -> None:
        nonlocal is_new
        with gpu.failures(), gpu.device:
            try:
                with gpu.failures():
                    graph.launch(stream)
            except OutOfMemoryError as error:
                if is_new:  # CUDA finishes setting a graph up before it starts any of it
                    raise NoGraphError(f"one could not be started: {error}") from None
                raise
        is_new = False

    return launch


def launch(
    gpu: Launcher, kernel: Any, outputs: Collection[str], geometry: Geometry, **arguments: Any
) -> None:
    """A user's own `cupy.RawKernel`."""
    gpu.launch_raw(kernel, geometry, *arguments.values())
