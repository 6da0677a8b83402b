"""Pinned memory, and copies to and from it that run beside the kernels, on a stream for each direction.

CuPy's arrays refuse such a copy during a capture, but CUDA makes a node of it, so these call the runtime itself.
"""

import logging
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from gpudrop.backend.array import Array, HostMemory
from gpudrop.backend.cuda.gpu import Gpu, address
from gpudrop.base.errors import DeviceError, OutOfMemoryError

_log = logging.getLogger(__name__)


class Transfers:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._cuda = gpu, gpu.cupy.cuda
        self._has_warned = False
        self._streams = [gpu.stream]

    def allocate(self, memory: HostMemory, nbytes: int) -> None:
        """Not from CuPy's pool of pinned memory, which rounds up to a power of two."""
        cuda = self._cuda
        memory.values, memory.nbytes = None, 0  # the old and the new never exist at once
        try:
            with self._gpu.current():
                pinned = cuda.PinnedMemoryPointer(cuda.PinnedMemory(nbytes), 0)
        except DeviceError:  # whose status depends on the system
            memory.values, memory.is_pinned = _pageable(nbytes), False
            if not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "the system will not pin %s more bytes for the %s, as happens under WSL2, so the run is "
                    "slower: the card waits for each transfer and runs no graphs; the results are identical",
                    f"{nbytes:,}",
                    memory.part,
                )
        else:
            memory.values, memory.is_pinned = np.frombuffer(pinned, np.uint8, nbytes), True
            memory.values.fill(0)
            weakref.finalize(memory.values, _free_when_idle, self._streams, pinned).atexit = False
        memory.nbytes = nbytes

    def start(self, copies: Sequence[tuple[Array, Array]]) -> Callable[[], None]:
        """See `Backend.transfer`."""
        gpu, runtime, is_upload = self._gpu, self._cuda.runtime, copies[0][0].on_host
        kind = runtime.memcpyHostToDevice if is_upload else runtime.memcpyDeviceToHost
        gpu.launched += len(copies)
        with gpu.current():
            stream = self._uploads if is_upload else self._downloads
            self._order(gpu.stream, stream)
            for source, target in copies:
                runtime.memcpyAsync(address(target), address(source), source.nbytes, kind, stream.ptr)
            done = self._mark(stream)
            if not is_upload and not all(target.memory.is_pinned for _, target in copies):
                done.synchronize()  # a later upload from pageable memory may read it at once

        def wait() -> None:
            with gpu.current():
                gpu.stream.wait_event(done)

        return wait

    def _order(self, earlier: Any, later: Any) -> None:
        later.wait_event(self._mark(earlier))

    def _mark(self, stream: Any) -> Any:
        return stream.record(self._cuda.Event(disable_timing=True))

    @cached_property
    def _uploads(self) -> Any:
        return self._new_stream()

    @cached_property
    def _downloads(self) -> Any:
        return self._new_stream()

    def _new_stream(self) -> Any:
        self._streams.append(self._cuda.Stream(non_blocking=True))
        return self._streams[-1]


def _free_when_idle(streams: Sequence[Any], pinned: object) -> None:
    """The `pinned` memory goes when this returns, and CUDA does not promise to wait for its copies.

    Work that failed halfway may have left one that the card's own stream never waits for.
    """
    for stream in streams:
        with suppress(RuntimeError):  # no error can leave a finalizer, and the next call meets the same fault
            stream.synchronize()


def _pageable(nbytes: int) -> Any:
    try:
        return np.zeros(nbytes, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(f"the host has no room for a buffer of {nbytes:,} bytes") from None
