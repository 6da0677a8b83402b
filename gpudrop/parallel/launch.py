"""Noticing a launcher such as `mpiexec` or `srun`. A process that has none never loads MPI."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from gpudrop.base.errors import InputError

if TYPE_CHECKING:
    from gpudrop.parallel.world import World

Result = TypeVar("Result")

# MPICH and its kin, Open MPI, and srun. A batch script's own SLURM_NTASKS does not mean that it was launched.
_LAUNCHERS = (
    ("PMI_RANK", "PMI_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
# A program that a rank starts inherits the launcher's variables, and is no rank.
_RANK_PID = "GPUDROP_RANK_PID"


class Launch(NamedTuple):
    rank: int
    size: int


def launched() -> Launch:
    if os.environ.get(_RANK_PID) not in (None, str(os.getpid())):
        return Launch(0, 1)
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return Launch(int(rank), int(size))
    return Launch(0, 1)


def end_the_others_if_failed() -> None:
    """At exit. After an uncaught error before MPI has started here, the other ranks would wait for it for ever.

    MPICH's launcher then takes no notice of an exit status, but it ends all when a process dies of a signal.
    """
    failed = isinstance(getattr(sys, "last_value", None), Exception)
    if failed and "PMI_RANK" in os.environ and _RANK_PID not in os.environ and launched().size > 1:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def lead(work: Callable[[], Result], *, arguments: object = None) -> Result:
    """Call `work` on rank 0, while the other ranks serve its trainers. All then return its result, or raise.

    Every rank makes this call, and must have the same `arguments`. In a single process it is just `work()`.
    """
    ranks = world()
    if ranks is None:
        return work()
    return ranks.lead(work, repr(arguments))


@cache
def world() -> World | None:
    """The launcher's processes, if there are several."""
    size = launched().size
    if size == 1:
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the latter if it finds no MPI library
        raise InputError(
            f"{size} processes were launched, and they need MPI, which does not load ({error}); from gpudrop's "
            'folder run `pip install ".[mpi]"`, and `pip install mpich` if this system has no MPI of its own'
        ) from None
    if MPI.COMM_WORLD.Get_size() != size:
        raise InputError(
            f"{size} processes were launched, but MPI sees {MPI.COMM_WORLD.Get_size()}; "
            "use the launcher that belongs to the MPI library which mpi4py loads"
        )
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise InputError("this MPI allows no calls from a second thread, which gpudrop needs")
    from gpudrop.parallel.world import World

    os.environ[_RANK_PID] = str(os.getpid())
    return World(MPI.COMM_WORLD.Dup())
