"""The NCCL calls that the emulator answers. A method of Nccl has the name of the function that it stands for."""

import ctypes
import functools
import inspect
import threading
from collections import Counter
from ctypes import POINTER, c_char_p, c_int32, c_uint64, c_void_p
from dataclasses import dataclass, field

from ..build import nccl_path
from ..cuda_api import Handles
from ..errors import EmulatorError
from ..streams import Mark
from .clique import ID_BYTES, Clique, Message, new_id
from .exchange import Exchange, Transfer

VERSION = 22707
CONNECTION_BYTES = 4096  # a token of the megabytes that NCCL takes for each peer and direction
SUCCESS, UNHANDLED_CUDA_ERROR, INTERNAL_ERROR, INVALID_USAGE = 0, 1, 3, 5
TYPES = (  # with their sizes, in the order of ncclDataType_t
    *[("int8", 1), ("uint8", 1), ("int32", 4), ("uint32", 4), ("int64", 8), ("uint64", 8)],
    *[("float16", 2), ("float32", 4), ("float64", 8), ("bfloat16", 2)],
)
INT_PARAMETERS = {"size", "rank", "datatype", "peer"}  # the others fill their word

Answer = ctypes.CFUNCTYPE(c_int32, c_char_p, POINTER(c_uint64))


@dataclass(eq=False)
class Communicator:
    clique: Clique
    device: int
    issued: Counter = field(default_factory=Counter)  # transfers, by direction and peer
    last: Mark | None = None  # the end of its latest group
    aborted: bool = False
    buffers: list = field(default_factory=list)  # of its connections, on the device


class Group(threading.local):
    """The calls that a thread has made since its outermost ncclGroupStart."""

    def __init__(self):
        self.depth, self.calls = 0, []


