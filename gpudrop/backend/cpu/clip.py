"""What is decided when a group closes: its loss, its gradient norm, and whether both are finite."""

import numpy as np

from gpudrop.backend.cpu.chunks import each_chunk
from gpudrop.backend.cpu.dropout import flag_nonfinite
from gpudrop.backend.dtypes import HostArray


def tally(loss: HostArray, count: HostArray, total: HostArray, flag: HostArray) -> None:
    total += loss.item() * count
    flag_nonfinite(total, flag)


def sum_squares(gradient: HostArray, chunks: HostArray, squares: HostArray) -> None:
    def work(index: int, chunk: slice) -> None:
        squares[index] = gradient[chunk] @ gradient[chunk]

    each_chunk(chunks, work)


def clip_factor(squares: HostArray, limits: HostArray, verdict: HostArray, flag: HostArray) -> None:
    divisor, ceiling = limits
    norm = np.sqrt(squares.sum()) / divisor
    verdict[...] = norm, divisor, ceiling / norm if norm > ceiling else 1
    flag_nonfinite(norm, flag)
