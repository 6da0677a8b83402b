"""The launcher's processes, through MPI. Rank 0 runs the program; the others serve it, and need none of its files.

All traffic between ranks begins with a meeting, where each says what it has come for, or that it has failed.
So a failure reaches every rank at the same point of the work, and ranks that fall out of step raise, never hang.
"""

import atexit
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5
from threadpoolctl import threadpool_info, threadpool_limits

from gpudrop.backend.base import Backend
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.cuda.gpu import use_card
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.select import select
from gpudrop.base import errors
from gpudrop.base.errors import DeviceError, GpudropError, InputError, OutOfMemoryError, StateError
from gpudrop.base.interrupts import catching_stop_signals
from gpudrop.parallel.links import DeviceLink, Link, Parcels, Ranks, TimeLimit

Value = TypeVar("Value")

# What a rank may come to a meeting for, among other things.
_CALL = "the next call"
_DONE = "the end of a call"
_FAILED = "a failure"
_LEFT = "the end of its program"

PATIENCE = 10  # seconds that a failed rank waits to be heard, before it ends all the processes

_MOST_BYTES = 2**30  # before version 4, MPI counts in 32 bits


class _End(NamedTuple):
    result: Any
    error: BaseException | None


class _Word(NamedTuple):
    purpose: str
    value: bytes
    signal: int | None


class World(Ranks):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._comm = comm
        self._meetings = Meetings(comm)
        atexit.register(self._meetings.leave)
        machine = comm.Split_type(MPI.COMM_TYPE_SHARED)
        self._local_rank, self._local_size = machine.Get_rank(), machine.Get_size()
        self._device_link: DeviceLink | None = None
        self._leading = self._calling = False
        self.held: Any = None  # what a call leaves for the next ones

    def lead(self, work: Callable[[], Value], arguments: str) -> Value:
        """See `launch.lead`."""
        if self._leading:
            return work()
        if len(set(self.meet("the start", arguments))) > 1:
            raise InputError("the ranks were given different arguments, but they share one run between them")
        share = max((os.cpu_count() or 1) // self._local_size, 1)  # of this machine's cores
        threads = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
        with threadpool_limits(min([share, *threads]), user_api="blas"):
            try:
                result: Value = self._serve() if self.rank else self._lead(work)
                return result
            finally:
                self.held = None
                link, self._device_link = self._device_link, None
                if link is not None:
                    with suppress(RuntimeError):  # after a fault of the card, which has been reported
                        link.close()

    def call(
        self,
        theirs: Callable[["World"], object],
        ours: Callable[[], Value],
        spoiled: Callable[[], None] = lambda: None,
    ) -> Value:
        """On rank 0: run `ours` while the others run `theirs`, which is pickled. Calls within it stay here.

        If any rank fails, this raises. Unless all failed alike, it first calls `spoiled`.
        """
        if self._calling:
            return ours()
        if not self._leading:
            raise StateError("the other ranks serve only within gpudrop.lead")
        try:
            self._calling = True
            self.meet(_CALL, theirs)
            result = ours()
            self.meet(_DONE, None)
        except BaseException as error:
            if not self._meetings.give_up(error, self._settle):
                spoiled()
            raise
        finally:
            self._calling = False
        return result

    def meet(self, purpose: str, value: Value) -> list[Value]:
        self._settle()
        return self._meetings.post(purpose, value).result()

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, which may be large, on rank 0. The others get nothing."""
        self._settle()
        gathering = self._meetings.then("a gather", lambda: pkl5.Intracomm(self._comm).gather(value))
        return gathering.result() or []

    def scatter(self, values: Sequence[Value] | None) -> Value:
        """This rank's one of rank 0's values, which may be large."""
        self._settle()
        scattering = self._meetings.then("a scatter", lambda: pkl5.Intracomm(self._comm).scatter(values))
        return cast(Value, scattering.result())

    def backend(self, device: str) -> Backend:
        """On a rank other than 0: "cpu", or for "cuda" the card that goes with its place on its machine."""
        if device == "cuda":
            use_card(self._local_rank)
        return select(device)

    def link(self, backend: Backend) -> Link:
        if not isinstance(backend, CudaBackend):
            return HostLink(backend, self._comm, self._meetings)
        if self._device_link is None:
            limit = TimeLimit(self._meetings.abort)
            self._device_link = DeviceLink(backend, self, socket.gethostname(), limit)
            self._device_link.connect()
        return self._device_link

    def _lead(self, work: Callable[[], Value]) -> Value:
        self._leading = True
        try:
            result = work()
            try:
                ending = self._meetings.post(_CALL, _End(result, None))
            except InputError as error:
                raise InputError(
                    f"gpudrop.lead sends its work's result to every rank, and cannot pickle it ({error.__cause__})"
                ) from error
        except BaseException as error:
            self._meetings.insist(self._meetings.post(_CALL, _End(None, _echo(error))), error)
            raise
        finally:
            self._leading = False
        ending.result()
        return result

    def _serve(self) -> Any:
        with catching_stop_signals(self._leave_to_rank_0):
            while True:
                try:
                    task: Any = self.meet(_CALL, None)[0]
                    if isinstance(task, _End):
                        break
                    task(self)
                    self.meet(_DONE, None)
                except BaseException as error:  # rank 0 raises it, and decides what follows
                    self._meetings.give_up(error, self._settle)
        if task.error is not None:
            raise task.error
        return task.result

    def _settle(self) -> None:
        """NCCL may deadlock with an MPI call that blocks while its own transfers are under way."""
        if self._device_link is not None:
            self._device_link.settle()

    def _leave_to_rank_0(self, number: int, frame: object) -> None:
        """Rank 0 needs the others to finish the update and save it. A launcher sends it Ctrl-C too."""
        if number != signal.SIGINT:
            self._meetings.signal = number


class Meetings:
    """One thread makes the MPI calls, in order. It sleeps while it waits, and moves buffers during other work."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._courier = ThreadPoolExecutor(1, "gpudrop-mpi")
        self._failure: GpudropError | None = None  # what the last meeting broke up over
        self.signal: int | None = None  # this rank was sent it, and rank 0 is to act on it

    def post(self, purpose: str, value: Value) -> Future[list[Value]]:
        try:
            return self._courier.submit(self._meet, purpose, pickle.dumps(value))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                f"something cannot be sent to another process ({error}); "
                "in place of a lambda, use functools.partial or a function at the top of a module"
            ) from error

    def then(self, purpose: str, transfer: Callable[[], Value]) -> Future[Value]:
        """Meet, and then make some MPI calls, which no longer have to wait for anyone."""

        def job() -> Value:
            self._meet(purpose, pickle.dumps(None))
            return transfer()

        return self._courier.submit(job)

    def give_up(self, error: BaseException, settle: Callable[[], None]) -> bool:
        """Tell the others of an error, unless it came from them. Return whether all failed in just that way."""

        def job() -> bool:
            known, self._failure = self._failure, None
            if known is not None:
                return False
            with suppress(Exception):  # the device may be what failed
                settle()
            words = self._exchange(_FAILED, pickle.dumps(_reported(error, self._comm.Get_rank())))
            if any(word.purpose != _FAILED for word in words):
                return False
            reports = {str(pickle.loads(word.value)).partition(":")[2] for word in words}  # less the rank
            return len(reports) == 1

        return self.insist(self._courier.submit(job), error)

    def insist(self, future: Future[Value], error: BaseException) -> Value:
        """The result, if it comes soon. The others may be stuck, or deep in a long computation."""
        try:
            return future.result(PATIENCE)
        except BaseException:
            self.abort(error)

    def leave(self) -> None:
        """At exit, when the courier has ended. MPI would wait for the others in silence, and they for this rank."""
        while not MPI.Is_finalized() and any(word.purpose != _LEFT for word in self._exchange(_LEFT, b"")):
            pass

    def abort(self, error: BaseException) -> NoReturn:
        """End all the processes, whatever they are waiting for."""
        if not isinstance(error, SystemExit):
            with suppress(OSError):
                print(f"Error: {_reported(error, self._comm.Get_rank())}", file=sys.stderr, flush=True)
        MPI.COMM_WORLD.Abort(1)

    def _meet(self, purpose: str, value: bytes) -> list[Any]:
        if self._failure is None:
            words = self._exchange(purpose, value)
            if all(word.purpose == purpose for word in words):
                if self._comm.Get_rank() == 0:
                    for number in {word.signal for word in words if word.signal}:
                        signal.raise_signal(number)
                return [pickle.loads(word.value) for word in words]
            self._failure = _cause(words)
        raise self._failure

    def _exchange(self, purpose: str, value: bytes) -> list[_Word]:
        arrival, began = self._comm.Ibarrier(), time.monotonic()
        while not arrival.Test():  # a blocking call would spin on a core that another rank may need
            time.sleep(min((time.monotonic() - began) / 20, 0.01))
        number, self.signal = self.signal, None
        return self._comm.allgather(_Word(purpose, value, number))


