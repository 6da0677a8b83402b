"""The gated activation of the feed-forward block."""

import numpy as np

from gpudrop.backend.cpu.elementwise import sigmoid
from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray


def swiglu(gate_up: HostArray, out: HostArray) -> None:
    width = out.shape[1]

    def work(rows: slice) -> None:
        gate, up = widen(gate_up[rows, :width]), widen(gate_up[rows, width:])
        silu = sigmoid(gate)
        silu *= gate
        np.multiply(silu, up, out=out[rows], casting="unsafe")

    spread(work, row_pieces(out.shape))


def swiglu_backward(dout: HostArray, gate_up: HostArray, dgate_up: HostArray) -> None:
    width = dout.shape[1]

    def work(rows: slice) -> None:
        gate, up = widen(gate_up[rows, :width]), widen(gate_up[rows, width:])
        sig = sigmoid(gate)
        through = widen(dout[rows]) * sig
        np.multiply(through, gate, out=dgate_up[rows, width:], casting="unsafe")
        slope = np.subtract(1, sig, out=sig)  # silu' = sigmoid * (1 + gate * (1 - sigmoid))
        slope *= gate
        slope += 1
        through *= up
        np.multiply(through, slope, out=dgate_up[rows, :width], casting="unsafe")

    spread(work, row_pieces(dout.shape))
