"""Work on flat buffers, one chunk of one parameter at a time."""

from collections.abc import Callable

from gpudrop.backend.cpu.threads import spread
from gpudrop.backend.dtypes import HostArray


def each_chunk(chunks: HostArray, work: Callable[[int, slice], object]) -> None:
    """Call `work` with each chunk's index and its elements."""
    pieces = [
        (index, slice(start, start + length)) for index, (start, length, _) in enumerate(chunks.tolist())
    ]
    spread(lambda piece: work(*piece), pieces)
