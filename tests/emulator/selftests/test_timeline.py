"""The record of submitted work, and its schedule."""

import ctypes

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

from tests import emulator
from tests.emulator.selftests.tools import Cublas, download, pinned, scale_and_add, upload


def test_the_record_has_each_piece_of_work_and_what_it_follows(y, stream, other):
    host = pinned(0)
    emulator.stats.reset()
    with emulator.recording() as record:
        upload(y, host, other)
        stream.wait_event(other.record())
        scale_and_add(y, stream, 1, 1)
        stream.synchronize()
        download(host, y[:2], other)
    assert [(one.kind, one.nbytes, one.after) for one in record] == [
        ("upload", 16, ()),
        ("kernel", 16, (0,)),
        ("host wait", 0, (0, 1)),
        ("download", 8, (0, 2)),
    ]
    assert record[0].stream == record[3].stream != record[1].stream
    assert (emulator.stats.uploaded_bytes, emulator.stats.downloaded_bytes, emulator.stats.waits) == (
        16,
        8,
        1,
    )
    assert emulator.schedule(record, transfer_rate=8, memory_rate=4) == (7, 4, 2, 1)


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize(("buffers", "total"), [(1, 4 * 3), (2, 1 + 4 * 2)])
def test_a_second_buffer_hides_all_uploads_but_the_first(stream, other, buffers, total, captured):
    """Each upload takes a second and each product two. The host has no room for matrices of this size."""
    side = 1 << 17
    nbytes = 4 * side**2
    with emulator.memory_limit(1 << 40), emulator.skipping_kernels():
        memory = [cupy.cuda.Memory(nbytes) for _ in range(3)]
        *slots, out = (
            cupy.ndarray((side, side), np.float32, cupy.cuda.MemoryPointer(one, 0), order="F")
            for one in memory
        )
        host, workspace = cupy.cuda.PinnedMemory(nbytes), cupy.empty(256, np.uint8)
        cublas, used = Cublas(), {}
        cublas.SetStream_v2(ctypes.c_void_p(stream.ptr))
        cublas.SetWorkspace_v2(ctypes.c_void_p(workspace.data.ptr), ctypes.c_size_t(256))
        with emulator.recording() as record:
            if captured:
                stream.begin_capture()
            start = stream.record()
            for turn in range(4):
                slot = slots[turn % buffers]
                other.wait_event(used.get(turn % buffers, start))
                runtime.memcpyAsync(slot.data.ptr, host.ptr, nbytes, runtime.memcpyHostToDevice, other.ptr)
                stream.wait_event(other.record())
                assert cublas.gemm(slot, slot, out) == 0
                used[turn % buffers] = stream.record()
            if captured:
                stream.end_capture().launch(stream)
    times = emulator.schedule(record, transfer_rate=nbytes, flop_rate=side**3)
    assert (times.total, times.waiting) == (total, total - 8)
