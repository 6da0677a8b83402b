"""The CPU backend owns its threads, so that their number changes no bit.

BLAS adds in another order when it has more threads. So it is held to one while an op runs; work is cut into
pieces by shape alone; and the pieces are spread over as many threads as BLAS would have used, which
`OMP_NUM_THREADS` and `threadpoolctl.threadpool_limits` set.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

Piece = TypeVar("Piece")

PIECE_ELEMENTS = 2**16  # with a few temporaries, this stays in a core's cache

_one_op_at_a_time = threading.Lock()  # BLAS's thread count belongs to the whole process
_count = 1


@cache
def _blas_libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _hold_blas() -> None:
    for library in _blas_libraries():
        library.set_num_threads(1)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A pool for each process, as threads do not survive a fork. OpenMP builds keep a count a thread."""
    return ThreadPoolExecutor(256, thread_name_prefix=f"gpudrop-{process}", initializer=_hold_blas)


@contextmanager
def owning_blas() -> Iterator[None]:
    global _count
    with _one_op_at_a_time:
        before = [(library, library.get_num_threads()) for library in _blas_libraries()]
        _count = max((count for _, count in before), default=os.cpu_count() or 1)
        try:
            _hold_blas()
            yield
        finally:
            for library, count in before:
                library.set_num_threads(count)


def spread(work: Callable[[Piece], object], pieces: Sequence[Piece]) -> None:
    """Call `work` on every piece, in any order. No two pieces may write the same element."""
    waiting = iter(pieces)

    def drain() -> None:
        with np.errstate(all="ignore"):
            for piece in waiting:
                work(piece)

    helpers = [_pool(os.getpid()).submit(drain) for _ in range(min(_count, len(pieces)) - 1)]
    try:
        drain()
    finally:
        # Even after an interrupt, nobody may go on writing to memory that is about to be reused.
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()


def cut(length: int, most: int) -> list[slice]:
    """Nearly equal slices of at most `most` that cover `length`."""
    count = -(-length // max(most, 1))
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def row_pieces(shape: tuple[int, ...]) -> list[slice]:
    """Cache-sized slices of the rows of a matrix."""
    rows, width = shape
    return cut(rows, PIECE_ELEMENTS // max(width, 1))
