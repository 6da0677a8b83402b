"""Rotary positions: an adjacent pair is a complex number, and a rotation is a product."""

import numpy as np

from gpudrop.backend.cpu.precision import widen, workspace
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray


def rope(
    x: HostArray, positions: HostArray, cos_sin: HostArray, out: HostArray, rotated: int, inverse: bool
) -> None:
    pair = np.result_type(cos_sin.dtype, np.complex64)
    head = np.dtype((np.void, cos_sin.shape[1] * cos_sin.itemsize))  # as one element, it is repeated faster

    def work(rows: slice) -> None:
        turn, result = cos_sin.view(pair).take(positions[rows], axis=0), workspace(out[rows])
        # Whole rows are one long inner loop, which is faster even though the values must then be put back.
        result.view(head)[...] = (turn.conj() if inverse else turn).view(head)
        pairs = result.view(pair)
        pairs *= widen(x[rows]).view(pair)
        out[rows] = result
        out[rows, rotated:] = x[rows, rotated:]

    spread(work, row_pieces(x.shape))
