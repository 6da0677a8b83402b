"""Pinned host memory: who may touch it and when, how much there is, and kernels that read it."""

import contextlib

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

from tests import emulator
from tests.emulator.selftests.tools import download, faults, filled, kernel, pinned, upload

COPIES = {"upload": upload, "download": lambda y, host, stream: download(host, y, stream)}


@contextlib.contextmanager
def refused(status):
    with pytest.raises(runtime.CUDARuntimeError, match=status):
        yield


@pytest.mark.parametrize("order", ["early", "late"])
@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("captured", [False, True])
def test_the_host_may_not_change_bytes_in_flight(y, stream, copy, order, captured):
    host = pinned(1, 5)
    with emulator.copy_order(order):
        for place, outcome in [(4, contextlib.nullcontext()), (3, faults("host race", "changed .* a copy"))]:
            if captured:
                stream.begin_capture()
            COPIES[copy](y, host, stream)
            if captured:
                stream.end_capture().launch(stream)
            host[place] = 2
            with outcome:
                stream.synchronize()


def test_a_change_shows_though_a_download_then_covers_it(y, stream):
    host = pinned(1)
    upload(y, host, stream)
    host[0] = 2
    with faults("host race", "a copy to the device"):
        download(host, y, stream)


@pytest.mark.parametrize("order", ["early", "late"])
def test_a_download_is_poison_until_the_host_has_seen_it_finish(y, stream, order):
    host = pinned(7, 8)
    with emulator.copy_order(order):
        download(host[:4], y, stream)
        first = stream.record()
        download(host[2:], y, stream)
        second = stream.record()
        np.testing.assert_equal(host, [np.nan] * 6 + [7, 7])
        first.synchronize()
        np.testing.assert_equal(host, [0, 0] + [np.nan] * 4 + [7, 7])
        while not second.done:
            pass
        assert host.tolist() == [0] * 6 + [7, 7]


def test_bytes_may_go_down_and_up_again_with_no_wait_by_the_host(y, stream):
    z, host = filled(4, 5), pinned(7)
    emulator.settle()
    upload(y, host, stream)
    download(host, z, stream)
    upload(z, host, stream)
    assert (y.get(stream)[0], z.get(stream)[0], host[0]) == (7, 5, 5)


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("verb", ["freed", "unregistered"])
def test_the_host_may_not_unpin_bytes_in_flight(y, stream, copy, verb):
    for waits in True, False:
        if verb == "freed":
            host = np.frombuffer(cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(16), 0), np.float32)
        else:
            host = np.zeros(4, np.float32)
            runtime.hostRegister(host.ctypes.data, 16, 0)
        COPIES[copy](y, host, stream)
        if waits:
            stream.synchronize()
        with contextlib.nullcontext() if waits else faults("host race", verb):
            if verb == "unregistered":
                runtime.hostUnregister(host.ctypes.data)
            del host
        emulator.settle()


def test_a_graph_may_not_outlive_its_pinned_memory(y, stream):
    address = runtime.hostAlloc(16, 0)
    stream.begin_capture()
    runtime.memcpyAsync(y.data.ptr, address, 16, runtime.memcpyHostToDevice, stream.ptr)
    graph = stream.end_capture()
    runtime.freeHost(address)
    with faults("host race", "has freed"):
        graph.launch(stream)


def test_registering_has_the_rules_of_the_runtime(y, stream):
    host = np.zeros(8, np.float32)
    address = host.ctypes.data
    runtime.hostRegister(address + 8, 16, 0)
    with refused("AlreadyRegistered"):
        runtime.hostRegister(address, 12, 0)
    with refused("NotRegistered"):
        runtime.hostUnregister(address)
    with refused("InvalidValue"):
        runtime.freeHost(address + 8)
    for part in host, host[3:]:
        with faults("out of bounds", "only some"):
            upload(y, part, stream)
    runtime.hostUnregister(address + 8)


def test_pinned_bytes_are_counted_and_limited():
    stats, host = emulator.stats, np.zeros(600, np.uint8)
    stats.reset()
    base = stats.pinned_bytes
    with emulator.pinned_limit(base + 1000):
        memory = cupy.cuda.PinnedMemory(500)
        with refused("MemoryAllocation"):
            runtime.hostRegister(host.ctypes.data, 600, 0)
        del memory
        runtime.hostRegister(host.ctypes.data, 600, 0)
        with refused("MemoryAllocation"):
            runtime.hostAlloc(500, 0)
        runtime.hostUnregister(host.ctypes.data)
    assert (stats.pinned_bytes, stats.peak_pinned_bytes) == (base, base + 600)


def gather(y, host, stream, body="y[t] = table[2 * t];"):
    memory = cupy.cuda.UnownedMemory(host.ctypes.data, host.nbytes, host)
    table = cupy.ndarray(host.shape, host.dtype, cupy.cuda.MemoryPointer(memory, 0))
    kernel("float* y, float* table", body)((1,), (4,), (y, table), stream=stream)


def test_a_kernel_reads_pinned_memory_under_the_same_rules(y, stream, other):
    z, host = filled(4), pinned(np.arange(8), 8)
    emulator.settle()
    gather(y, host, stream)
    assert y.get(stream).tolist() == [0, 2, 4, 6]
    gather(y, host, stream)
    with faults("host race", "subject"):
        host[0] = 9
    gather(y, host, stream)
    with faults("stream race", "a copy to the host"):
        download(host, z, other)
    with faults("out of bounds", "pinned argument 1"):
        gather(y, host, stream, "y[t] = table[3 * t];")
    with faults("out of bounds", "read-only"):
        gather(y, host, stream, "table[t] = 1;")
    with faults("out of bounds", "not in device memory"):
        gather(y, np.zeros(8, np.float32), stream)
