"""Work on different streams that touches the same bytes with nothing to order it."""

import contextlib
import ctypes
import random

import cupy
import numpy as np
import pytest

from tests import emulator
from tests.emulator.selftests.tools import (
    Cublas,
    download,
    faults,
    filled,
    kernel,
    pinned,
    scale_and_add,
    upload,
)

WAITS = ["fork", "arrival", "result", "departure", "host bytes", "join"]


def double_buffered(compute, host, slots, without):
    """Doubles each row of `host` twice, on the card, with a stream for each direction."""
    up, down = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    event, *departed = (cupy.cuda.Event(disable_timing=True) for _ in range(3))

    def wait(name, stream, source):
        event.record(source)
        if name != without:
            stream.wait_event(event)

    up.wait_event(compute.record())  # a capture needs its streams drawn in, whichever wait is left out
    down.wait_event(compute.record())
    scale_and_add(slots[0], compute, 0, 0)
    wait("fork", up, compute)
    for turn, row in enumerate([0, 1, 2, 2]):
        slot = slots[turn % 2]
        if turn >= 2 and without != "departure":
            up.wait_event(departed[turn % 2])
        if turn == 3:
            wait("host bytes", up, down)
        upload(slot, host[row], up)
        wait("arrival", compute, up)
        scale_and_add(slot, compute, 2, 0)
        wait("result", down, compute)
        download(host[row], slot, down)
        departed[turn % 2].record(down)
    wait("join", compute, down)
    scale_and_add(slots[1], compute, 0, 0)
    for stream in up, down:
        compute.wait_event(stream.record())
    return up, down


@pytest.mark.parametrize("order", ["early", "late", 1])
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("without", [None, *WAITS])
def test_double_buffering_needs_each_of_its_waits(stream, without, captured, order):
    host, slots = pinned(1, 12).reshape(3, 4), filled(8).reshape(2, 4)
    with emulator.copy_order(order), faults("stream race") if without else contextlib.nullcontext():
        if captured:
            stream.begin_capture()
        _kept = double_buffered(stream, host, slots, without)
        if captured:
            stream.end_capture().launch(stream)
        stream.synchronize()
        assert host[:, 0].tolist() == [2, 2, 4]


def product(a, c, stream):
    cublas = Cublas()
    cublas.SetStream_v2(ctypes.c_void_p(stream.ptr))
    assert cublas.gemm(a.reshape(2, 2).T, a.reshape(2, 2).T, c.reshape(2, 2).T) == 0


def add_atomically(y, z, stream):
    with stream:
        kernel("float* y", "atomicAdd(y, 1);")((1,), (4,), (y,))


def add_with_cupy(y, z, stream):
    with stream:
        cupy.add(y, 1, out=z)


def read_by_address(y, z, stream):
    with stream:
        kernel("const float* y, float* z", "z[t] = y[t];")((1,), (4,), (np.uint64(y.data.ptr), z))


READS = {
    "kernel": read_by_address,
    "CuPy's kernel": add_with_cupy,
    "product": product,
    "copy": lambda y, z, stream: z.data.copy_from_device_async(y.data, 16, stream),
}
WRITES = {
    "atomic": add_atomically,
    "product": lambda y, z, stream: product(z, y, stream),
    "memset": lambda y, z, stream: y.data.memset_async(0, 16, stream),
    "copy": lambda y, z, stream: y.data.copy_from_device_async(z.data, 16, stream),
}


@pytest.mark.parametrize("use", READS)
def test_a_read_may_pass_a_download_but_not_an_upload(y, stream, other, use):
    z, host = filled(4), pinned(0)
    emulator.settle()
    download(host, y, other)
    READS[use](y, z, stream)
    emulator.settle()
    upload(y, host, other)
    with faults("stream race", "reads 16 bytes at .* that a copy to the device on stream .* writes"):
        READS[use](y, z, stream)


@pytest.mark.parametrize("use", WRITES)
@pytest.mark.parametrize("first", [0, 1])
def test_a_write_may_not_pass_a_download_whichever_runs_first(y, stream, other, use, first):
    z, host = filled(4), pinned(0)
    emulator.settle()
    download(host, y, other)
    WRITES[use](y, z, stream)
    with faults("stream race", "writes .* that a copy to the host on stream .* reads"):
        (stream, other)[first].synchronize()


