"""The gated activation of the feed-forward block.

NumPy copies a half of `gate_up` for each operation that takes it, so it is copied once beforehand instead.
"""

import numpy as np

from gpudrop.backend.cpu.precision import widen, workspace
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray


def swiglu(gate_up: HostArray, out: HostArray) -> None:
    width = out.shape[1]

    def work(rows: slice) -> None:
        result = workspace(out[rows])
        result[...] = gate_up[rows, :width]
        result /= (spare := _denominator(result))
        spare[...] = gate_up[rows, width:]
        out[rows] = np.multiply(result, spare, out=result)

    spread(work, row_pieces(out.shape))


def swiglu_backward(dout: HostArray, gate_up: HostArray, dgate_up: HostArray) -> None:
    width = dout.shape[1]

    def work(rows: slice) -> None:
        upstream = widen(dout[rows])
        gate = gate_up[rows, :width].astype(upstream.dtype)
        silu = gate / (spare := _denominator(gate))
        slope = np.subtract(gate, silu, out=gate)  # silu' = sigmoid * (1 + gate - silu)
        slope += 1
        slope /= spare
        slope *= upstream
        spare[...] = gate_up[rows, width:]
        dgate_up[rows, :width] = np.multiply(slope, spare, out=slope)
        dgate_up[rows, width:] = np.multiply(silu, upstream, out=silu)

    spread(work, row_pieces(dout.shape))


def _denominator(gate: HostArray) -> HostArray:
    """Of the sigmoid."""
    values: HostArray = np.negative(gate)
    np.exp(values, out=values)
    values += 1
    return values
