"""The CPU's form of a CUDA graph: calls with their arguments ready, which spares a small model's step the tape."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpudrop.backend.cpu import matmul, threads
from gpudrop.backend.dtypes import HostArray, wide


class Graph:
    """Products that follow each other, and are independent, run as one: backward has such a pair for each weight.

    Threads then go from one's tiles to the other's without meeting. The tiles are the same, and so are the bits.
    """

    def __init__(self) -> None:
        self._calls: list[Callable[[], object]] = []
        # If the last call is of products: their tiles, and the arrays that they read and write.
        self._tiles: list[matmul.Tile] = []
        self._read: list[HostArray] = []
        self._written: list[HostArray] = []

    def add(self, function: Callable[..., object], *args: Any, **keywords: Any) -> None:
        # 16-bit operands are widened at each run, so their tiles cannot be cut beforehand.
        if function is matmul.matmul and keywords["a"].dtype == wide(keywords["a"].dtype):
            self._add_product(**keywords)
        else:
            self._calls.append(partial(function, *args, **keywords))
            self._tiles = []

    def run(self) -> None:
        with threads.owning_blas():
            for call in self._calls:
                call()

    def _add_product(self, a: HostArray, b: HostArray, out: HostArray, **form: bool) -> None:
        if not self._tiles or _overlap([a, b, out], self._written) or _overlap([out], self._read):
            self._tiles, self._read, self._written = [], [], []
            self._calls.append(partial(threads.spread, matmul.multiply, self._tiles))
        self._tiles += matmul.tiles(a, b, out, **form)
        self._read += [a, b]
        self._written.append(out)


def _overlap(some: list[HostArray], others: list[HostArray]) -> bool:
    return any(np.may_share_memory(one, other) for one in some for other in others)
