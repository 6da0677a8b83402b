"""A store's gradient, which is zeroed without being written: the next backward overwrites it."""

from gpudrop.autograd.slot import Accumulator
from gpudrop.backend.array import Array
from gpudrop.backend.offload.parts import NO_PART, Offload
from gpudrop.backend.ranges import Ranges, covers, union, without


class Gradient:
    """Its `state` is the ranges of elements that count as zeros, whatever their memory holds.

    cuBLAS may round a product that overwrites otherwise than one that adds. So only zeroing and backward change the
    state, and a mere look never does.
    """

    def __init__(self, weights: Array, offload: Offload = NO_PART) -> None:
        self._weights, self._offload = weights, offload
        self.on_host = "gradients" in offload
        self.whole = range(weights.size)
        self.state: Ranges = (self.whole,)
        self._memory: Array | None = None

    def reserve(self) -> Array:
        """Its memory, which is made on first use: a model that only samples never pays for it."""
        if self._memory is None:
            self._memory = self._weights.backend.reserve(
                self._weights.shape, self._weights.dtype, "gradients", self._offload
            )
        return self._memory

    def zero(self, part: range) -> None:
        self.state = union(*self.state, part)

    def is_zeroed(self, part: range) -> bool:
        return covers(self.state, part)

    def values(self, part: range) -> Array:
        """To read, or to scale."""
        for zeroed in self.state:
            if both := range(max(zeroed.start, part.start), min(zeroed.stop, part.stop)):
                self.reserve()[both.start : both.stop].clear()
        return self.reserve()[part.start : part.stop]

    def accumulator(self, part: range) -> Accumulator:
        """For an op that is about to write all of `part` that is not padding."""
        add = not self.is_zeroed(part)
        total = self.values(part) if add else self.reserve()[part.start : part.stop]
        self.state = without(self.state, part)
        return Accumulator(total, add)
