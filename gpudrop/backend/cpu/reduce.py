"""Sums along an axis."""

import numpy as np

from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.dtypes import HostArray


def sum_middle(x: HostArray, out: HostArray) -> None:
    outer, _, inner = x.shape
    np.sum(widen(x), axis=1, out=out.reshape(outer, inner))
