"""Copies on the card, and between it and the host."""

import ctypes
import random

from .library import library
from .work import DOWNLOAD, UPLOAD, Footprint

# While kernels are skipped, larger copies with pinned memory are too, so that a model of any size can be counted.
LARGEST_UNSKIPPED_BYTES = 1 << 20


class CopyOrder:
    """Whether a copy between the host and the card runs as early as its events allow, or as late."""

    def __init__(self, choice="late"):
        if choice not in ("early", "late") and not isinstance(choice, int):
            raise ValueError(f'an order of copies is "early", "late" or a seed, not {choice!r}')
        self._choice, self._random = choice, random.Random(choice)

    def next_is_early(self):
        return self._random.random() < 0.5 if isinstance(self._choice, int) else self._choice == "early"


def on_device(gpu, stream, target, source, size):
    def call():
        return library().copy(target, source, size)

    footprint = Footprint((source, source + size), (target, target + size))
    gpu.submit(stream, "copy", "a copy on the device", call, lambda: footprint, nbytes=size)


def upload(gpu, stream, target, source, size):
    block, pinned, skipped = _host_side(gpu, stream, source, size)
    # The driver stages pageable memory before it returns.
    data = source + block.shift if block else ctypes.string_at(source, size)

    def call():
        return None if skipped else library().upload(target, data, size)

    footprint = Footprint((data, data + size) if block else (), (target, target + size))
    gpu.submit(stream, UPLOAD, "a copy to the device", call, lambda: footprint, nbytes=size, pinned=pinned)


def download(gpu, stream, target, source, size):
    block, pinned, skipped = _host_side(gpu, stream, target, size)
    data = target + block.shift if block else target

    def call():
        return None if skipped else library().download(data, source, size, not gpu.skips_kernels)

    footprint = Footprint((source, source + size), (data, data + size) if block else ())
    gpu.submit(stream, DOWNLOAD, "a copy to the host", call, lambda: footprint, nbytes=size, pinned=pinned)
    if not block:
        gpu.wait(stream.end())


def _host_side(gpu, stream, address, size):
    """The pinned block, if there is one; the bytes of it that the copy borrows; and whether it is skipped."""
    block = gpu.pinned.block_holding(address, size)
    if not block:
        gpu.captures.refuse("a copy with pageable memory", stream)
        return None, [], False
    if gpu.skips_kernels and size > LARGEST_UNSKIPPED_BYTES:
        return block, [], True
    return block, [(block, address, address + size)], False