class HostLink(Link):
    """Carries NumPy's buffers."""

    def __init__(self, backend: Backend, comm: MPI.Intracomm, meetings: Meetings) -> None:
        super().__init__(backend)
        self._comm, self._meetings = comm, meetings

    def _start(self, sends: Parcels, receives: Parcels) -> Callable[[], object]:
        def transfer() -> None:
            requests = [self._comm.Irecv(*message) for message in self._messages(receives)]
            requests += [self._comm.Isend(*message) for message in self._messages(sends)]
            MPI.Request.Waitall(requests)

        return self._meetings.then("a transfer", transfer).result

    def _messages(self, parcels: Parcels) -> Iterator[tuple[HostArray, int]]:
        for array, rank in parcels:
            raw = self.backend.share(array).reshape(-1).view(np.uint8)
            for start in range(0, raw.size, _MOST_BYTES):
                yield raw[start : start + _MOST_BYTES], rank


def _echo(error: BaseException) -> BaseException:
    """What the other ranks raise when rank 0's work ends in an error."""
    if isinstance(error, SystemExit):
        return SystemExit(error.code if isinstance(error.code, int | None) else 1)
    for kind in type(error).__mro__:
        if kind is KeyboardInterrupt or kind.__module__ == errors.__name__:
            return cast(BaseException, kind(str(error)))
    return StateError(f"rank 0 failed: {error!r}")


def _cause(words: list[_Word]) -> GpudropError:
    for rank, word in enumerate(words):
        if word.purpose == _FAILED:
            return cast(GpudropError, pickle.loads(word.value))
        if word.purpose == _LEFT:
            return StateError(f"rank {rank} has ended its program, and the others cannot go on without it")
    came_for = ", ".join(f"rank {rank} came for {word.purpose}" for rank, word in enumerate(words))
    return StateError(f"the ranks are out of step: {came_for}")


def _reported(error: BaseException, rank: int) -> GpudropError:
    """An error as the other ranks raise it. One that is not ours brings its traceback along."""
    kind = next((kind for kind in (OutOfMemoryError, DeviceError) if isinstance(error, kind)), StateError)
    told = str(error) if isinstance(error, GpudropError) else "".join(traceback.format_exception(error))
    return kind(f"rank {rank} failed: {told.strip()}")
