"""The cases of test_nccl.py that need several ranks. Each process runs them all, and prints their outcomes.

python -m tests.emulator --cards 3 tests/emulator/selftests/nccl_ranks.py RANK FOLDER
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import cupy
import numpy as np
from cupy.cuda import nccl

from tests import emulator
from tests.emulator import cache

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
PEER = 1 - RANK
CARD = {0: 1, 1: 2, 2: 0, 3: 1}[RANK]  # the last process shares the first one's
CASES = []

cupy.cuda.Device(CARD).use()
main, side = cupy.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
main.use()


def case(*ranks):
    return lambda function: CASES.append((function, ranks))


def read_when_written(name):
    deadline = time.monotonic() + 60
    while not (FOLDER / name).exists() and time.monotonic() < deadline:
        time.sleep(0.002)
    return (FOLDER / name).read_bytes()


def values(value, count=4):
    """Queued on the main stream, and not yet there."""
    array = cupy.empty(count, np.uint8)
    array.data.memset_async(value, count, main)
    return array


def send(communicator, array, peer=PEER, datatype=nccl.NCCL_UINT8):
    communicator.send(array.data.ptr, array.size, datatype, peer, side.ptr)


def receive(communicator, array, peer=PEER):
    communicator.recv(array.data.ptr, array.size, nccl.NCCL_UINT8, peer, side.ptr)


def swap(communicator, outgoing, incoming, to=PEER, source=PEER):
    side.wait_event(main.record())
    nccl.groupStart()
    for array in outgoing:
        send(communicator, array, to)
    for array in incoming:
        receive(communicator, array, source)
    nccl.groupEnd()
    main.wait_event(side.record())


@case(0, 1, 2)
def ring(unique_id):
    communicator = nccl.NcclCommunicator(3, unique_id, RANK)
    mine = [values(RANK), values(10 + RANK, 1 << 20)]
    once, twice = ([cupy.empty_like(array) for array in mine] for _ in range(2))
    swap(communicator, mine, once, (RANK + 1) % 3, (RANK - 1) % 3)
    swap(communicator, once, twice, (RANK + 1) % 3, (RANK - 1) % 3)
    facts = [communicator.size(), communicator.rank_id(), communicator.device_id()]
    return [*facts, *(np.unique(array.get()).tolist() for array in once + twice)]


@case(0, 1)
def ungrouped_in_turn(unique_id):
    communicator = nccl.NcclCommunicator(2, unique_id, RANK)
    mine, theirs = values(RANK), values(9)
    side.wait_event(main.record())
    for call, array in [(send, mine), (receive, theirs)][:: 1 if RANK else -1]:
        call(communicator, array)
    time.sleep(0.3 * RANK)  # a slow peer is no deadlock
    communicator.destroy()  # which completes the transfers
    return theirs.get().tolist()


@case(0, 1)
def both_send_first(unique_id):
    communicator = nccl.NcclCommunicator(2, unique_id, RANK)
    mine, theirs = values(RANK), values(9)
    side.wait_event(main.record())
    send(communicator, mine)
    receive(communicator, theirs)
    side.synchronize()


@case(0, 1, 2)
def ring_of_receives(unique_id):
    communicator = nccl.NcclCommunicator(3, unique_id, RANK)
    swap(communicator, [], [values(9)], source=(RANK + 1) % 3)
    main.synchronize()


@case(0, 1)
def receives_out_of_order(unique_id):
    communicator = nccl.NcclCommunicator(2, unique_id, RANK)
    arrays = [values(1, 4), values(1, 8)]
    swap(communicator, *(([], arrays[::-1]) if RANK else (arrays, [])))
    main.synchronize()


@case(0, 1)
def other_type(unique_id):
    communicator = nccl.NcclCommunicator(2, unique_id, RANK)
    array = values(1)
    side.wait_event(main.record())
    receive(communicator, array) if RANK else send(communicator, array, datatype=nccl.NCCL_INT8)
    side.synchronize()


@case(0, 1)
def peer_destroys(unique_id):
    communicator = nccl.NcclCommunicator(2, unique_id, RANK)
    if RANK == 0:
        swap(communicator, [values(1)], [])
        main.synchronize()


@case(0, 1)
def peer_blocks_elsewhere(unique_id):
    communicator = nccl.NcclCommunicator(2, unique_id, RANK)
    if RANK:
        read_when_written("gave up")
        return
    try:
        with emulator.nccl_patience(0.1):
            swap(communicator, [values(1)], [])
    finally:
        (FOLDER / "gave up").touch()


@case(0, 1)
def same_rank(unique_id):
    nccl.NcclCommunicator(2, unique_id, 0)


@case(0, 1)
def other_size(unique_id):
    nccl.NcclCommunicator(2 + RANK, unique_id, RANK)


@case(0, 3)
def same_card(unique_id):
    nccl.NcclCommunicator(2, unique_id, min(RANK, 1))


@case(0)
def other_card_current(unique_id):
    communicator = nccl.NcclCommunicator(1, unique_id, 0)
    array = values(1)
    with cupy.cuda.Device(2):
        send(communicator, array, 0)


@case(0)
def new_thread(_):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(cupy.cuda.Device().id))
    thread.start()
    thread.join()
    return [*seen, cupy.cuda.Device().id, values(1).device.id]


@case(0)
def bus_ids(_):
    return [cupy.cuda.Device(card).pci_bus_id for card in range(cupy.cuda.runtime.getDeviceCount())]


@case(0, 1)
def peer_is_killed(unique_id):
    communicator = nccl.NcclCommunicator(2, unique_id, RANK)
    if RANK:
        os.kill(os.getpid(), signal.SIGKILL)
    swap(communicator, [], [values(1)])
    main.synchronize()


def outcome_of(function, unique_id):
    try:
        try:
            return function(unique_id)
        finally:
            emulator.settle()
    except emulator.EmulatorError as fault:
        return str(fault)


for function, ranks in CASES:
    name = function.__name__
    if RANK == 0:
        cache.write_atomically(FOLDER / name, nccl.get_unique_id())
    if RANK in ranks:
        print(json.dumps([name, outcome_of(function, read_when_written(name))]), flush=True)