class Nccl:
    def __init__(self, gpu, stream_of):
        self._gpu, self._stream_of = gpu, stream_of
        self._communicators = Handles()
        self._group = Group()
        self._complaint = ctypes.create_string_buffer(1024)
        self._callback = Answer(self._answer)

    @functools.cached_property
    def library(self):
        """Once it is loaded, CuPy's binding finds it under NCCL's name."""
        library = ctypes.CDLL(str(nccl_path()))
        library.emulator_connect.argtypes = Answer, c_void_p
        library.emulator_connect(self._callback, self._complaint)
        return library

    def refuse_open_group(self):
        if self._group.depth:
            self._group = Group()
            raise EmulatorError("nccl misuse", "an ncclGroupStart has no ncclGroupEnd")

    def _answer(self, name, words):
        """NCCL can only return a status, so the fault itself is raised at the next wait."""
        if self._gpu.status_of(name.decode()):
            self._group.calls = []  # a group fails as a whole
            if name == b"ncclGroupEnd":
                self._group = Group()
            return UNHANDLED_CUDA_ERROR
        try:
            method = getattr(self, name.decode(), None)
            if not method:
                raise EmulatorError("not emulated", name.decode())
            parameters = enumerate(inspect.signature(method).parameters)
            method(
                *[c_int32(words[i]).value if each in INT_PARAMETERS else words[i] for i, each in parameters]
            )
        except BaseException as fault:  # ctypes would print it, and return any status
            self._gpu.hold(fault)
            self._complaint.value = str(fault).encode()[: len(self._complaint) - 1]
            return INVALID_USAGE if isinstance(fault, EmulatorError) else INTERNAL_ERROR
        return SUCCESS

    # Communicators

    def ncclGetVersion(self, result):
        c_int32.from_address(result).value = VERSION

    def ncclGetUniqueId(self, result):
        ctypes.memmove(result, new_id(), ID_BYTES)

    def ncclCommInitRankConfig(self, result, size, unique_id, rank):
        if self._group.depth:
            raise EmulatorError("not emulated", "making a communicator inside a group")
        if not 0 <= rank < size:
            raise EmulatorError("nccl misuse", f"there is no rank {rank} among {size}")
        self._gpu.captures.refuse("making a communicator")
        device = self._gpu.devices.claim()
        bus_id = self._gpu.devices.bus_id(device)
        clique = Clique(ctypes.string_at(unique_id, ID_BYTES), size, rank, bus_id, self._gpu.nccl_patience)
        c_uint64.from_address(result).value = self._communicators.add(Communicator(clique, device))

    def ncclCommDestroy(self, handle):
        communicator = self._communicators.pop(handle)
        try:
            self.refuse_open_group()
            self._gpu.captures.refuse("destroying a communicator")
            if communicator.last and not communicator.last.awaited:
                self._gpu.wait(communicator.last)
        finally:
            self._close(communicator)

    def ncclCommAbort(self, handle):
        self._close(self._communicators.pop(handle))

    def _close(self, communicator):
        communicator.aborted = True
        communicator.clique.leave()
        for address in communicator.buffers:
            self._gpu.free(address)

    def ncclCommCount(self, handle, result):
        c_int32.from_address(result).value = self._communicators[handle].clique.size

    def ncclCommUserRank(self, handle, result):
        c_int32.from_address(result).value = self._communicators[handle].clique.rank

    def ncclCommCuDevice(self, handle, result):
        c_int32.from_address(result).value = self._communicators[handle].device

    # Transfers

    def ncclGroupStart(self):
        self._group.depth += 1

    def ncclGroupEnd(self):
        if not self._group.depth:
            raise EmulatorError("nccl misuse", "an ncclGroupEnd has no ncclGroupStart")
        self._group.depth -= 1
        self._enqueue_unless_grouped()

    def ncclSend(self, address, count, datatype, peer, handle, stream):
        self._add(True, address, count, datatype, peer, handle, stream)

    def ncclRecv(self, address, count, datatype, peer, handle, stream):
        self._add(False, address, count, datatype, peer, handle, stream)

    def _add(self, sends, address, count, datatype, peer, handle, stream):
        communicator = self._communicators[handle]
        rank, size = communicator.clique.rank, communicator.clique.size
        self._stream_of(stream)  # fails for a destroyed one, and when another card is current
        if not 0 <= peer < size:
            raise EmulatorError("nccl misuse", f"there is no peer {peer} among {size}")
        if not 0 <= datatype < len(TYPES):
            raise EmulatorError("nccl misuse", f"there is no data type {datatype}")
        type_name, item_bytes = TYPES[datatype]
        nbytes = count * item_bytes
        if nbytes and not self._gpu.holds(address, nbytes):
            detail = (
                f"the {nbytes} bytes of a transfer, at {address:#x}, are not in one allocation on the device"
            )
            raise EmulatorError("out of bounds", detail)
        ends = (rank, peer) if sends else (peer, rank)
        message = Message(*ends, communicator.issued[sends, peer], f"{count} {type_name}")
        communicator.issued[sends, peer] += 1
        self._group.calls.append((handle, stream, Transfer(sends, address, nbytes, message)))
        self._enqueue_unless_grouped()

    def _connect(self, communicator):
        address = self._gpu.allocate(CONNECTION_BYTES)
        if address is None:
            raise EmulatorError("nccl misuse", "the card has no room left for a connection")
        communicator.buffers.append(address)

    def _enqueue_unless_grouped(self):
        if self._group.depth or not self._group.calls:
            return
        handles, stream_handles, transfers = zip(*self._group.calls, strict=True)
        self._group.calls = []
        if len(set(handles)) > 1 or len(set(stream_handles)) > 1:
            raise EmulatorError("not emulated", "a group with several communicators or streams")
        communicator, stream = self._communicators[handles[0]], self._stream_of(stream_handles[0])
        if stream.capture:
            raise EmulatorError("not emulated", "capturing ncclSend or ncclRecv")
        for transfer in transfers:
            if not transfer.message.number:
                self._connect(communicator)
        exchange, streams = Exchange(self._gpu, communicator, transfers), self._gpu.streams
        if communicator.last:  # its groups run in the order of their calls, on whichever streams
            streams.follow(stream, communicator.last)
        streams.as_soon_as(streams.record(stream), exchange.start)
        nbytes = sum(transfer.nbytes for transfer in transfers)
        self._gpu.submit(stream, "nccl", exchange.name, exchange.finish, exchange.footprint, nbytes=nbytes)
        communicator.last = stream.end()