def test_a_race_is_named_rather_than_the_unwritten_read_that_it_causes(stream, other):
    y, host = cupy.empty(4, np.float32), pinned(0)
    upload(y, host, other)
    scale_and_add(y, stream, 1, 1)
    with faults("stream race", "subject on stream"):
        stream.synchronize()


def test_a_kernel_is_held_to_the_bytes_that_it_touches(stream, other):
    y, host = filled(8), pinned(5, 1)
    emulator.settle()

    def write_even_places_during_an_upload(place):
        upload(y[place : place + 1], host, other)
        with stream:
            kernel("float* y", "y[2 * t] = 1;")((1,), (4,), (y,))
        emulator.settle()

    write_even_places_during_an_upload(3)
    with faults("stream race", "writes 4 bytes"):
        write_even_places_during_an_upload(4)


def test_a_product_is_held_to_the_columns_that_it_touches(stream, other):
    a, c, host = filled(4).reshape(2, 2).T, filled(8), pinned(5, 2)
    cublas = Cublas()
    cublas.SetStream_v2(ctypes.c_void_p(stream.ptr))
    emulator.settle()

    def multiply_during_an_upload(place):
        upload(c[place : place + 2], host, other)
        assert cublas.gemm(a, a, c.reshape(2, 4).T[:2]) == 0
        emulator.settle()

    multiply_during_an_upload(2)
    with faults("stream race", "cublasGemmEx"):
        multiply_during_an_upload(3)


def test_a_query_that_says_yes_orders_no_later_work(y, stream, other):
    host = pinned(0)
    scale_and_add(y, stream, 1, 1)
    while not stream.done:
        pass
    with faults("stream race"):
        download(host, y, other)


def test_forgetting_spares_what_an_unordered_copy_uses(y, stream, other):
    host = pinned(3)
    emulator.forget(y.data.ptr, 16, stream)
    upload(y, host, other)
    other.synchronize()
    assert y.get(stream)[0] == 3


def test_one_stream_is_not_traced_and_keeps_no_history(y, monkeypatch):
    monkeypatch.setattr(emulator.gpu, "Touched", lambda: pytest.fail("a kernel was traced"))
    stream = cupy.cuda.Stream()
    for _ in range(2):
        scale_and_add(y, stream, 1, 1)
        scale_and_add(y, cupy.cuda.Stream.null, 1, 1)
        assert [stream.done, stream.done] == [False, True]
    assert y.get(stream)[0] == 4
    assert not emulator._gpu.streams.races._logs


@pytest.mark.parametrize("order", ["early", "late"])
def test_random_programs_fault_exactly_when_two_accesses_are_unordered(order):
    """Each access keeps the set of all the accesses before it, which needs none of the emulator's counting."""
    cells, verdicts = filled(3).reshape(3, 1), set()
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    hosts = pinned(0, 16).reshape(16, 1)
    add = kernel("float* y", "y[t] += 1;")
    for seed in range(150):
        draw, accesses, racy = random.Random(seed), [], False
        events = [cupy.cuda.Event(disable_timing=True) for _ in range(2)]
        before, host_knows = {one: set() for one in [*streams, *events]}, set()
        try:
            with emulator.copy_order(order):
                for turn in range(16):
                    stream, event, cell = draw.choice(streams), draw.choice(events), draw.randrange(3)
                    action = draw.choice(["record", "follow"] * 3 + ["wait", "sync", "kernel", "up", "down"])
                    before[stream] |= host_knows
                    if action == "record":
                        before[event] = set(before[stream])
                        event.record(stream)
                    elif action == "follow":
                        before[stream] |= before[event]
                        stream.wait_event(event)
                    elif action in ("wait", "sync"):
                        awaited = event if action == "wait" else stream
                        host_knows |= before[awaited]
                        awaited.synchronize()
                    else:
                        access = (turn, cell, action != "down")
                        unordered = [one for one in accesses if one not in before[stream]]
                        racy |= any(one[1] == cell and (one[2] or access[2]) for one in unordered)
                        accesses.append(access)
                        before[stream].add(access)
                        if action == "kernel":
                            add((1,), (1,), (cells[cell],), stream=stream)
                        elif action == "up":
                            upload(cells[cell], hosts[turn], stream)
                        else:
                            download(hosts[turn], cells[cell], stream)
            found = None
        except emulator.EmulatorError as fault:
            found = fault.kind
        assert found == ("stream race" if racy else None), seed
        verdicts.add(racy)
    assert verdicts == {True, False}
