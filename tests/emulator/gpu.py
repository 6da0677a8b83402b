"""The emulated card: its memory, its settings, and the work that it accepts."""

import copy
import ctypes
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from .cards import CARDS
from .devices import Devices
from .kernels import Order, chosen_blocks
from .library import check, library
from .streams import Streams


@dataclass
class Stats:
    """Launches and products count when they are submitted, and again at each launch of their graph."""

    launches: Counter = field(default_factory=Counter)  # by demangled name, without the parameters
    executed: Counter = field(default_factory=Counter)  # the launches whose bodies ran, by lowered name
    gemms: int = 0
    graph_launches: int = 0
    waits: int = 0
    allocations: int = 0
    live_bytes: int = 0
    peak_bytes: int = 0

    def reset(self):
        self.__init__(live_bytes=self.live_bytes, peak_bytes=self.live_bytes)

    def as_dict(self):
        return copy.deepcopy(vars(self))


@dataclass
class CountedWork:
    """Work that adds to the statistics whenever it is submitted to run."""

    run: Callable
    count: Callable

    def __call__(self):
        self.run()


class Gpu:
    def __init__(self):
        self.card = CARDS["sm_86"]
        self.devices = Devices()
        self.capacity = 8 << 30
        self.order = Order()
        self.block_choice = None
        self.skips_kernels = False
        self.counted = None  # or a list, which gets a CountedLaunch for each kernel that runs
        self.nccl_patience = 120  # seconds

        self.stats = Stats()
        self.streams = Streams()
        self._sizes = {}  # of device allocations, by address
        self._pinned = {}  # ctypes buffers, by address
        self._untouched = set()  # allocations that the pool has yet to hand out
        self._freed = []
        self._held_fault = None

    # Memory

    def allocate(self, size):
        """Returns the address, or None when the card is full."""
        self.streams.refuse_during_capture("an allocation")
        if self.stats.live_bytes + size > self.capacity:
            return None
        address = ctypes.c_uint64()
        if size:
            check(library().allocate(size, address), "cudaMalloc")
            self._sizes[address.value] = size
            self._untouched.add(address.value)
        self.stats.allocations += 1
        self.stats.live_bytes += size
        self.stats.peak_bytes = max(self.stats.peak_bytes, self.stats.live_bytes)
        return address.value

    def free(self, address):
        if address:
            self.stats.live_bytes -= self._sizes.pop(address)
            self._release_when_idle(lambda: check(library().free(address), "cudaFree"))

    def holds(self, address, size):
        """Whether the bytes lie in one allocation that the program has not freed."""
        return any(0 <= address - begin <= length - size for begin, length in list(self._sizes.items()))

    def allocate_pinned(self, size):
        self.streams.refuse_during_capture("an allocation")
        buffer = ctypes.create_string_buffer(size + 512)
        address = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % 512
        self._pinned[address] = buffer, size
        return address

    def free_pinned(self, address):
        if address:
            self._release_when_idle([self._pinned.pop(address)].clear)

    def is_pinned(self, address):
        return any(0 <= address - begin < size for begin, (_, size) in list(self._pinned.items()))

    def _release_when_idle(self, release):
        """CUDA waits for the card before it frees. The garbage collector may call at any moment, even in the
        middle of the emulator's own work, so here the memory outlives the work instead.
        """
        self._freed.append((self.streams.marks(), release))

    # Work

    def fill(self, stream, address, value, size):
        self.streams.submit(stream, lambda: check(library().fill(address, value, size), "a memset"))

    def forget(self, stream, address, size):
        if size:
            self.streams.submit(stream, lambda: check(library().forget(address, size), "forget"))

    def recycle(self, stream, address, size):
        """Forgets a block that the pool hands out, once the work of its former owner is done."""
        if address in self._untouched:
            self._untouched.remove(address)
        elif stream.queue:
            self.forget(stream, address, size)
        else:  # at once, since the new owner is then free to use it on any stream
            check(library().forget(address, size), "the pool")

    def copy(self, stream, target, source, size):
        self.streams.submit(
            stream, lambda: check(library().copy(target, source, size), "a copy on the device")
        )

    def upload(self, stream, target, source, size):
        self.streams.refuse_during_capture("a host transfer", stream)
        if not self.is_pinned(source):
            source = ctypes.string_at(source, size)  # the driver stages pageable memory before it returns
        self.streams.submit(
            stream, lambda: check(library().upload(target, source, size), "a copy to the device")
        )

    def download(self, stream, target, source, size):
        self.streams.refuse_during_capture("a host transfer", stream)

        def work():
            check(library().download(target, source, size, not self.skips_kernels), "a copy to the host")

        self.streams.submit(stream, work)
        if not self.is_pinned(target):
            self.wait(stream.mark())

    def launch(self, stream, kernel, grid, block, shared_bytes, pointers, arguments):
        """`arguments` describes those of a RawKernel, and is None for CuPy's own kernels."""
        kernel.check_launch(self.card, grid, block, shared_bytes)
        parameters = kernel.read_parameters(pointers)
        arrays = kernel.tag_arrays(parameters, arguments or [])

        def work():
            if not self.skips_kernels:
                blocks = chosen_blocks(grid, None if arguments is None else self.block_choice)
                traffic = None
                if self.counted is not None:
                    self.counted.append(kernel.counted(grid, block, shared_bytes))
                    traffic = self.counted[-1].traffic
                kernel.run(grid, block, shared_bytes, parameters, arrays, blocks, self.order, traffic)
                self.stats.executed[kernel.lowered_name] += 1

        self._submit_counted(stream, CountedWork(work, lambda: self.stats.launches.update([kernel.name])))

    def gemm(self, stream, description, has_own_workspace):
        if not has_own_workspace:
            self.streams.refuse_during_capture("a product for which cuBLAS allocates the workspace", stream)

        def work():
            if not self.skips_kernels:
                check(library().gemm(description), "cublasGemmEx")

        def count():
            self.stats.gemms += 1

        self._submit_counted(stream, CountedWork(work, count))

    def launch_graph(self, stream, graph):
        self.stats.graph_launches += 1
        for work in graph:
            self._submit_counted(stream, work)

    def _submit_counted(self, stream, work):
        if isinstance(work, CountedWork) and not stream.capture:
            work.count()
        self.streams.submit(stream, work)

    # Waiting

    def wait(self, mark):
        self.stats.waits += 1
        self._raise_held_fault()
        self.streams.wait(mark)
        self._release_freed()

    def wait_for_all(self):
        self.streams.refuse_during_capture("a wait")
        self.stats.waits += 1
        self.settle()

    def settle(self):
        """Runs all queued work, without counting as a wait of the program's."""
        self._raise_held_fault()
        self.streams.drain()
        self._release_freed()

    def hold(self, fault):
        """Keeps a fault for the next wait, when it arose where no exception can pass."""
        self._held_fault = self._held_fault or fault

    def _raise_held_fault(self):
        fault, self._held_fault = self._held_fault, None
        if fault:
            raise fault

    def _release_freed(self):
        freed, self._freed = self._freed, []
        for marks, release in freed:
            if all(mark.reached for mark in marks):
                release()
            else:
                self._freed.append((marks, release))
