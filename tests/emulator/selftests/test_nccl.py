"""The NCCL stand-in, through CuPy's binding. What one rank can show is shown by sending to itself."""

import contextlib
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import cupy
import numpy as np
import pytest
from cupy.cuda import nccl

from tests import emulator
from tests.emulator.nccl.api import TYPES
from tests.emulator.selftests.tools import faults, filled

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]


class Rank:
    def __init__(self):
        self.communicator = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
        self.main, self.side = cupy.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
        self.source, self.target = filled(8, 1, np.uint8), filled(8, 2, np.uint8)
        emulator.settle()

    def send(self, array=None, **changes):
        self.communicator.send(*self._arguments(self.source if array is None else array, changes))

    def receive(self, array=None, **changes):
        self.communicator.recv(*self._arguments(self.target if array is None else array, changes))

    def _arguments(self, array, changes):
        usual = {"address": array.data.ptr, "count": array.size, "datatype": nccl.NCCL_UINT8}
        return (usual | {"peer": 0, "stream": self.side.ptr} | changes).values()

    def exchange(self):
        with group():
            self.send()
            self.receive()

    def fork(self):
        self.side.wait_event(self.main.record())

    def join(self):
        self.main.wait_event(self.side.record())

    def fill(self, array, value):
        array.data.memset_async(value, array.nbytes, self.main)

    def result(self):
        return set(self.target.get(self.main).tolist())


@pytest.fixture
def rank():
    rank = Rank()
    yield rank
    rank.communicator.destroy()


@contextlib.contextmanager
def group():
    nccl.groupStart()
    try:
        yield
    finally:
        nccl.groupEnd()


@contextlib.contextmanager
def refused(kind, match):
    """The call returns an error, and the next wait raises the fault."""
    with faults(kind, match), pytest.raises(nccl.NcclError, match=match):
        yield


def test_an_exchange_runs_between_its_waits(rank):
    rank.fill(rank.source, 7)
    rank.fork()
    rank.exchange()
    rank.join()
    rank.fill(rank.source, 8)
    assert rank.result() == {7}


def test_an_exchange_on_a_blocking_stream_follows_the_default_stream(rank):
    rank.side = cupy.cuda.Stream()
    rank.source.data.memset_async(9, 8)
    rank.exchange()
    assert set(rank.target.get().tolist()) == {9}


def test_the_types_have_the_numbers_of_the_binding():
    assert [getattr(nccl, f"NCCL_{name.upper()}") for name, _ in TYPES] == list(range(len(TYPES)))


