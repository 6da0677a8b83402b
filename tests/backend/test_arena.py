import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudrop as gd
from gpudrop.backend.arena import Arena, dry_run
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.backend.program import Programs
from gpudrop.backend.scratch import OffsetAllocator
from gpudrop.backend.select import select


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3000)), min_size=20, max_size=80))
def test_live_buffers_are_aligned_and_apart_and_all_room_comes_back(actions):
    allocator, live = OffsetAllocator(), []
    for frees, number in actions:
        if frees and live:
            del live[number % len(live)]
        else:
            live.append(allocator.take(number))
            assert live[-1].end - live[-1].start >= number
        edges = [edge for pair in sorted((lease.start, lease.end) for lease in live) for edge in pair]
        assert edges == sorted(edges)
        assert all(edge % 256 == 0 and edge <= allocator.peak for edge in edges)
    live.clear()
    assert allocator.take(allocator.peak).start == 0


def test_a_buffer_takes_the_tightest_hole():
    allocator = OffsetAllocator()
    leases = [allocator.take(size) for size in (1024, 256, 512, 256)]
    del leases[2], leases[0]
    assert allocator.take(300).start == 1280


def test_a_view_keeps_its_buffer_and_a_dropped_buffer_is_reused(device):
    backend = select(device)

    def work(keep):
        views = [backend.empty((1024,), FLOAT32)[:1]][:keep]
        return views, backend.empty((1024,), FLOAT32)

    assert dry_run(backend, lambda: work(keep=1)).nbytes == 8192
    assert dry_run(backend, lambda: work(keep=0)).nbytes == 4096


def test_a_dry_run_changes_nothing_and_can_read_nothing(device):
    backend = select(device)
    array = backend.upload(np.ones(3, FLOAT32))
    dry_run(backend, array.clear)
    assert array.read().tolist() == [1, 1, 1]
    with pytest.raises(gd.StateError, match="dry run"):
        dry_run(backend, array.read)


def test_the_arena_grows_to_the_largest_call_and_no_further(device):
    backend = select(device)
    programs = Programs(Arena(backend), capture=False)

    def run(kind, size):
        return programs.prepare(kind, lambda _: backend.zeros((size,), FLOAT32), [np.zeros(1)])()

    for size, capacity in ((64, 512), (640, 2816), (64, 2816)):
        assert run(size, size).read().tolist() == [0] * size
        assert programs.arena.largest.nbytes == capacity
    with pytest.raises(gd.StateError, match="more memory than its dry run"):
        run(64, 641)


def test_no_python_runs_when_a_buffer_is_dropped_so_no_interrupt_can_be_lost_there():
    allocator, calls = OffsetAllocator(), []
    lease = allocator.take(1)
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    del lease
    sys.setprofile(None)
    assert ("call" in calls, allocator.take(1).start) == (False, 0)


def scaling(backend, factor):
    """Runs of a program that multiplies its input by `factor(x)`, with the times that its Python ran."""
    programs, calls = Programs(Arena(backend)), []

    def work(x):
        calls.append(x.shape)
        return (gd.Tensor(x) * factor(gd.Tensor(x), len(calls))).data

    results = [programs.prepare("", work, [np.array([n], FLOAT32)])().read().item() for n in range(1, 6)]
    return results, len(calls)


def test_a_constant_in_a_graph_keeps_its_value(device, caplog):
    assert scaling(select(device), lambda x, call: 0.5) == ([0.5, 1, 1.5, 2, 2.5], 3)
    assert not caplog.records


@pytest.mark.parametrize(
    ("factor", "results", "reason"),
    [
        (lambda x, call: x.item(), [1, 4, 9, 16, 25], "reads a value on the host"),
        (lambda x, call: gd.from_dlpack(x), [1, 4, 9, 16, 25], "through DLPack"),
        (lambda x, call: call, [2, 6, 12, 20, 30], "values that change from call to call"),
        (lambda x, call: x.item() if call > 2 else x, [1, 4, 9, 16, 25], "reads a value on the host"),
        (lambda x, call: gd.tensor(np.ones(int(x.item()) * 999, FLOAT32)).mean(), [1, 2, 3, 4, 5], "reads"),
    ],
    ids=["reading", "sharing", "counting", "reading only in the capture", "growing"],
)
def test_work_that_depends_on_values_stays_eager_and_is_told_once(factor, results, reason, device, caplog):
    assert scaling(select(device), factor)[0] == results
    (warning,) = caplog.messages
    assert "runs eagerly" in warning
    assert reason in warning
