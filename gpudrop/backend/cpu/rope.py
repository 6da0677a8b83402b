"""Rotary positions: an adjacent pair is a complex number, and a rotation is a product."""

import numpy as np

from gpudrop.backend.cpu.precision import widen, workspace
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import Heads


def rope(
    qkv: HostArray, positions: HostArray, turns: HostArray, out: HostArray, heads: Heads, inverse: bool
) -> None:
    pair = np.result_type(turns.dtype, np.complex64)
    rotated = (heads.query + heads.kv) * heads.size

    def work(rows: slice) -> None:
        turn, result = turns.view(pair).take(positions[rows], axis=0), workspace(out[rows])
        # Whole rows are one long inner loop, which is faster even though the values must then be put back.
        pairs = result.view(pair)
        pairs.reshape(len(turn), -1, heads.size // 2)[...] = (turn.conj() if inverse else turn)[:, None]
        pairs *= widen(qkv[rows]).view(pair)
        out[rows] = result
        out[rows, rotated:] = qkv[rows, rotated:]

    spread(work, row_pieces(qkv.shape))
