"""The gated activation of the feed-forward block."""

import numpy as np

from gpudrop.backend.cpu.elementwise import sigmoid
from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray, wide


def swiglu(gate_up: HostArray, out: HostArray) -> None:
    def work(rows: slice) -> None:
        gate, up = _halves(gate_up[rows])
        gate *= sigmoid(gate)
        np.multiply(gate, up, out=out[rows], casting="unsafe")

    spread(work, row_pieces(out.shape))


def swiglu_backward(dout: HostArray, gate_up: HostArray, dgate_up: HostArray) -> None:
    width = dout.shape[1]

    def work(rows: slice) -> None:
        gate, up = _halves(gate_up[rows])
        upstream, slope = widen(dout[rows]), sigmoid(gate)
        silu = np.multiply(gate, slope, out=gate)
        dgate_up[rows, width:] = upstream * silu
        slope += silu * (1 - slope)  # silu' = sigmoid + silu * (1 - sigmoid)
        slope *= up
        slope *= upstream
        dgate_up[rows, :width] = slope

    spread(work, row_pieces(dout.shape))


def _halves(gate_up: HostArray) -> tuple[HostArray, HostArray]:
    """Contiguous copies: NumPy makes up for a copy within two passes over half rows."""
    width, dtype = gate_up.shape[1] // 2, wide(gate_up.dtype)
    return gate_up[:, :width].astype(dtype), gate_up[:, width:].astype(dtype)
