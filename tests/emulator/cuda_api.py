"""The CUDA runtime, driver and cuBLAS calls that the emulator answers.

A method of Runtime or Driver replaces the function that has its name in CuPy's module, if there is one.
"""

import ctypes
import itertools
from pathlib import Path

from . import copies
from .errors import EmulatorError
from .kernels import Kernel, Module
from .library import OpenHandle, SubmitGemm, library
from .streams import LEGACY_HANDLES, PER_THREAD_HANDLE, Stream

CUDA_VERSION = 13000
INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, NO_BINARY_FOR_GPU = 1, 2, 101, 209
FILE_NOT_FOUND, INVALID_HANDLE, NOT_FOUND, NOT_READY = 301, 400, 500, 600
ALREADY_REGISTERED, NOT_REGISTERED, CAPTURE_INVALIDATED = 712, 713, 901
HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, ANY_DIRECTION = range(5)
UNREGISTERED_MEMORY, PINNED_MEMORY, DEVICE_MEMORY = range(3)
NON_BLOCKING = 1


class Handles(dict):
    """Objects by the integers that stand for them."""

    def __init__(self):
        self._numbers = itertools.count(0x1000)

    def add(self, value):
        handle = next(self._numbers)
        self[handle] = value
        return handle

    def replace(self, handle, value):
        if handle not in self:
            self.__missing__(handle)
        self[handle] = value

    def __missing__(self, handle):
        raise EmulatorError("invalid handle", f"{handle:#x} was never created, or has been destroyed")


