"""Rotary positions: an adjacent pair is a complex number, and a rotation is a product."""

import numpy as np

from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import Heads


def rope(
    qkv: HostArray, positions: HostArray, turns: HostArray, out: HostArray, heads: Heads, inverse: bool
) -> None:
    pair = np.result_type(turns.dtype, np.complex64)
    rotated = (heads.query + heads.kv) * heads.size

    def work(rows: slice) -> None:
        turn = turns.view(pair)[positions[rows]]
        # Repeating the turns for each head makes one long inner loop of many short ones.
        turn = (turn.conj() if inverse else turn)[:, None].repeat(heads.query + heads.kv, axis=1)
        pairs, target = widen(qkv[rows, :rotated]).view(pair), out[rows, :rotated]
        turn = turn.reshape(pairs.shape)
        if target.dtype == turns.dtype:
            np.multiply(pairs, turn, out=target.view(pair))
        else:
            target[...] = (pairs * turn).view(turns.dtype)
        out[rows, rotated:] = qkv[rows, rotated:]

    spread(work, row_pieces(qkv.shape))
