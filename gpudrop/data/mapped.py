"""Passes over arrays that may be mapped from files larger than memory."""

import mmap
from collections.abc import Iterator

import numpy as np

from gpudrop.backend.dtypes import HostArray

PIECE = 2**18


def pieces(array: HostArray) -> Iterator[HostArray]:
    """The array in order, a piece at a time, without the pages that were read piling up in this process."""
    for first in range(0, len(array), PIECE):
        yield array[first : first + PIECE]
        release(array)


def release(array: HostArray) -> None:
    """Hand the pages of a mapped array back. Windows does so by itself."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)
