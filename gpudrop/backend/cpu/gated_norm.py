"""An RMS norm of each row, times SiLU of a gate."""

import numpy as np

from gpudrop.backend.cpu.elementwise import sigmoid
from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.reduce import add_up
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray


def gated_norm(x: HostArray, gate: HostArray, gain: HostArray, y: HostArray, eps: float) -> None:
    def work(rows: slice) -> None:
        values, logit = widen(x[rows]), widen(gate[rows])
        result = sigmoid(logit)
        for factor in (logit, values, gain, 1 / np.sqrt(_mean_product(values, values) + eps)):
            result *= factor
        y[rows] = result

    spread(work, row_pieces(x.shape))


def gated_norm_backward(
    dy: HostArray,
    x: HostArray,
    gate: HostArray,
    gain: HostArray,
    dx: HostArray,
    dgate: HostArray,
    eps: float,
    dgain: HostArray | None,
    add: bool,
) -> None:
    pieces = row_pieces(x.shape)
    dgains = np.empty((len(pieces), len(gain)), gain.dtype)

    def work(index: int) -> None:
        rows = pieces[index]
        values, logit = widen(x[rows]), widen(gate[rows])
        inverse = 1 / np.sqrt(_mean_product(values, values) + eps)
        normed, opening = values * inverse, sigmoid(logit)
        through = opening * widen(dy[rows])
        dgate[rows] = (1 + logit * (1 - opening)) * through * normed * gain
        through *= logit
        dgains[index] = np.einsum("ij,ij->j", through, normed)
        through *= gain
        through -= normed * _mean_product(through, normed)
        dx[rows] = through * inverse

    spread(work, range(len(pieces)))
    add_up(dgains, dgain, add)


def _mean_product(a: HostArray, b: HostArray) -> HostArray:
    return np.asarray(np.einsum("ij,ij->i", a, b)[:, None] / a.shape[1])
