"""A real card, through CuPy: memory, transfers, kernel launches and products, all on one stream."""

import ctypes
import gc
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gpudrop.backend.array import Array
from gpudrop.backend.card import Card
from gpudrop.backend.cuda import compiler, libraries
from gpudrop.backend.cuda.cublas import Cublas, Matrix, workspace_bytes
from gpudrop.backend.cuda.device import Argument, Geometry, Grid, Kernel
from gpudrop.backend.cuda.driver import LAST_ARCH, NO_DRIVER, what_to_install
from gpudrop.backend.cuda.libraries import as_ours
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.graphs import Graphs
from gpudrop.base.errors import DeviceError, OutOfMemoryError

Value = TypeVar("Value")

GRAPH_BYTES = 2**28  # for all the live graphs of a card
_LEAN_GRAPHS = 12_040  # the CUDA of driver 550
_PINNED_BYTES = 2**22  # larger transfers are weights, which may as well wait
_FREE_SHARED_BYTES = 48 * 2**10  # a kernel has to ask for more
_MAX_GRID = (2**31 - 1, 65_535, 65_535)
# PTX does not tell signed from unsigned. Our 32-bit parameters are signed, and no 64-bit one is negative.
_SCALARS: dict[str, type] = {
    "u8": np.uint8,
    "u32": np.int32,
    "u64": np.uint64,
    "f32": np.float32,
    "f64": np.float64,
}


