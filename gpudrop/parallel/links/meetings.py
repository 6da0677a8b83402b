"""All traffic between ranks begins with a meeting, where each says what it has come for, or that it has failed.

So a failure reaches every rank at the same point of the work, and ranks that fall out of step raise, never hang.
One thread makes the MPI calls, in order. It sleeps while it waits, and moves buffers while the caller computes.
"""

import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

from mpi4py import MPI

from gpudrop.base.errors import DeviceError, GpudropError, InputError, OutOfMemoryError, StateError

Value = TypeVar("Value")

PATIENCE = 10  # seconds that a failed rank waits to be heard, before it ends all the processes
_FAILED = "a failure"
_LEFT = "the end of its program"


class _Word(NamedTuple):
    purpose: str
    value: bytes
    signal: int | None


class Meetings:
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
            said = {_gist(pickle.loads(word.value)) if word.purpose == _FAILED else None for word in words}
            return len(said) == 1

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


def _cause(words: list[_Word]) -> GpudropError:
    for rank, word in enumerate(words):
        if word.purpose == _FAILED:
            reported: GpudropError = pickle.loads(word.value)
            return reported
        if word.purpose == _LEFT:
            return StateError(f"rank {rank} has ended its program, and the others cannot go on without it")
    came_for = ", ".join(f"rank {rank} came for {word.purpose}" for rank, word in enumerate(words))
    return StateError(f"the ranks are out of step: {came_for}")


def _reported(error: BaseException, rank: int) -> GpudropError:
    """An error as the other ranks raise it. One that is not ours brings its traceback along."""
    kind = next((kind for kind in (OutOfMemoryError, DeviceError) if isinstance(error, kind)), StateError)
    told = str(error) if isinstance(error, GpudropError) else "".join(traceback.format_exception(error))
    return kind(f"rank {rank} failed: {told.strip()}")


def _gist(reported: GpudropError) -> str:
    return str(reported).partition(":")[2]
