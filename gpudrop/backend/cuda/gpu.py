"""A real card, through CuPy: memory, transfers, kernel launches and products, all on one stream."""

import ctypes
from collections import deque
from typing import Any

import numpy as np

from gpudrop.backend.array import Array
from gpudrop.backend.cuda import compiler, libraries
from gpudrop.backend.cuda.cublas import Cublas, Matrix, workspace_bytes
from gpudrop.backend.cuda.device import Argument, Card, Grid, Kernel
from gpudrop.backend.dtypes import HostArray
from gpudrop.errors import DeviceError, OutOfMemoryError

_OLDEST_ARCH = 60
_PINNED_BYTES = 2**22  # larger uploads are weights, which may as well wait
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
        self.cupy = libraries.cupy()
        self._runtime = runtime = self.cupy.cuda.runtime
        try:
            if runtime.getDeviceCount() == 0:
                raise DeviceError("the NVIDIA driver sees no GPU")
            self.device = self.cupy.cuda.Device()
            properties = runtime.getDeviceProperties(self.device.id)
            # A blocking stream is ordered against the default one, where users' own CuPy code runs.
            self.stream = self.cupy.cuda.Stream()
        except runtime.CUDARuntimeError as error:
            raise DeviceError(_explain(error, runtime.driverGetVersion())) from None
        arch = 10 * properties["major"] + properties["minor"]
        self.card = Card(properties["name"].decode(), arch, properties["totalGlobalMem"])
        supported = [known for known in libraries.nvrtc().getSupportedArchs() if known >= _OLDEST_ARCH]
        if arch not in supported:
            fix = (
                "cards from sm_60 to sm_72 need the `cuda12` extra" if arch < 75 else "a newer CUDA is needed"
            )
            raise DeviceError(f"this NVRTC cannot compile for the {self.card.name} (sm_{arch}); {fix}")
        self._loaded: dict[Kernel, tuple[Any, tuple[str, ...]]] = {}
        self._uploads: deque[tuple[Any, Any]] = deque()
        self._workspace = self.allocate(workspace_bytes(self.card), pooled=False)
        self.cublas = Cublas(self.stream.ptr, self._workspace.ptr, workspace_bytes(self.card))

    def allocate(self, nbytes: int, *, pooled: bool) -> Any:
        cuda = self.cupy.cuda
        try:
            with self.device, self.stream:  # the pool keeps each stream's memory apart
                if pooled:
                    return cuda.alloc(nbytes)
                self.cupy.get_default_memory_pool().free_all_blocks()
                return cuda.MemoryPointer(cuda.Memory(nbytes), 0)
        except (cuda.memory.OutOfMemoryError, self._runtime.CUDARuntimeError) as error:
            if getattr(error, "status", None) not in (None, self._runtime.errorMemoryAllocation):
                raise
            free, total = self._runtime.memGetInfo()
            raise OutOfMemoryError(
                f"the {self.card.name} has no room for {nbytes:,} more bytes ({free:,} of {total:,} are free); "
                "use a smaller batch with a larger `every`, a shorter context or a smaller model"
            ) from None

    def upload(self, array: Array, values: HostArray) -> None:
        """A small upload does not wait. It leaves from pinned memory, which is held until the copy is done."""
        kind = self._runtime.memcpyHostToDevice
        if array.nbytes > _PINNED_BYTES:
            self._transfer(_address(array), values.ctypes.data, array.nbytes, kind)
            self.synchronize()
            return
        while self._uploads and self._uploads[0][0].done:
            self._uploads.popleft()
        with self.device:
            pinned = self.cupy.cuda.alloc_pinned_memory(array.nbytes)
            ctypes.memmove(pinned.ptr, values.ctypes.data, array.nbytes)
            self._transfer(_address(array), pinned.ptr, array.nbytes, kind)
            self._uploads.append((self.stream.record(), pinned))

    def download(self, array: Array, out: HostArray) -> None:
        self._transfer(out.ctypes.data, _address(array), array.nbytes, self._runtime.memcpyDeviceToHost)
        self.synchronize()

    def copy(self, source: Array, target: Array) -> None:
        self._transfer(_address(target), _address(source), source.nbytes, self._runtime.memcpyDeviceToDevice)

    def clear(self, array: Array) -> None:
        with self.device:
            self._runtime.memsetAsync(_address(array), 0, array.nbytes, self.stream.ptr)

    def synchronize(self) -> None:
        try:
            self.stream.synchronize()
        except self._runtime.CUDARuntimeError as error:
            raise DeviceError(f"the GPU failed: {error}; `gpudrop doctor` checks the kernels") from error

    def launch(self, kernel: Kernel, grid: Grid, threads: int, *arguments: Argument, shared: int = 0) -> None:
        sides = (grid,) if isinstance(grid, int) else grid
        if 0 in sides:
            return  # CuPy would launch one block
        if any(side > most for side, most in zip(sides, _MAX_GRID, strict=False)):
            raise DeviceError(f"{kernel.name} would need a grid of {sides}, which no card can launch")
        with self.device, self.stream:
            function, types = self._loaded.get(kernel) or self._load(kernel, shared)
            # CuPy checks nothing, and would hand a Python float to a float32 parameter as half of a double.
            if len(arguments) != len(types):
                raise TypeError(f"{kernel.name} takes {len(types)} arguments, not {len(arguments)}")
            function(sides, (threads,), tuple(map(self._convert, arguments, types)), shared_mem=shared)

    def gemm(self, a: Array, b: Array, out: Array, transpose_a: bool, transpose_b: bool, add: bool) -> None:
        left, right, result = (Matrix(_address(x), x.dtype, *x.shape) for x in (a, b, out))
        with self.device:
            self.cublas.gemm(left, right, result, transpose_a, transpose_b, add)

    def view(self, array: Array) -> Any:
        return self.cupy.ndarray(array.shape, array.dtype, array.memory + array.offset)

    def _load(self, kernel: Kernel, shared: int) -> tuple[Any, tuple[str, ...]]:
        cubin, compiled = compiler.build(kernel, self.card.arch)
        function = self.cupy.RawModule(path=str(cubin)).get_function(compiled.symbol)
        if shared > _FREE_SHARED_BYTES:
            function.max_dynamic_shared_size_bytes = shared
        self._loaded[kernel] = function, compiled.parameters
        return self._loaded[kernel]

    def _convert(self, argument: Argument, ptx_type: str) -> Any:
        if argument is None or isinstance(argument, Array):
            if ptx_type == "u64":
                if argument is None:
                    return np.uint64(0)
                return self.cupy.ndarray((argument.nbytes,), np.uint8, argument.memory + argument.offset)
        elif isinstance(argument, float) == ptx_type.startswith("f"):
            return _SCALARS[ptx_type](argument)  # NumPy refuses an integer that does not fit
        raise TypeError(f"a kernel parameter of type {ptx_type} cannot take {argument!r}")

    def _transfer(self, target: int, source: int, nbytes: int, kind: int) -> None:
        with self.device:
            self._runtime.memcpyAsync(target, source, nbytes, kind, self.stream.ptr)


def _address(array: Array) -> int:
    return int(array.memory.ptr + array.offset)


def _explain(error: Exception, driver: int) -> str:
    if driver == 0:
        return "no NVIDIA driver was found; if this machine has an NVIDIA card, install its driver"
    if "InsufficientDriver" in str(error):
        supports = f"{driver // 1000}.{driver % 1000 // 10}"
        return f"the NVIDIA driver stops at CUDA {supports}; update it, or install the `cuda12` extra"
    return f"CUDA does not start ({error}); check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
