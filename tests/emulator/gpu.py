"""The emulated card: its memory, its settings, and the work that it accepts."""

import contextlib
import ctypes

from .cards import CARDS
from .copies import CopyOrder
from .devices import Devices
from .failures import Failure
from .kernels import Order, chosen_blocks
from .library import Touched, check, library
from .pinned import PinnedMemory
from .products import Product
from .statistics import Stats
from .streams import Graph, Streams
from .work import DOWNLOAD, UPLOAD, Footprint, Work, first_shared


class Gpu:
    def __init__(self):
        self.card = CARDS["sm_86"]
        self.devices = Devices()
        self.capacity = 8 << 30
        self.pinned_capacity = float("inf")
        self.order = Order()
        self.copy_order = CopyOrder()
        self.recorder = None
        self.block_choice = None
        self.skips_kernels = False
        self.counted = None  # or a list, which gets a CountedLaunch for each kernel that runs
        self.nccl_patience = 120  # seconds
        self.graph_kernel_bytes = 0
        self.failure = Failure()

        self.stats = Stats()
        self.streams = Streams(self._note)
        self.captures = self.streams.captures
        self.pinned = PinnedMemory(self.hold)
        self._sizes = {}  # of device allocations, by address
        self._untouched = set()  # allocations that the pool has yet to hand out
        self._freed = []
        self._held_fault = None

    def status_of(self, call):
        """0, or the status with which this call is to fail. A failure invalidates the captures under way."""
        status = self.failure.status_of(call)
        if status:
            for stream in self.captures.members:
                stream.capture.invalidated = True
        return status

    # Memory

    def allocate(self, size):
        """Returns the address, or None when the card is full."""
        self.captures.refuse("an allocation")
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

    def pin(self, size, address=None):
        """Allocates host memory, or registers what is at the address. Returns None when no more can be pinned."""
        self.captures.refuse("an allocation")
        if self.stats.pinned_bytes + size > self.pinned_capacity:
            return None
        self.stats.pinned_bytes += size
        self.stats.peak_pinned_bytes = max(self.stats.peak_pinned_bytes, self.stats.pinned_bytes)
        return self.pinned.add(size, address)

    def unpin(self, block):
        self.stats.pinned_bytes -= block.end - block.begin
        self.pinned.remove(block)
        self._release_when_idle([block].clear)

    def _release_when_idle(self, release):
        """CUDA waits for the card before it frees. The garbage collector may call at any moment, even in the
        middle of the emulator's own work, so here the memory outlives the work instead.
        """
        self._freed.append((self.streams.marks(), release))

    # Work

    def submit(self, stream, kind, name, call, footprint, **details):
        """Submits work whose bytes are known beforehand. `call` does it, and may return a native fault."""

        def run(step):
            self.streams.races.check(step)
            check(call(), name)

        self.streams.submit(stream, Work(kind, name, run, footprint, **details))

    def _note(self, step):
        work = step.work
        for block, begin, end in work.pinned:
            self.pinned.lend(step, block, begin, end)
        self.stats.count(work)
        step.early = work.kind in (UPLOAD, DOWNLOAD) and self.copy_order.next_is_early()
        if self.recorder and work.kind != "forget":
            self.recorder.add_step(step)

    def fill(self, stream, address, value, size):
        self.submit(
            stream,
            "memset",
            "a memset",
            lambda: library().fill(address, value, size),
            lambda: Footprint(writes=(address, address + size)),
            nbytes=size,
        )

    def forget(self, stream, address, size):
        def run(step):
            # No card does this work, so a copy on another stream is free to be unordered against it.
            copies = [one for one in self.streams.races.rivals(step) if one.work.kind in (UPLOAD, DOWNLOAD)]
            if not any(
                first_shared(part, (address, address + size)) for one in copies for part in one.footprint
            ):
                check(library().forget(address, size), "forget")

        if size:
            self.streams.submit(stream, Work("forget", "forget", run))

    def recycle(self, stream, address, size):
        """Forgets a block that the pool hands out, once the work of its former owner is done."""
        if address in self._untouched:
            self._untouched.remove(address)
        elif stream.queue:
            self.forget(stream, address, size)
        else:  # at once, since the new owner is then free to use it on any stream
            check(library().forget(address, size), "the pool")

    def launch(self, stream, kernel, grid, block, shared_bytes, pointers, arguments):
        """`arguments` describes those of a RawKernel, and is None for CuPy's own kernels."""
        kernel.check_launch(self.card, grid, block, shared_bytes)
        parameters = kernel.read_parameters(pointers)
        extents = {argument.extent for argument in arguments or [] if argument.extent}
        mapped = {extent: home for extent in extents if (home := self.pinned.block_holding(*extent))}
        arrays = kernel.tag_arrays(parameters, arguments or [], mapped)

        def run(step):
            if self.skips_kernels:
                return
            blocks = chosen_blocks(grid, None if arguments is None else self.block_choice)
            traffic, touched = None, Touched() if self.streams.may_race(step) else None
            if self.counted is not None:
                self.counted.append(kernel.counted(grid, block, shared_bytes))
                traffic = self.counted[-1].traffic
            try:
                kernel.run(
                    grid, block, shared_bytes, parameters, arrays, blocks, self.order, traffic, touched
                )
            finally:  # a race is the likely cause of any other fault
                if touched:
                    step.touched = Footprint(*touched.parts())
                    self.streams.races.check(step)
            self.stats.executed[kernel.lowered_name] += 1

        pinned = [] if self.skips_kernels else [(home, at, at + size) for (at, size), home in mapped.items()]
        nbytes = sum(size for _, size in extents - mapped.keys())
        self.streams.submit(stream, Work("kernel", kernel.name, run, nbytes=nbytes, pinned=pinned))

    def gemm(self, stream, description, has_own_workspace):
        if not has_own_workspace:
            self.captures.refuse("a product for which cuBLAS allocates the workspace", stream)

        def call():
            return None if self.skips_kernels else library().gemm(description)

        product = Product.from_buffer_copy(description)
        self.submit(stream, "product", "cublasGemmEx", call, product.footprint, flops=product.flops)

    def make_graph(self, capture):
        """Returns None when the card is full."""
        stats, graph = self.stats, Graph(capture, nbytes=capture.kernels * self.graph_kernel_bytes)
        if graph.nbytes and stats.live_bytes + graph.nbytes > self.capacity:
            return None
        stats.graphs_made += 1
        stats.live_bytes += graph.nbytes
        stats.peak_bytes = max(stats.peak_bytes, stats.live_bytes)
        stats.graph_kernels += capture.kernels
        stats.peak_graph_kernels = max(stats.peak_graph_kernels, stats.graph_kernels)
        return graph

    def destroy_graph(self, graph):
        self.stats.live_bytes -= graph.nbytes
        self.stats.graph_kernels -= graph.capture.kernels

    def launch_graph(self, stream, graph):
        self.stats.graph_launches += 1
        self.streams.replay(stream, graph)

    # Waiting

    def wait(self, mark):
        self.stats.waits += 1
        with self._observing():
            marks = self.streams.wait(mark)
        if self.recorder:
            self.recorder.add_wait(marks)

    def wait_for_all(self):
        self.captures.refuse("a wait")
        self.stats.waits += 1
        if self.recorder:
            self.recorder.add_wait(self.streams.marks())
        self.settle()

    def settle(self):
        """Runs all queued work, without counting as a wait of the program's."""
        with self._observing():
            self.streams.drain()

    def poll(self, mark):
        try:
            return self.streams.poll(mark)
        finally:
            self.pinned.take_back()

    @contextlib.contextmanager
    def _observing(self):
        self._raise_held_fault()
        try:
            yield
        finally:
            self.pinned.take_back()
        self._release_freed()
        self._raise_held_fault()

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
            if all(mark.awaited for mark in marks):
                release()
            else:
                self._freed.append((marks, release))
