"""What a run is busy with, for another thread to tell when it has long been silent."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

Item = TypeVar("Item")


@dataclass(eq=False)
class Phase:
    name: str
    reached: str = ""  # such as "batch 12"
    began: float = field(default_factory=time.monotonic)


_open: list[Phase] = []


@contextmanager
def phase(name: str) -> Iterator[None]:
    _open.append(own := Phase(name))
    try:
        yield
    finally:
        _open.remove(own)


def current() -> Phase:
    """The innermost."""
    return [Phase("Working"), *_open][-1]


def counting(noun: str, items: Iterable[Item]) -> Iterator[Item]:
    """The items, each of which the current phase notes as it is reached."""
    for number, item in enumerate(items, 1):
        current().reached = f"{noun} {number:,}"
        yield item
