"""Matrix transposition."""

from gpudrop.backend.dtypes import HostArray


def transpose(x: HostArray, out: HostArray) -> None:
    out[...] = x.T