class Runtime:
    def __init__(self, gpu, module):
        self._gpu, self._module = gpu, module
        self._events, self._graphs, self._streams = Handles(), Handles(), Handles()
        self._streams |= dict.fromkeys(LEGACY_HANDLES, gpu.streams.legacy)
        self._streams[PER_THREAD_HANDLE] = Stream("the thread's default stream", blocking=True)
        self._queried = {}
        self._stream_numbers = itertools.count(1)

    def error(self, status):
        return self._module.CUDARuntimeError(status)

    def stream_of(self, handle):
        self._gpu.devices.claim()
        stream = self._streams[handle]
        if stream.capture and stream.capture.invalidated:
            raise self.error(CAPTURE_INVALIDATED)
        return stream

    def _require_device(self, device):
        if not 0 <= device < self._gpu.devices.count:
            raise self.error(INVALID_DEVICE)

    # The device

    def _ensure_context(self):
        """There is one context, and it always exists."""

    def driverGetVersion(self):
        return CUDA_VERSION

    def runtimeGetVersion(self):
        return CUDA_VERSION

    def getDeviceCount(self):
        return self._gpu.devices.count

    def getDevice(self):
        return self._gpu.devices.current.device

    def setDevice(self, device):
        self._require_device(device)
        self._gpu.devices.current.device = device

    def deviceGetPCIBusId(self, device):
        self._require_device(device)
        return self._gpu.devices.bus_id(device)

    def getDeviceProperties(self, device):
        self._require_device(device)
        return {name: value for name, _, value in self._gpu.card.facts()} | {
            "name": self._gpu.card.name.encode(),
            "totalGlobalMem": self._gpu.capacity,
        }

    def deviceGetAttribute(self, attribute, device):
        self._require_device(device)
        values = self._gpu.card.attributes()
        if attribute not in values:
            raise self.error(INVALID_VALUE)
        return values[attribute]

    def deviceSynchronize(self):
        self._gpu.devices.claim()
        self._gpu.wait_for_all()

    # Memory

    def memGetInfo(self):
        return max(self._gpu.capacity - self._gpu.stats.live_bytes, 0), self._gpu.capacity

    def malloc(self, size):
        self._gpu.devices.claim()
        address = self._gpu.allocate(size)
        if address is None:
            raise self.error(OUT_OF_MEMORY)
        return address

    def free(self, address):
        self._gpu.free(address)

    def hostAlloc(self, size, flags):
        return self._pin(size, None) if size else 0

    def hostRegister(self, address, size, flags):
        if not address or not size:
            raise self.error(INVALID_VALUE)
        if self._gpu.pinned.block_at(address, size):
            raise self.error(ALREADY_REGISTERED)
        self._pin(size, address)

    def freeHost(self, address):
        if address:
            self._unpin(address, registered=False)

    def hostUnregister(self, address):
        self._unpin(address, registered=True)

    def _pin(self, size, address):
        self._gpu.devices.claim()
        address = self._gpu.pin(size, address)
        if address is None:
            raise self.error(OUT_OF_MEMORY)
        return address

    def _unpin(self, address, registered):
        block = self._gpu.pinned.block_at(address)
        if not block or (block.begin, block.registered) != (address, registered):
            raise self.error(NOT_REGISTERED if registered and not block else INVALID_VALUE)
        self._gpu.unpin(block)

    def pointerGetMemoryType(self, address):
        if library().is_device_memory(address):
            return DEVICE_MEMORY
        return PINNED_MEMORY if self._gpu.pinned.block_at(address) else UNREGISTERED_MEMORY

    def pointerGetAttributes(self, address):
        kind = self.pointerGetMemoryType(address)
        device = -2 if kind == UNREGISTERED_MEMORY else self._gpu.devices.used
        return self._module.PointerAttributes(
            device, address * bool(kind), address * (kind != DEVICE_MEMORY), kind
        )

    def memset(self, address, value, size):
        self.memsetAsync(address, value, size, 0)

    def memsetAsync(self, address, value, size, stream):
        if size:
            self._gpu.fill(self.stream_of(stream), address, value, size)

    def memcpy(self, target, source, size, kind):
        self.memcpyAsync(target, source, size, kind, 0)
        if not library().is_device_memory(target) or not library().is_device_memory(source):
            self.streamSynchronize(0)

    def memcpyAsync(self, target, source, size, kind, stream):
        if not size:
            return
        actual = library().is_device_memory(target) + 2 * library().is_device_memory(source)
        if kind not in (actual, ANY_DIRECTION) or actual == HOST_TO_HOST:
            raise EmulatorError("out of bounds", f"the pointers of a copy do not suit its direction, {kind}")
        transfer = {
            HOST_TO_DEVICE: copies.upload,
            DEVICE_TO_HOST: copies.download,
            DEVICE_TO_DEVICE: copies.on_device,
        }
        transfer[actual](self._gpu, self.stream_of(stream), target, source, size)

    # Streams

    def streamCreate(self):
        return self.streamCreateWithFlags(0)

    def streamCreateWithFlags(self, flags):
        self._gpu.devices.claim()
        name = f"stream {next(self._stream_numbers)}"
        return self._streams.add(Stream(name, blocking=not flags & NON_BLOCKING))

    def streamCreateWithPriority(self, flags, priority):
        return self.streamCreateWithFlags(flags)

    def streamGetFlags(self, stream):
        return 0 if stream in LEGACY_HANDLES or self.stream_of(stream).blocking else NON_BLOCKING

    def streamDestroy(self, stream):
        self._streams[stream].destroyed = True
        del self._streams[stream]
        self._queried.pop(stream, None)

    def _end_of(self, handle):
        """What a wait or a query for a stream is for."""
        stream = self.stream_of(handle)
        self._gpu.captures.refuse("a wait or a query", stream)
        self._gpu.captures.refuse_default(stream)
        return stream.end()

    def streamSynchronize(self, stream):
        self._gpu.wait(self._end_of(stream))

    def streamQuery(self, stream):
        mark, earlier = self._end_of(stream), self._queried.get(stream)
        mark.asked = earlier is not None and earlier.count == mark.count
        self._queried[stream] = mark
        return 0 if self._gpu.poll(mark) else NOT_READY

    def streamWaitEvent(self, stream, event, flags=0):
        if mark := self._events[event]:
            self._gpu.streams.follow(self.stream_of(stream), mark)

    # Events

    def eventCreate(self):
        return self._events.add(None)

    def eventCreateWithFlags(self, flags):
        return self._events.add(None)

    def eventDestroy(self, event):
        del self._events[event]

    def eventRecord(self, event, stream):
        self._events.replace(event, self._gpu.streams.record(self.stream_of(stream)))

    def eventQuery(self, event):
        mark = self._events[event]
        return 0 if mark is None or self._gpu.poll(mark) else NOT_READY

    def eventSynchronize(self, event):
        if mark := self._events[event]:
            self._gpu.wait(mark)

    def eventElapsedTime(self, start, end):
        """Says nothing of speed: each piece of work between the events counts as a millisecond."""
        first, last = self._events[start], self._events[end]
        if not first or not last:
            raise self.error(INVALID_HANDLE)
        for mark in first, last:
            self._gpu.captures.refuse_captured("a time", mark)
        if not (first.reached and last.reached):
            raise self.error(NOT_READY)
        return float(abs(last.count - first.count))

    # Graphs

    def streamBeginCapture(self, stream, mode=None):
        self._gpu.captures.begin(self.stream_of(stream))

    def streamIsCapturing(self, stream):
        return self._streams[stream].capture is not None

    def streamEndCapture(self, stream):
        self._gpu.devices.claim()
        capture = self._gpu.captures.end(self._streams[stream])
        if capture.invalidated:
            raise self.error(CAPTURE_INVALIDATED)
        return self._graphs.add(capture)

    def graphInstantiate(self, graph):
        made = self._gpu.make_graph(self._graphs[graph])
        if made is None:
            raise self.error(OUT_OF_MEMORY)
        return self._graphs.add(made)

    def graphUpload(self, graph, stream):
        """There is nothing to prepare."""

    def graphLaunch(self, graph, stream):
        self._gpu.launch_graph(self.stream_of(stream), self._graphs[graph])

    def graphDestroy(self, graph):
        del self._graphs[graph]

    def graphExecDestroy(self, graph):
        self._gpu.destroy_graph(self._graphs[graph])
        del self._graphs[graph]


