"""Capture, on one stream and across several, and the graphs that come of it."""

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

from tests import emulator
from tests.emulator.selftests.tools import download, faults, pinned, scale_and_add, upload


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
    "pageable upload": lambda y, host, stream: upload(y, host, stream),
    "pageable download": lambda y, host, stream: download(host, y, stream),
    "stream wait": lambda y, host, stream: runtime.streamSynchronize(stream.ptr),
    "device wait": lambda y, host, stream: cupy.cuda.Device().synchronize(),
    "event wait": lambda y, host, stream: stream.record().synchronize(),
    "event query": lambda y, host, stream: stream.record().done,
    "outside event": lambda y, host, stream: stream.wait_event(cupy.cuda.Stream.null.record()),
    "default stream": lambda y, host, stream: cupy.cuda.Stream.null.wait_event(stream.record()),
    "registration": lambda y, host, stream: runtime.hostRegister(host.ctypes.data, 16, 0),
    "allocation": lambda y, host, stream: cupy.cuda.Memory(16),
    "pool allocation": lambda y, host, stream: cupy.empty(4),
    "pinned allocation": lambda y, host, stream: runtime.hostAlloc(16, 0),
}


@pytest.mark.parametrize("call", FORBIDDEN)
def test_transfers_waits_and_allocations_spoil_a_capture(y, stream, call):
    host = np.zeros(4, np.float32)
    cupy.empty(4)  # leaves a free block in the pool
    stream.begin_capture()
    with faults("illegal during capture"):
        FORBIDDEN[call](y, host, stream)
    with faults("illegal during capture", "spoiled"):
        stream.end_capture()
    assert not stream.is_capturing()


def test_a_fork_with_no_work_must_join_too(stream, other):
    stream.begin_capture()
    other.wait_event(stream.record())
    assert other.is_capturing()
    with faults("illegal during capture", "never waited for"):
        stream.end_capture()
    assert not other.is_capturing()


def test_a_captured_copy_uses_the_pinned_bytes_of_each_launch(y, stream, other):
    source, target, event = pinned(-1), pinned(-1), cupy.cuda.Event(disable_timing=True)
    stream.begin_capture()
    event.record(stream)
    other.wait_event(event)
    upload(y, source, other)
    event.record(other)
    stream.wait_event(event)
    scale_and_add(y, stream, 2, 0)
    download(target, y, stream)
    graph = stream.end_capture()
    assert target[0] == -1
    for value in 3, 4:
        source[:] = value
        graph.launch(stream)
        stream.synchronize()
        assert target[0] == 2 * value


def test_a_launch_uses_no_stream_but_its_own(y, stream, other):
    stream.begin_capture()
    other.wait_event(stream.record())
    scale_and_add(y, other, 1, 1)
    stream.wait_event(other.record())
    stream.end_capture().launch(stream)
    with faults("stream race", "branch 1 of a graph"):
        scale_and_add(y, other, 1, 1)


@pytest.mark.parametrize(
    "use",
    [
        lambda event, stream: stream.wait_event(event),
        lambda event, _: event.synchronize(),
        lambda event, _: event.done,
    ],
)
def test_an_event_from_a_capture_is_of_no_use_until_it_is_recorded_again(stream, use):
    stream.begin_capture()
    event = stream.record()
    stream.end_capture().launch(stream)
    with faults("illegal during capture", "last recorded in"):
        use(event, stream)
    event.record(stream)
    use(event, stream)


def test_two_captures_cannot_merge(stream, other):
    stream.begin_capture()
    other.begin_capture()
    with faults("illegal during capture", "another capture"):
        other.wait_event(stream.record())
    for each in stream, other:
        with faults("illegal during capture", "spoiled"):
            each.end_capture()


def test_only_the_stream_that_began_a_capture_can_end_it(stream, other):
    stream.begin_capture()
    other.wait_event(stream.record())
    stream.wait_event(other.record())
    with faults("illegal during capture", "did not begin"):
        other.end_capture()
    stream.end_capture()


def test_the_launches_of_a_graph_follow_each_other_on_any_streams(y, stream, other):
    stream.begin_capture()
    scale_and_add(y, stream, 2, 1)
    graph = stream.end_capture()
    graph.launch(stream)
    graph.launch(other)
    assert y.get(other)[0] == 3


@pytest.mark.parametrize(
    "use", [runtime.streamSynchronize, runtime.streamQuery, lambda _: cupy.cuda.Stream.null.record()]
)
def test_the_default_stream_is_barred_only_while_a_blocking_stream_captures(stream, use):
    stream.begin_capture()
    use(0)
    stream.end_capture()
    blocking = cupy.cuda.Stream()
    blocking.begin_capture()
    with faults("illegal during capture", "default stream"):
        use(0)
    with faults("illegal during capture", "spoiled"):
        blocking.end_capture()
