"""The CPU backend owns its threads, so that their number changes no bit.

BLAS adds in another order when it has more threads. So it is held to one while an op runs; work is cut into
pieces by shape alone; and the pieces are spread over as many threads as BLAS would have used, which
`OMP_NUM_THREADS` and `threadpoolctl.threadpool_limits` set.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from queue import SimpleQueue
from threading import RLock, Thread
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import OpenBLASController, ThreadpoolController, register

Piece = TypeVar("Piece")

# A piece stays in cache, yet is long enough that threads seldom meet at the interpreter's lock.
_PIECE_ELEMENTS = 2**18

# BLAS's thread count belongs to the whole process. A user's kernel may call ops from within its own.
_one_op_at_a_time = RLock()
_count = 1


class _WindowsOpenBLAS(OpenBLASController):  # type: ignore[misc]
    """From NumPy 2.6, the wheel for Windows gives it a name that threadpoolctl 3.8 does not know."""

    filename_prefixes = ("scipy_openblas",)


register(_WindowsOpenBLAS)


@cache
def _blas_libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def blas_kernels() -> set[str]:
    """The processors whose code the BLAS libraries have chosen, of those that tell."""
    return {library.architecture for library in _blas_libraries() if hasattr(library, "architecture")}


def _hold_blas() -> None:
    for library in _blas_libraries():
        library.set_num_threads(1)


def _free_blas_control() -> None:
    """From threadpoolctl 3.8, the first thread to set OpenBLAS's count controls it, and others are ignored."""
    for library in _blas_libraries():
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread(force=True)


class _Helpers:
    """Threads that take jobs from one queue. `ThreadPoolExecutor` adds as long to a job as a small op takes."""

    def __init__(self) -> None:
        self._offers: SimpleQueue[tuple[Callable[[], None], RLock]] = SimpleQueue()
        self._threads = 0

    def offer(self, job: Callable[[], None], claims: Sequence[RLock]) -> None:
        """A helper runs the job for each claim that it is the first to take, and holds that until it is done."""
        while self._threads < len(claims):
            self._threads += 1
            Thread(target=self._serve, name=f"gpudrop-{self._threads}", daemon=True).start()
        for claim in claims:
            self._offers.put((job, claim))

    def _serve(self) -> None:
        np.seterr(all="ignore")
        hold_blas_once = cache(_hold_blas)  # OpenMP builds keep a count for each thread
        while True:
            job, claim = self._offers.get()
            if claim.acquire(blocking=False):
                hold_blas_once()
                job()
                claim.release()
            del job  # it holds the op's arrays


@cache
def _helpers(process: int) -> _Helpers:
    """One set for each process, as threads do not survive a fork."""
    return _Helpers()


@contextmanager
def owning_blas() -> Iterator[None]:
    """Where ops run. Non-finite values travel silently in it, as on a GPU, and are looked for in one place."""
    global _count
    with _one_op_at_a_time, np.errstate(all="ignore"):
        before = [(library, library.get_num_threads()) for library in _blas_libraries()]
        _count = max(count for _, count in before) if before else os.cpu_count() or 1
        try:
            _free_blas_control()
            _hold_blas()
            yield
        finally:
            for library, count in before:
                library.set_num_threads(count)
            _free_blas_control()


def spread(work: Callable[[Piece], object], pieces: Sequence[Piece]) -> None:
    """Call `work` on every piece, in any order. No two pieces may write the same element."""
    waiting = iter(pieces)
    errors: list[BaseException] = []
    claims = [RLock() for _ in range(1, min(_count, len(pieces)))]

    def assist() -> None:
        try:
            for piece in waiting:
                work(piece)
        except BaseException as error:
            errors.append(error)

    try:
        if claims:
            _helpers(os.getpid()).offer(assist, claims)
        for piece in waiting:
            work(piece)
    finally:
        # Taking a claim waits for a helper that is at work, and turns away one that has yet to wake.
        # Even after Ctrl-C, nobody may go on writing to memory that is about to be reused.
        while claims:
            try:
                claims[-1].acquire()
                claims.pop()
            except KeyboardInterrupt as interrupt:
                errors.append(interrupt)
    if errors:
        raise errors[0]


@lru_cache(maxsize=1024)
def cut(length: int, most: int) -> Sequence[slice]:
    """Nearly equal slices of at most `most` that cover `length`."""
    count = -(-length // max(most, 1))
    return tuple(slice(length * i // count, length * (i + 1) // count) for i in range(count))


def piece_size(total: int) -> int:
    """The most elements in a piece of some work. Work of more than half a piece is worth two threads."""
    return _PIECE_ELEMENTS if total > _PIECE_ELEMENTS else _PIECE_ELEMENTS // 2


def flat_pieces(size: int) -> Sequence[slice]:
    return cut(size, piece_size(size))


def row_pieces(shape: tuple[int, ...]) -> Sequence[slice]:
    """Slices of the rows of a matrix."""
    rows, width = shape
    return cut(rows, piece_size(rows * width) // max(width, 1))
