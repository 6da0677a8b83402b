"""The element types, and the rule that pairs each with the type that its sums are taken in."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gpudrop.base import checks

DType = np.dtype[Any]
HostArray = NDArray[Any]

FLOAT64: DType = np.dtype(np.float64)
FLOAT32: DType = np.dtype(np.float32)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)

FLOATS = {dtype.name: dtype for dtype in (FLOAT64, FLOAT32, BFLOAT16, FLOAT16)}


def parse(dtype: object) -> DType:
    """A float dtype, from its name or from NumPy's own object."""
    if isinstance(dtype, type | np.dtype):
        dtype = np.dtype(dtype).name
    return FLOATS[checks.one_of("dtype", dtype, FLOATS)]


def wide(dtype: DType) -> DType:
    """The type of master weights, gradients, statistics and the residual stream."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def widen(x: HostArray) -> HostArray:
    """`x` in its wide dtype, or itself if it is wide. NumPy only stores 16 bits: an op widens, and rounds once."""
    return x.astype(wide(x.dtype), copy=False)


def workspace(out: HostArray) -> HostArray:
    """Where to compute `out`: in itself if it is wide. `out[...] = result` then rounds, or costs nothing."""
    return out if out.dtype == wide(out.dtype) else np.empty(out.shape, wide(out.dtype))