class Gpu:
    """The card that is CuPy's current device when this is made."""

    def __init__(self) -> None:
        self.cupy = libraries.cupy_for_a_card()
        self._runtime = runtime = self.cupy.cuda.runtime
        try:
            if runtime.getDeviceCount() == 0:
                raise DeviceError("the NVIDIA driver sees no GPU")
            self.device = self.cupy.cuda.Device()
            properties = runtime.getDeviceProperties(self.device.id)
            # A blocking stream is ordered against the default one, where users' own CuPy code runs.
            self.stream = self.cupy.cuda.Stream()
        except runtime.CUDARuntimeError as error:
            with as_ours(self.cupy, "GPU"):
                driver = runtime.driverGetVersion()
            raise DeviceError(_explain(error, driver)) from None
        arch = 10 * properties["major"] + properties["minor"]
        self.card = Card(properties["name"].decode(), arch, properties["totalGlobalMem"])
        with self.failures():
            libraries.check_they_suit_the_card()
            self.driver_version: int = runtime.driverGetVersion()
            self.bus: str = self.device.pci_bus_id
            target = compiler.target(arch)
        self.launched = 0  # kernels, products and copies
        self.graphs = Graphs(
            GRAPH_BYTES // graph_kernel_bytes(self.driver_version),
            partial(_wait, self.cupy, self.card, self.device, self.stream),  # no cycle holds the workspace
        )
        if target is None:
            fix = (
                what_to_install()
                if arch <= LAST_ARCH
                else "it needs a later CUDA than gpudrop's extras install"
            )
            raise DeviceError(f"this NVRTC cannot compile for the {self.card.name} (sm_{arch}); {fix}")
        self._target = target
        self._loaded: dict[Kernel, tuple[Any, tuple[str, ...]]] = {}
        self._uploads: deque[tuple[Any, Any]] = deque()
        with self.current():
            self._landing = self.cupy.cuda.alloc_pinned_memory(_PINNED_BYTES)
        self._workspace = self.allocate(workspace_bytes(self.card), pooled=False)
        self.cublas = Cublas(self.stream.ptr, self._workspace.ptr, workspace_bytes(self.card))

    def allocate(self, nbytes: int, *, pooled: bool) -> Any:
        return self._before_graphs(partial(self._allocate, nbytes, pooled), f"{nbytes:,} more bytes")

    def _before_graphs(self, take: Callable[[], Value], what: str) -> Value:
        """Whatever else needs memory comes before the graphs. If it fails without them too, they may come back."""
        try:
            return take()
        except OutOfMemoryError:
            with self.current():
                if not self.graphs.kernels or self.stream.is_capturing():
                    raise
        self.graphs.drop()
        taken = take()
        self.graphs.give_up(f"the {self.card.name} had no room for {what} beside them")
        return taken

    def _allocate(self, nbytes: int, pooled: bool) -> Any:
        cuda = self.cupy.cuda
        try:
            with self.current():
                if pooled:
                    return cuda.alloc(nbytes)
                if nbytes > self._runtime.memGetInfo()[0]:
                    gc.collect()  # a dropped model may still be held by a cycle; the pool does the same
                self.cupy.get_default_memory_pool().free_all_blocks()
                return cuda.MemoryPointer(cuda.Memory(nbytes), 0)
        except MemoryError:
            with self.current():
                free, total = self._runtime.memGetInfo()
            raise OutOfMemoryError(
                f"the {self.card.name} has no room for {nbytes:,} more bytes ({free:,} of {total:,} are free); "
                "use a smaller batch with a larger `every`, a shorter context or a smaller model"
            ) from None

    def upload(self, array: Array, values: HostArray) -> None:
        """A small upload does not wait. It leaves from pinned memory, which is held until the copy is done."""
        kind = self._runtime.memcpyHostToDevice
        with self.current():
            while self._uploads and self._uploads[0][0].done:
                self._uploads.popleft()
        pinned = None
        if array.nbytes <= _PINNED_BYTES:
            # An offload may have all that the system will pin.
            with suppress(OutOfMemoryError), self.current():
                pinned = self.cupy.cuda.alloc_pinned_memory(array.nbytes)
        if pinned is None:
            self._transfer(address(array), values.ctypes.data, array.nbytes, kind)
            self.synchronize()
            return
        with self.current():
            ctypes.memmove(pinned.ptr, values.ctypes.data, array.nbytes)
            self._transfer(address(array), pinned.ptr, array.nbytes, kind)
            self._uploads.append((self.stream.record(), pinned))

    def download(self, array: Array, out: HostArray) -> None:
        """A small download lands in pinned memory, so that only the synchronisation waits."""
        pinned = array.nbytes <= _PINNED_BYTES
        target = self._landing.ptr if pinned else out.ctypes.data
        self._transfer(target, address(array), array.nbytes, self._runtime.memcpyDeviceToHost)
        self.synchronize()
        if pinned:
            ctypes.memmove(out.ctypes.data, target, array.nbytes)

    def copy(self, source: Array, target: Array) -> None:
        self._transfer(address(target), address(source), source.nbytes, self._runtime.memcpyDeviceToDevice)

    def clear(self, array: Array) -> None:
        with self._launching():
            self._runtime.memsetAsync(address(array), 0, array.nbytes, self.stream.ptr)

    def synchronize(self) -> None:
        _wait(self.cupy, self.card, self.device, self.stream)

    def launch(self, kernel: Kernel, grid: Grid, threads: int, *arguments: Argument, shared: int = 0) -> None:
        sides = (grid,) if isinstance(grid, int) else grid
        if not _has_blocks(kernel.name, sides):
            return
        if kernel not in self._loaded:
            self._loaded[kernel] = self._before_graphs(partial(self._load, kernel, shared), kernel.name)
        function, types = self._loaded[kernel]
        with self._launching():
            # CuPy checks nothing, and would hand a Python float to a float32 parameter as half of a double.
            if len(arguments) != len(types):
                raise TypeError(f"{kernel.name} takes {len(types)} arguments, not {len(arguments)}")
            function(sides, (threads,), tuple(map(self._convert, arguments, types)), shared_mem=shared)

    def launch_raw(self, kernel: Any, geometry: Geometry, *arguments: object) -> None:
        if _has_blocks(kernel.name, geometry.grid):
            with self._launching():
                given = (self._bytes(one) if isinstance(one, Array) else one for one in arguments)
                kernel(geometry.grid, geometry.block, tuple(given), shared_mem=geometry.shared)

    def gemm(self, a: Array, b: Array, out: Array, transpose_a: bool, transpose_b: bool, add: bool) -> None:
        left, right, result = (
            Matrix(address(x), x.dtype, x.shape[-2], x.shape[-1], math.prod(x.shape[:-2]))
            for x in (a, b, out)
        )
        with self._launching():
            self.cublas.gemm(left, right, result, transpose_a, transpose_b, add)

    def view(self, array: Array) -> Any:
        with self.failures():
            return self.cupy.ndarray(array.shape, array.dtype, array.memory + array.offset)

    def on_host(self, array: Array) -> HostArray:
        """A NumPy array over the host's memory, once the card has done with it."""
        self.synchronize()
        return np.ndarray(array.shape, array.dtype, array.memory.values, array.offset)

    def failures(self) -> AbstractContextManager[None]:
        """Within it, CUDA's errors become ours."""
        return as_ours(self.cupy, self.card.name)

    @contextmanager
    def current(self) -> Iterator[None]:
        """As `failures`, on our card and our stream, whose memory the pool keeps apart."""
        with self.failures(), self.device, self.stream:
            yield

    def _launching(self) -> AbstractContextManager[None]:
        self.launched += 1
        return self.current()

    def _load(self, kernel: Kernel, shared: int) -> tuple[Any, tuple[str, ...]]:
        with self.current():
            cubin, compiled = compiler.build(kernel, self._target)
            module, driver = self.cupy.cuda.Module(), self.cupy.cuda.driver
            module.load(cubin.read_bytes())  # on Windows, the driver cannot open a path that is not ASCII
            function = module.get_function(compiled.symbol)
            if shared > _FREE_SHARED_BYTES:
                attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.funcSetAttribute(function.ptr, attribute, shared)
        return function, compiled.parameters

    def _convert(self, argument: Argument, ptx_type: str) -> Any:
        if argument is None or isinstance(argument, Array):
            if ptx_type == "u64":
                return np.uint64(0) if argument is None else self._bytes(argument)
        elif isinstance(argument, float) == ptx_type.startswith("f"):
            return _SCALARS[ptx_type](argument)  # NumPy refuses an integer that does not fit
        raise TypeError(f"a kernel parameter of type {ptx_type} cannot take {argument!r}")

    def _bytes(self, array: Array) -> Any:
        cuda = self.cupy.cuda
        if array.on_host:  # a kernel can read pinned memory by its own address
            pointer = cuda.MemoryPointer(
                cuda.UnownedMemory(address(array), array.nbytes, array, self.device.id), 0
            )
            return self.cupy.ndarray((array.nbytes,), np.uint8, pointer)
        return self.cupy.ndarray((array.nbytes,), np.uint8, array.memory + array.offset)

    def _transfer(self, target: int, source: int, nbytes: int, kind: int) -> None:
        with self._launching():
            self._runtime.memcpyAsync(target, source, nbytes, kind, self.stream.ptr)


