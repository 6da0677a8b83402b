"""Delayed work, events and transfers."""

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

from tests import emulator
from tests.emulator.selftests.tools import download, faults, filled, pinned, scale_and_add, upload


def kernels_run():
    return emulator.stats.executed.total()


def test_work_runs_only_when_something_waits_for_it(y, stream, other):
    before = kernels_run()
    scale_and_add(y, stream, 1, 1)
    other.synchronize()
    assert kernels_run() == before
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
    z = filled(4)
    emulator.settle()
    before = kernels_run()
    scale_and_add(y, stream, 1, 1)
    other.wait_event(stream.record())
    scale_and_add(z, stream, 1, 100)
    scale_and_add(y, other, 10, 0)
    assert y.get(other)[0] == 10
    assert kernels_run() == before + 2


def test_an_event_is_not_done_at_first_but_polling_ends(y, stream):
    scale_and_add(y, stream, 1, 1)
    event = stream.record()
    assert [event.done, event.done] == [False, True]
    scale_and_add(y, stream, 1, 1)
    assert [stream.done, stream.done] == [False, True]
    assert y.get(stream)[0] == 2


def test_an_upload_reads_pageable_memory_at_once(y, stream):
    host = np.ones(4, np.float32)
    upload(y, host, stream)
    host[:] = 2
    assert y.get(stream)[0] == 1


@pytest.mark.parametrize(("order", "hurried"), [("early", {True}), ("late", {False}), (0, {True, False})])
def test_a_copy_runs_as_early_or_as_late_as_its_events_allow(y, stream, other, order, hurried):
    """The download is of unwritten bytes, so its fault tells when it runs."""
    unwritten, host, outcomes = cupy.empty(4, np.float32), pinned(0), set()
    with emulator.copy_order(order):
        for _ in range(8):
            scale_and_add(y, stream, 1, 1)
            other.wait_event(stream.record())
            download(host, unwritten, other)  # not yet, since the kernel has not run
            early = True
            with faults("unwritten memory"):
                stream.synchronize()
                early = False
            outcomes.add(early)
    assert outcomes == hurried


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
