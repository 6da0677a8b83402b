"""What a trainer needs of the other processes, and NCCL's link between their cards. Nothing here loads MPI.

The dry forms let the planner run one rank by itself.
"""

import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from gpudrop.backend.array import Array
from gpudrop.backend.base import Backend
from gpudrop.backend.cuda import libraries
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.cuda.gpu import address
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.base.errors import DeviceError, InputError

Value = TypeVar("Value")
Parcels = Sequence[tuple[Array, int]]  # each with the rank at its other end

_VARIABLE = "GPUDROP_NCCL_TIMEOUT"
_USUAL_SECONDS = "600"


class Link(ABC):
    """Carries buffers between ranks. Every rank takes part in every exchange, if only with nothing."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.sent = 0  # bytes

    def start(self, sends: Parcels, receives: Parcels) -> Callable[[], object]:
        """Begin an exchange. Nothing may touch its buffers until the returned call has been made."""
        if self.backend.in_dry_run:
            return lambda: None
        self.sent += sum(array.nbytes for array, _ in sends)
        return self._start(sends, receives)

    def exchange(self, sends: Parcels = (), receives: Parcels = ()) -> None:
        self.start(sends, receives)()

    @abstractmethod
    def _start(self, sends: Parcels, receives: Parcels) -> Callable[[], object]: ...


class Ranks(ABC):
    rank: int
    size: int

    @abstractmethod
    def meet(self, purpose: str, value: Value) -> list[Value]:
        """Every rank's small `value`, in rank order. All must come for the same `purpose`."""

    @abstractmethod
    def link(self, backend: Backend) -> Link: ...


class DryRanks(Ranks):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def meet(self, purpose: str, value: Value) -> list[Value]:
        return [value]

    def link(self, backend: Backend) -> Link:
        return _DryLink(backend)


class _DryLink(Link):
    def _start(self, sends: Parcels, receives: Parcels) -> Callable[[], object]:
        return lambda: None


class TimeLimit:
    """For waits within NCCL, which cannot be interrupted. `abort` is called from a thread, and ends the process."""

    def __init__(self, abort: Callable[[DeviceError], object]) -> None:
        self._abort = abort
        given = os.environ.get(_VARIABLE) or _USUAL_SECONDS
        try:
            self._seconds = float(given)
        except ValueError:
            self._seconds = math.nan
        if not self._seconds > 0:
            raise InputError(f"{_VARIABLE} must be a number of seconds above 0, not {given!r}")

    @contextmanager
    def on(self, what: str) -> Iterator[None]:
        error = DeviceError(
            f"NCCL took over {self._seconds:g} seconds to {what}; NCCL_DEBUG=INFO shows its routes, "
            f"NCCL_P2P_DISABLE=1 avoids the direct one between cards, and {_VARIABLE} allows more seconds"
        )
        timer = threading.Timer(min(self._seconds, threading.TIMEOUT_MAX), self._abort, [error])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


class _Place(NamedTuple):
    model: str
    machine: str
    bus: str
    visible: int  # cards


class DeviceLink(Link):
    """Through NCCL, on a stream of its own so that the buffers travel while kernels run."""

    def __init__(self, backend: CudaBackend, ranks: Ranks, machine: str, limit: TimeLimit) -> None:
        super().__init__(backend)
        self._gpu, self._ranks, self._limit = backend.gpu, ranks, limit
        self._under_way = False
        with self._gpu.failures():
            visible = self._gpu.cupy.cuda.runtime.getDeviceCount()
        place = _Place(backend.description, machine, self._gpu.bus, visible)
        _check_cards(ranks.meet("the cards", place))
        self._nccl = libraries.nccl()
        with self._current():
            self._stream = self._gpu.cupy.cuda.Stream(non_blocking=True)
            name = ranks.meet("NCCL's start", None if ranks.rank else self._nccl.get_unique_id())[0]
            with limit.on("join the other ranks"):
                self._comm = self._nccl.NcclCommunicator(ranks.size, name, ranks.rank)

    def connect(self) -> None:
        """NCCL takes the memory for a peer at their first transfer of any size, so make that one now."""
        words = self.backend.zeros((self._ranks.size,), FLOAT32)
        own = self._ranks.rank
        others = [rank for rank in range(self._ranks.size) if rank != own]
        sends = [(words[own : own + 1], rank) for rank in others]
        self._start(sends, [(words[rank : rank + 1], rank) for rank in others])()

    def settle(self) -> None:
        """The host waits here. If it left that to the kernels' stream, any later call might hang with no limit."""
        if self._under_way:
            with self._current(), self._limit.on("finish a transfer"):
                self._stream.synchronize()
            self._under_way = False

    def close(self) -> None:
        with self._current(), self._limit.on("close"):
            self._comm.destroy()

    def _start(self, sends: Parcels, receives: Parcels) -> Callable[[], object]:
        self._ranks.meet("a transfer", None)
        with self._current(), self._limit.on("start a transfer"):
            self._under_way = True
            self._stream.wait_event(self._gpu.stream.record())
            self._nccl.groupStart()
            try:
                for move, parcels in ((self._comm.send, sends), (self._comm.recv, receives)):
                    for array, rank in parcels:
                        move(address(array), array.nbytes, self._nccl.NCCL_UINT8, rank, self._stream.ptr)
            finally:
                self._nccl.groupEnd()
        return self.settle

    @contextmanager
    def _current(self) -> Iterator[None]:
        try:
            with self._gpu.current():
                yield
        except self._nccl.NcclError as error:
            raise DeviceError(f"NCCL failed: {error}; with NCCL_DEBUG=WARN it says why") from error


def _check_cards(cards: list[_Place]) -> None:
    users: dict[tuple[str, str], int] = {}
    for rank, (model, machine, bus, visible) in enumerate(cards):
        if model != cards[0].model:
            raise DeviceError(
                f"process 0 has the card {cards[0].model} and process {rank} has {model}, which would give "
                "slightly different results; choose cards of one model with CUDA_VISIBLE_DEVICES"
            )
        first = users.setdefault((machine, bus), rank)
        if first != rank:
            if visible < sum(card.machine == machine for card in cards):
                fix = "launch one process for each card, or use --device cpu"
            else:
                fix = "a process keeps the first card that it uses, so use the GPU only within gpudrop.lead"
            raise DeviceError(
                f"processes {first} and {rank} would share the card at {bus} of {machine}; {fix}"
            )
