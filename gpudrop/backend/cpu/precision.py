"""16-bit values are only stored: every op widens them, computes, and rounds once."""

from gpudrop.backend.dtypes import HostArray, wide


def widen(x: HostArray) -> HostArray:
    """`x` in its wide dtype. This is `x` itself if it is wide already."""
    return x.astype(wide(x.dtype), copy=False)
