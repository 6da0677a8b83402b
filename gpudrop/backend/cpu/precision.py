"""16-bit values are only stored: every op widens them, computes, and rounds once."""

import numpy as np

from gpudrop.backend.dtypes import HostArray, wide


def widen(x: HostArray) -> HostArray:
    """`x` in its wide dtype. This is `x` itself if it is wide already."""
    return x.astype(wide(x.dtype), copy=False)


def workspace(out: HostArray) -> HostArray:
    """Where to compute `out`: in itself if it is wide. `out[...] = result` then rounds, or costs nothing."""
    return out if out.dtype == wide(out.dtype) else np.empty(out.shape, wide(out.dtype))