def use_card(index: int) -> None:
    """Make a card CuPy's current one. A launcher may show each process only its own, so the count wraps."""
    cuda = libraries.cupy_for_a_card().cuda
    with suppress(cuda.runtime.CUDARuntimeError, ZeroDivisionError):  # `Gpu` says what is wrong
        cuda.Device(index % cuda.runtime.getDeviceCount()).use()


def graph_kernel_bytes(driver_version: int) -> int:
    """What a graph is taken to need for each kernel: a published figure before driver 550, and a guess from then on."""
    if driver_version < _LEAN_GRAPHS:
        return 64 * 2**10
    return 16 * 2**10


def address(array: Array) -> int:
    return int(array.memory.values.ctypes.data if array.on_host else array.memory.ptr) + array.offset


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _wait(cupy: Any, card: Card, device: Any, stream: Any) -> None:
    with as_ours(cupy, card.name), device:
        stream.synchronize()


def _has_blocks(name: str, grid: tuple[int, ...]) -> bool:
    if 0 in grid:
        return False  # CuPy would launch one block
    if any(side > most for side, most in zip(grid, _MAX_GRID, strict=False)):
        raise DeviceError(f"{name} would need a grid of {grid}, which no card can launch")
    return True


def _explain(error: Exception, driver: int) -> str:
    if driver == 0:
        return NO_DRIVER
    if "InsufficientDriver" in str(error):
        return (
            f"the NVIDIA driver stops at CUDA {cuda_version(driver)}, before this CuPy; {what_to_install()}"
        )
    return f"CUDA does not start ({error}); check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
