"""What a forward in decoding has of a cache: memory for each state that its layers ask for, in their order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import DType


class Kept(NamedTuple):
    """A state of one row. That of attention has its `shape` for `each_token`, or for each of the last `window`."""

    shape: Shape
    dtype: DType
    each_token: bool = False
    window: int | None = None


@dataclass
class States:
    """A layer that a forward calls twice has two states. The tokens of a row follow each other, with no padding."""

    next: Callable[[Kept], Array]
    are_new: bool  # every row begins at position 0, so nothing in the cache is read
    goes_on: Array  # for each row, in W: 0 if it begins at position 0, and else 1
    latest: dict[object, tuple[Kept, Array]] = field(default_factory=dict)  # by the declared state
    unwritten: set[object] = field(
        default_factory=set
    )  # those that have been read, and wait for their `write`
    stores: list[Callable[[], None]] = field(default_factory=list)  # for the end of the forward

    def take(self, declared: object, kept: Kept) -> Array:
        """`[rows, *shape]`, or for attention `[rows, places, *shape]`."""
        memory = self.next(kept)
        self.latest[declared] = kept, memory
        return memory
