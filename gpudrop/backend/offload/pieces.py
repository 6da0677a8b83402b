"""Cutting work on flat buffers into pieces, so that the card need never hold one of the host's whole."""

from collections.abc import Iterator, Sequence

from gpudrop.backend.array import Array

# In elements. Many pieces, since the first arrives and the last leaves with nothing to hide behind.
_PIECES, _LARGEST, _GRAIN = 32, 2**23, 2**8


def piece_size(size: int) -> int:
    return min(-(-max(size, 1) // (_PIECES * _GRAIN)) * _GRAIN, _LARGEST)


def in_pieces(*arrays: Array) -> Iterator[Sequence[Array]]:
    """Arrays of one size, for an op that treats each element by itself. Those on the card stay whole."""
    if not any(array.on_host for array in arrays):
        yield arrays
        return
    size = arrays[0].size
    for start in range(0, size, step := piece_size(size)):
        yield [array.view(start, (min(step, size - start),)) for array in arrays]
