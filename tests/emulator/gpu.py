"""The emulated card: its memory, its settings, and the work that it accepts."""

import contextlib
import copy
import ctypes
import random
from collections import Counter
from dataclasses import dataclass, field

from .cards import CARDS
from .devices import Devices
from .errors import EmulatorError
from .kernels import Order, chosen_blocks
from .library import Touched, check, library
from .pinned import PinnedMemory
from .products import Product
from .streams import Streams
from .work import DOWNLOAD, UPLOAD, Footprint, Work, first_shared

# While kernels are skipped, larger copies with pinned memory are too, so that a model of any size can be counted.
LARGEST_UNSKIPPED_BYTES = 1 << 20


@dataclass
class Stats:
    """Launches, products and copies count when they are submitted, and again at each launch of their graph."""

    launches: Counter = field(default_factory=Counter)  # by demangled name, without the parameters
    executed: Counter = field(default_factory=Counter)  # the launches whose bodies ran, by lowered name
    gemms: int = 0
    graph_launches: int = 0
    waits: int = 0
    allocations: int = 0
    live_bytes: int = 0
    peak_bytes: int = 0
    pinned_bytes: int = 0
    peak_pinned_bytes: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0

    def reset(self):
        live, pinned = self.live_bytes, self.pinned_bytes
        self.__init__(live_bytes=live, peak_bytes=live, pinned_bytes=pinned, peak_pinned_bytes=pinned)

    def count(self, work):
        if work.kind == "kernel":
            self.launches[work.name] += 1
        elif work.kind == "product":
            self.gemms += 1
        elif work.kind == UPLOAD:
            self.uploaded_bytes += work.nbytes
        elif work.kind == DOWNLOAD:
            self.downloaded_bytes += work.nbytes

    def as_dict(self):
        return copy.deepcopy(vars(self))


class CopyOrder:
    """Whether a copy between the host and the card runs as early as its events allow, or as late."""

    def __init__(self, choice="late"):
        if choice not in ("early", "late") and not isinstance(choice, int):
            raise ValueError(f'an order of copies is "early", "late" or a seed, not {choice!r}')
        self._choice, self._random = choice, random.Random(choice)

    def next_is_early(self):
        return self._random.random() < 0.5 if isinstance(self._choice, int) else self._choice == "early"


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

        self.stats = Stats()
        self.streams = Streams(self._note)
        self.captures = self.streams.captures
        self.pinned = PinnedMemory(self.hold)
        self._sizes = {}  # of device allocations, by address
        self._untouched = set()  # allocations that the pool has yet to hand out
        self._freed = []
        self._held_fault = None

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

    def _pinned_block(self, address, size):
        """The block that holds these host bytes, or None if they are pageable."""
        block = self.pinned.block_at(address, size)
        if block and not block.begin <= address <= block.end - size:
            detail = f"only some of the {size} bytes at {address:#x} are in one block of pinned memory"
            raise EmulatorError("out of bounds", detail)
        return block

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

    def copy(self, stream, target, source, size):
        self.submit(
            stream,
            "copy",
            "a copy on the device",
            lambda: library().copy(target, source, size),
            lambda: Footprint((source, source + size), (target, target + size)),
            nbytes=size,
        )

    def upload(self, stream, target, source, size):
        def call():
            return library().upload(target, data, size)

        block = self._host_side(stream, source, size)
        # The driver stages pageable memory before it returns.
        data = source + block.shift if block else ctypes.string_at(source, size)
        footprint = Footprint((data, data + size) if block else (), (target, target + size))
        self._transfer(stream, UPLOAD, "a copy to the device", call, footprint, block, source, size)

    def download(self, stream, target, source, size):
        def call():
            return library().download(data, source, size, not self.skips_kernels)

        block = self._host_side(stream, target, size)
        data = target + block.shift if block else target
        footprint = Footprint((source, source + size), (data, data + size) if block else ())
        self._transfer(stream, DOWNLOAD, "a copy to the host", call, footprint, block, target, size)
        if not block:
            self.wait(stream.mark())

    def _host_side(self, stream, address, size):
        block = self._pinned_block(address, size)
        if not block:
            self.captures.refuse("a copy with pageable memory", stream)
        return block

    def _transfer(self, stream, kind, name, call, footprint, block, address, size):
        skipped = block and self.skips_kernels and size > LARGEST_UNSKIPPED_BYTES
        pinned = [(block, address, address + size)] if block and not skipped else []
        self.submit(
            stream,
            kind,
            name,
            (lambda: None) if skipped else call,
            lambda: footprint,
            nbytes=size,
            pinned=pinned,
        )

    def launch(self, stream, kernel, grid, block, shared_bytes, pointers, arguments):
        """`arguments` describes those of a RawKernel, and is None for CuPy's own kernels."""
        kernel.check_launch(self.card, grid, block, shared_bytes)
        parameters = kernel.read_parameters(pointers)
        extents = {argument.extent for argument in arguments or [] if argument.extent}
        mapped = {extent: home for extent in extents if (home := self._pinned_block(*extent))}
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

    def launch_graph(self, stream, capture):
        self.stats.graph_launches += 1
        self.streams.replay(stream, capture)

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