class Driver:
    def __init__(self, gpu, module, stream_of):
        self._gpu, self._module, self.stream_of = gpu, module, stream_of
        self._modules, self._kernels = Handles(), Handles()
        self._arguments = None  # of the RawKernel that is being launched

    def error(self, status):
        # CuPy's constructor would ask the missing driver for the text.
        error = self._module.CUDADriverError.__new__(self._module.CUDADriverError)
        RuntimeError.__init__(error, f"CUDA driver error {status}")
        error.status = status
        return error

    def moduleLoad(self, path):
        if not (path.isascii() and Path(path).is_file()):  # as on Windows
            raise self.error(FILE_NOT_FOUND)
        return self.moduleLoadData(Path(path).read_bytes())

    def moduleLoadData(self, image):
        module = Module(image)
        if not module.runs_on(self._gpu.card):
            raise self.error(NO_BINARY_FOR_GPU)
        return self._modules.add((module, {}))

    def moduleUnload(self, module):
        del self._modules[module]

    def moduleGetFunction(self, module, name):
        module, handles = self._modules[module]
        if name not in module.ptx.functions:
            raise self.error(NOT_FOUND)
        if name not in handles:
            handles[name] = self._kernels.add(Kernel(module, name))
        return handles[name]

    def funcGetAttribute(self, attribute, function):
        kernel = self._kernels[function]
        values = {
            "MAX_THREADS_PER_BLOCK": kernel.max_threads,
            "SHARED_SIZE_BYTES": kernel.variables.static_shared_bytes,
            "CONST_SIZE_BYTES": 0,
            "LOCAL_SIZE_BYTES": kernel.variables.local_bytes,
            "NUM_REGS": kernel.registers,
            "PTX_VERSION": kernel.module.ptx.target,
            "BINARY_VERSION": kernel.module.ptx.target,
            "CACHE_MODE_CA": 0,
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": kernel.max_dynamic_shared_bytes,
            "PREFERRED_SHARED_MEMORY_CARVEOUT": -1,
        }
        return {getattr(self._module, f"CU_FUNC_ATTRIBUTE_{name}"): v for name, v in values.items()}[
            attribute
        ]

    def funcSetAttribute(self, function, attribute, value):
        if attribute == self._module.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            self._kernels[function].allow_dynamic_shared(self._gpu.card, value)
        elif attribute != self._module.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
            raise self.error(INVALID_VALUE)

    def launchKernel(self, function, gx, gy, gz, bx, by, bz, shared_bytes, stream, pointers, extra):
        kernel, grid, block = self._kernels[function], (gx, gy, gz), (bx, by, bz)
        self._gpu.launch(self.stream_of(stream), kernel, grid, block, shared_bytes, pointers, self._arguments)

    def lowered_name(self, function):
        return self._kernels[function].lowered_name

    def launch_raw(self, function, grid, block, arguments, launch):
        """Calls `launch`, which ends in launchKernel, with what only the RawKernel's caller knows."""
        kernel = self._kernels[function]
        kernel.check_launch(self._gpu.card, grid, block, 0)  # CuPy would turn a grid of 0 into 1
        kernel.check_arguments(arguments)
        self._arguments = arguments
        try:
            launch()
        finally:
            self._arguments = None


def connect_cublas(gpu, stream_of):
    """Returns the callbacks, which must be kept alive."""

    def answering(name, call, *arguments):
        if gpu.status_of(name):
            return 0
        # cuBLAS can only return a status, so the fault itself is raised at the next wait.
        try:
            call(*arguments)
        except EmulatorError as fault:
            gpu.hold(fault)
            return 0
        except RuntimeError:  # CUDA's own error, in a capture that is invalidated
            return 0
        return gpu.card.capability

    def gemm(stream, description, size, has_own_workspace):
        gpu.gemm(stream_of(stream), ctypes.string_at(description, size), has_own_workspace)

    callbacks = (
        OpenHandle(lambda: answering("cublasCreate", gpu.captures.refuse, "creating a cuBLAS handle")),
        SubmitGemm(lambda *arguments: answering("cublasGemm", gemm, *arguments)),
    )
    library().connect_cublas(*callbacks)
    return callbacks
