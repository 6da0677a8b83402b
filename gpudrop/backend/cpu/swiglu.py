"""The gated activation of the feed-forward block."""

import numpy as np

from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray


def swiglu(gate_up: HostArray, out: HostArray) -> None:
    def work(rows: slice) -> None:
        gate, up = _halves(gate_up[rows])
        silu = np.divide(gate, denominator := _denominator(gate), out=denominator)
        np.multiply(silu, up, out=out[rows], casting="unsafe")

    spread(work, row_pieces(out.shape))


def swiglu_backward(dout: HostArray, gate_up: HostArray, dgate_up: HostArray) -> None:
    width = dout.shape[1]

    def work(rows: slice) -> None:
        gate, up = _halves(gate_up[rows])
        upstream, denominator = widen(dout[rows]), _denominator(gate)
        silu = gate / denominator
        slope = gate - silu  # silu' = sigmoid * (1 + gate - silu)
        slope += 1
        slope /= denominator
        slope *= up
        np.multiply(slope, upstream, out=dgate_up[rows, :width], casting="unsafe")
        np.multiply(silu, upstream, out=dgate_up[rows, width:], casting="unsafe")

    spread(work, row_pieces(dout.shape))


def _halves(gate_up: HostArray) -> tuple[HostArray, HostArray]:
    width = gate_up.shape[1] // 2
    return widen(gate_up[:, :width]), widen(gate_up[:, width:])


def _denominator(gate: HostArray) -> HostArray:
    """Of the sigmoid."""
    values: HostArray = np.negative(gate)
    np.exp(values, out=values)
    values += 1
    return values
