"""The launcher's processes. Rank 0 runs the program; the others wait for its calls, and need none of its files."""

import atexit
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from mpi4py import MPI
from mpi4py.util import pkl5
from threadpoolctl import threadpool_info, threadpool_limits

from gpudrop.backend.base import Backend
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.cuda.gpu import use_card
from gpudrop.backend.select import select
from gpudrop.base import errors
from gpudrop.base.errors import InputError, StateError
from gpudrop.base.interrupts import catching_stop_signals
from gpudrop.parallel.links.base import Link, Ranks
from gpudrop.parallel.links.device_link import DeviceLink
from gpudrop.parallel.links.host_link import HostLink
from gpudrop.parallel.links.meetings import Meetings
from gpudrop.parallel.links.time_limit import TimeLimit

Value = TypeVar("Value")

_CALL = "the next call"


class _End(NamedTuple):
    result: Any
    error: BaseException | None


class World(Ranks):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._comm, self._meetings = comm, Meetings(comm)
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
        with self._sharing_the_cores(), self._cleaning_up():
            result: Value = self._serve() if self.rank else self._lead(work)
            return result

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
            self.meet("the end of a call", None)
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
        return (
            self._meetings.then("a gather", lambda: pkl5.Intracomm(self._comm).gather(value)).result() or []
        )

    def scatter(self, values: Sequence[Value] | None) -> Value:
        """This rank's one of rank 0's values, which may be large."""
        self._settle()
        ours: Value = self._meetings.then(
            "a scatter", lambda: pkl5.Intracomm(self._comm).scatter(values)
        ).result()
        return ours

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
                    self.meet("the end of a call", None)
                except BaseException as error:  # rank 0 raises it, and decides what follows
                    self._meetings.give_up(error, self._settle)
        if task.error is not None:
            raise task.error
        return task.result

    def _settle(self) -> None:
        """NCCL may deadlock with an MPI call that blocks while its own transfers are under way."""
        if self._device_link is not None:
            self._device_link.settle()

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        try:
            yield
        finally:
            link, self._device_link, self.held = self._device_link, None, None
            if link is not None:
                with suppress(RuntimeError):  # after a fault of the card, which has been reported
                    link.close()

    @contextmanager
    def _sharing_the_cores(self) -> Iterator[None]:
        share = max((os.cpu_count() or 1) // self._local_size, 1)
        threads = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
        with threadpool_limits(min([share, *threads]), user_api="blas"):
            yield

    def _leave_to_rank_0(self, number: int, frame: object) -> None:
        """Rank 0 needs the others to finish the update and save it. A launcher sends it Ctrl-C too."""
        if number != signal.SIGINT:
            self._meetings.signal = number


def _echo(error: BaseException) -> BaseException:
    """What the other ranks raise when rank 0's work ends in an error."""
    if isinstance(error, SystemExit):
        return SystemExit(error.code if isinstance(error.code, int | None) else 1)
    for kind in type(error).__mro__:
        if kind is KeyboardInterrupt or kind.__module__ == errors.__name__:
            echoed: BaseException = kind(str(error))
            return echoed
    return StateError(f"rank 0 failed: {error!r}")
