"""CuPy's own kernels, written with no thought of this emulator, match NumPy and trip none of its checks."""

import cupy
import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests import emulator

PROGRAMS = {
    "broadcast": lambda xp, x: x * 2 + x[0],
    "strided copy": lambda xp, x: xp.ascontiguousarray(x.T[::-1, ::3]),
    "transcendentals": lambda xp, x: xp.log(xp.exp(x) + 1) * xp.tanh(x),
    "float16": lambda xp, x: (x.astype(np.float16) * np.float16(3)).astype(np.float32),
    "bfloat16": lambda xp, x: x.astype(bfloat16).astype(np.float32),
    "integer division": lambda xp, x: (x * 1000).astype(np.int64) // 7 % 13,
    "sums": lambda xp, x: x.astype(np.float64).sum(axis=1) + x.astype(np.float64).sum(),
    "argmax": lambda xp, x: x.argmax(axis=0),
    "scan": lambda xp, x: (x > 0).astype(np.int32).cumsum(),
    "gather": lambda xp, x: x[xp.arange(10) * 3],
    "mask": lambda xp, x: x[x > 1],
    "atomics": lambda xp, x: xp.bincount((abs(x) * 3).astype(np.int32).ravel()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_cupy_matches_numpy(name):
    x = np.random.default_rng(0).standard_normal((67, 93)).astype(np.float32)
    expected = PROGRAMS[name](np, x)
    for order in ("forward", 3):
        with emulator.thread_order(order):
            np.testing.assert_allclose(PROGRAMS[name](cupy, cupy.asarray(x)).get(), expected, rtol=1e-5)
