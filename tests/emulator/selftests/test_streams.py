"""Delayed work, events, transfers and graphs."""

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

from tests import emulator
from tests.emulator.selftests.tools import faults, filled, kernel


@pytest.fixture
def stream():
    return cupy.cuda.Stream(non_blocking=True)


@pytest.fixture
def other():
    return cupy.cuda.Stream(non_blocking=True)


@pytest.fixture
def y():
    zeros = filled(4)
    emulator.settle()
    return zeros


def scale_and_add(y, stream, scale, addend):
    with stream:
        kernel("float* y, float a, float b", "y[t] = y[t] * a + b;")(
            (1,), (4,), (y, np.float32(scale), np.float32(addend))
        )


def pinned(value):
    host = np.frombuffer(cupy.cuda.alloc_pinned_memory(16), np.float32, 4)
    host[:] = value
    return host


def upload(y, host, stream):
    runtime.memcpyAsync(y.data.ptr, host.ctypes.data, 16, runtime.memcpyHostToDevice, stream.ptr)


def download(host, y, stream):
    runtime.memcpyAsync(host.ctypes.data, y.data.ptr, 16, runtime.memcpyDeviceToHost, stream.ptr)


def test_work_runs_only_when_something_waits_for_it(y, stream, other):
    scale_and_add(y, stream, 1, 1)
    other.synchronize()
    assert y.get()[0] == 0
    stream.synchronize()
    assert y.get()[0] == 1


def test_the_default_stream_and_blocking_streams_follow_each_other(y):
    blocking = cupy.cuda.Stream()
    scale_and_add(y, cupy.cuda.Stream.null, 1, 1)
    scale_and_add(y, blocking, 10, 0)
    assert y.get()[0] == 10


def test_an_event_on_the_default_stream_follows_blocking_streams(y, stream):
    scale_and_add(y, cupy.cuda.Stream(), 1, 1)
    stream.wait_event(cupy.cuda.Stream.null.record())
    assert y.get(stream)[0] == 1


def test_an_event_brings_along_only_the_work_before_it(y, stream, other):
    scale_and_add(y, stream, 1, 1)
    other.wait_event(stream.record())
    scale_and_add(y, stream, 1, 100)
    scale_and_add(y, other, 10, 0)
    other.synchronize()
    assert y.get()[0] == 10


def test_an_event_is_not_done_at_first_but_polling_ends(y, stream):
    scale_and_add(y, stream, 1, 1)
    event = stream.record()
    assert [event.done, event.done] == [False, True]
    scale_and_add(y, stream, 1, 1)
    assert [stream.done, stream.done] == [False, True]
    assert y.get()[0] == 2


@pytest.mark.parametrize(
    ("source", "expected"), [(pinned, 2), (lambda value: np.full(4, value, np.float32), 1)]
)
def test_an_upload_reads_pinned_memory_late_and_pageable_memory_at_once(y, stream, source, expected):
    host = source(1)
    upload(y, host, stream)
    host[:] = 2
    assert y.get(stream)[0] == expected


def test_a_download_reaches_pinned_memory_only_at_the_wait(y, stream):
    host = pinned(7)
    download(host, y, stream)
    event = stream.record()
    assert host[0] == 7
    event.synchronize()
    assert host[0] == 0


def test_a_copy_must_go_in_the_direction_that_it_names(y, stream):
    with faults("out of bounds", "direction"):
        runtime.memcpyAsync(y.data.ptr, y.data.ptr + 8, 8, runtime.memcpyHostToDevice, stream.ptr)


def test_memory_freed_under_queued_work_outlives_that_work(stream):
    memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(16), 0)
    memory.memset_async(0, 16, stream)
    host = pinned(7)
    runtime.memcpyAsync(host.ctypes.data, memory.ptr, 16, runtime.memcpyDeviceToHost, stream.ptr)
    del memory
    stream.synchronize()
    assert not host.any()


def test_a_graph_runs_at_each_launch_and_not_at_capture(y, stream):
    stream.begin_capture()
    scale_and_add(y, stream, 2, 1)
    graph = stream.end_capture()
    assert y.get(stream)[0] == 0
    emulator.stats.reset()
    for _ in range(3):
        graph.launch(stream)
    assert y.get(stream)[0] == 7
    assert (emulator.stats.graph_launches, emulator.stats.launches) == (3, {"subject": 3})


def test_a_stream_that_forks_from_a_capture_must_join_it_again(y, stream, other):
    def capture(join):
        stream.begin_capture()
        scale_and_add(y, stream, 1, 1)
        other.wait_event(stream.record())
        scale_and_add(y, other, 10, 0)
        if join:
            stream.wait_event(other.record())
        return stream.end_capture()

    capture(join=True).launch(stream)
    assert y.get(stream)[0] == 10
    with faults("illegal during capture", "never waited for"):
        capture(join=False)


FORBIDDEN = {
    "upload": lambda y, host, stream: upload(y, host, stream),
    "download": lambda y, host, stream: download(host, y, stream),
    "stream wait": lambda y, host, stream: runtime.streamSynchronize(stream.ptr),
    "device wait": lambda y, host, stream: cupy.cuda.Device().synchronize(),
    "event wait": lambda y, host, stream: stream.record().synchronize(),
    "event query": lambda y, host, stream: stream.record().done,
    "outside event": lambda y, host, stream: stream.wait_event(cupy.cuda.Stream.null.record()),
    "allocation": lambda y, host, stream: cupy.cuda.Memory(16),
    "pool allocation": lambda y, host, stream: cupy.empty(4),
    "pinned allocation": lambda y, host, stream: runtime.hostAlloc(16, 0),
}


@pytest.mark.parametrize("call", FORBIDDEN)
def test_transfers_waits_and_allocations_spoil_a_capture(y, stream, call):
    host = pinned(0)
    cupy.empty(4)  # leaves a free block in the pool
    stream.begin_capture()
    with faults("illegal during capture"):
        FORBIDDEN[call](y, host, stream)
    with faults("illegal during capture", "spoiled"):
        stream.end_capture()
    assert not stream.is_capturing()


def test_arrays_pass_through_dlpack_and_unowned_memory(stream):
    x = cupy.asarray(np.arange(4, dtype=np.float32))
    unowned = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(x.data.ptr, x.nbytes, x), 0)
    with stream:
        shared = cupy.from_dlpack(cupy.ndarray(4, np.float32, unowned))
    assert shared.data.ptr == x.data.ptr
    assert shared.get().tolist() == [0, 1, 2, 3]


def test_a_destroyed_event_cannot_be_used(stream):
    event = runtime.eventCreate()
    runtime.eventDestroy(event)
    with faults("invalid handle"):
        runtime.eventRecord(event, stream.ptr)