def test_a_count_is_of_elements_and_may_be_zero(rank):
    with group():
        for call in rank.send, rank.receive:
            call(count=0, address=0)
            call(count=1, datatype=nccl.NCCL_FLOAT32)
    rank.join()
    assert rank.target.get(rank.main).tolist() == [1, 1, 1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize("buffer", ["source", "target"])
@pytest.mark.parametrize("missing", ["fork", "join"])
def test_a_write_with_a_missing_wait_is_a_race(rank, buffer, missing):
    if missing == "fork":
        rank.fill(getattr(rank, buffer), 7)
    rank.exchange()
    if missing == "join":
        rank.fill(getattr(rank, buffer), 7)
    rank.join()
    with faults("stream race", "ncclSend" if buffer == "source" else "ncclRecv"):
        rank.result()


def test_what_is_received_cannot_be_read_before_the_wait(rank):
    rank.exchange()
    with faults("stream race", "ncclRecv"):
        rank.result()


def test_a_buffer_that_is_reused_too_soon_is_unwritten(rank):
    rank.exchange()
    emulator.forget(rank.source.data.ptr, 8, rank.main)
    rank.join()
    with faults("unwritten memory", "ncclSend"):
        rank.result()


def test_a_graph_is_captured_and_launched_during_an_exchange(rank):
    other = filled(8, 0, np.uint8)
    rank.fork()
    rank.exchange()
    rank.main.begin_capture()
    rank.fill(other, 5)
    rank.main.end_capture().launch(rank.main)
    rank.join()
    assert (rank.result(), other.get()[0]) == ({1}, 5)


def test_nothing_is_enqueued_before_the_outermost_group_ends(rank):
    with group():
        rank.exchange()
        rank.join()
        assert rank.result() == {2}
    rank.join()
    assert rank.result() == {1}


def test_groups_must_be_balanced(rank):
    with refused("nccl misuse", "has no ncclGroupStart"):
        nccl.groupEnd()
    with faults("nccl misuse", "has no ncclGroupEnd"):
        nccl.groupStart()


@pytest.mark.parametrize("second", ["send", "receive"])
def test_a_receive_shares_its_bytes_with_nothing_in_its_group(rank, second):
    with refused("overlap", "share bytes"), group():
        rank.receive(rank.target[:5])
        getattr(rank, second)(rank.target[4:])


@pytest.mark.parametrize(
    ("changes", "kind", "match"),
    [
        ({"peer": 1}, "nccl misuse", "no peer 1"),
        ({"peer": -1}, "nccl misuse", "no peer -1"),
        ({"datatype": 99}, "nccl misuse", "no data type"),
        ({"count": 1 << 40}, "out of bounds", "not in one allocation"),
        ({"stream": 77}, "invalid handle", "0x4d"),
    ],
)
def test_a_bad_argument_is_refused(rank, changes, kind, match):
    with refused(kind, match):
        rank.send(**changes)


def test_host_memory_and_freed_memory_are_refused(rank):
    host, pinned = np.zeros(8), cupy.cuda.alloc_pinned_memory(8)
    for address in cupy.cuda.Memory(8).ptr, host.ctypes.data, pinned.ptr:
        with refused("out of bounds", "not in one allocation"):
            rank.receive(address=address)


def test_a_destroyed_communicator_is_refused(rank):
    rank.communicator.destroy()
    with refused("invalid handle", "destroyed"):
        rank.send()


def test_an_abort_drops_the_transfers(rank):
    rank.receive()
    rank.communicator.abort()
    rank.join()
    with faults("unwritten memory"):
        rank.result()


def test_a_communicator_needs_an_id_and_all_its_ranks():
    with refused("nccl misuse", "not from ncclGetUniqueId"):
        nccl.NcclCommunicator(1, bytes(128), 0)
    with refused("nccl misuse", "no rank 2 among 2"):
        nccl.NcclCommunicator(2, nccl.get_unique_id(), 2)
    with emulator.nccl_patience(0.01), refused("nccl deadlock", "rank 1 has not joined"):
        nccl.NcclCommunicator(2, nccl.get_unique_id(), 0)


def test_what_is_not_emulated_fails_by_name(rank):
    address = rank.source.data.ptr
    with refused("not emulated", "ncclAllReduce"):
        rank.communicator.allReduce(address, address, 8, nccl.NCCL_UINT8, nccl.NCCL_SUM, 0)
    with refused("not emulated", "several communicators or streams"), group():
        rank.send()
        rank.receive(stream=rank.main.ptr)
    rank.side.begin_capture()
    with refused("not emulated", "capturing"):
        rank.send()
    rank.side.end_capture()


def test_several_processes(tmp_path):
    """One test, so that the processes start once however the tests are spread over workers."""
    (temporary := tmp_path / "temporary").mkdir()
    command = [
        sys.executable,
        "-m",
        "tests.emulator",
        "--cards",
        "3",
        Path(__file__).with_name("nccl_ranks.py"),
    ]
    options = {"cwd": ROOT, "env": os.environ | {"TMPDIR": str(temporary)}, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([*command, str(rank), tmp_path], **options) for rank in range(4)]
    outcomes = defaultdict(list)
    for process in processes:
        for name, outcome in map(json.loads, process.communicate()[0].splitlines()):
            outcomes[name].append(outcome)
    assert [process.returncode for process in processes] == [0, -9, 0, 0]
    assert not list(temporary.iterdir())

    assert outcomes.pop("ring") == [
        [3, 0, 1, [2], [12], [1], [11]],
        [3, 1, 2, [0], [10], [2], [12]],
        [3, 2, 0, [1], [11], [0], [10]],
    ]
    assert outcomes.pop("ungrouped_in_turn") == [[1] * 4, [0] * 4]
    assert outcomes.pop("new_thread") == [[0, 1, 1]]
    assert outcomes.pop("bus_ids") == [["0000:00:00.0", "0000:01:00.0", "0000:02:00.0"]]
    expected = {  # how many ranks fail, with what kind of fault, and words of it
        "both_send_first": (2, "nccl deadlock", "rank 1 waits to send 4 uint8 to rank 0"),
        "ring_of_receives": (3, "nccl deadlock", "rank 2 waits to receive 4 uint8 from rank 0"),
        "receives_out_of_order": (2, "nccl mismatch", "sends 4 uint8 where rank 1 receives 8 uint8"),
        "other_type": (2, "nccl mismatch", "sends 4 int8 where rank 1 receives 4 uint8"),
        "peer_destroys": (1, "nccl deadlock", "rank 1 has left"),
        "peer_is_killed": (1, "nccl deadlock", "rank 1 has left"),
        "peer_blocks_elsewhere": (1, "nccl deadlock", "after 0.1 s"),
        "same_rank": (2, "nccl misuse", "rank 0 joins twice"),
        "other_size": (2, "nccl misuse", "the ranks give the sizes"),
        "same_card": (2, "nccl misuse", "share the card 0000:01:00.0"),
        "other_card_current": (1, "wrong device", "card 2 is current"),
    }
    assert outcomes.keys() == expected.keys()
    for name, (count, kind, words) in expected.items():
        found = [fault.startswith(kind) and words in fault for fault in outcomes[name] if fault]
        assert found == [True] * count, (name, outcomes[name])
