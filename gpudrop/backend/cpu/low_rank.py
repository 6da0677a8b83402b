"""Adapters' products, each over its own columns alone: a CPU would pay in full for the zeros of a diagonal."""

from collections.abc import Iterator

import numpy as np

from gpudrop.backend.cpu.matmul import multiply, tiles
from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import spread
from gpudrop.backend.dtypes import HostArray


def low_rank(low: HostArray, b: HostArray, scales: HostArray, out: HostArray) -> None:
    low, b, work, done = widen(low), widen(b), [], 0
    for ranks, columns, scale in _adapters(b, scales):
        work += tiles(low[ranks] * scale, b[columns], out[:, columns], True, True, False)
        out[:, done : columns.start], done = 0, columns.stop
    out[:, done:] = 0
    spread(multiply, work)


def low_rank_backward(
    dout: HostArray, low: HostArray, b: HostArray, scales: HostArray, dlow: HostArray, db: HostArray | None
) -> None:
    dout, low, b, work = widen(dout), widen(low), widen(b), []
    # BLAS makes each of these faster than its transpose.
    by_token, by_rank = np.zeros(dlow.shape[::-1], b.dtype), np.zeros(b.shape[::-1], b.dtype)
    for ranks, columns, scale in _adapters(b, scales):
        work += tiles(dout[:, columns], b[columns] * scale, by_token[:, ranks], False, False, False)
        if db is not None:
            work += tiles(low[ranks] * scale, dout[:, columns], by_rank[:, columns], False, False, False)
    spread(multiply, work)
    dlow[...] = by_token.T
    if db is not None:
        db[...] = by_rank.T


def _adapters(b: HostArray, scales: HostArray) -> Iterator[tuple[slice, slice, HostArray]]:
    """The rows of `low`, the outputs and the scale of each."""
    rank = b.shape[1]
    for index, column in enumerate(scales[..., 0].T):
        if len(own := np.flatnonzero(column)):  # a scale may have rounded to 0
            yield slice(index * rank, (index + 1) * rank), slice(own[0], own[-1] + 1), column[own[0]]
