"""The residual stream, which owns the dropout sites."""

from gpudrop.autograd.norms import drop_add_norm, norm
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend.dtypes import DType
from gpudrop.dropout.stream import Transaction


class ResidualStream:
    """A running sum in float32 or better.

    Every add is followed by a norm, so it waits for that norm, and dropout, add and norm run as one kernel.
    """

    def __init__(self, start: Tensor, eps: float, dtype: DType, words: Transaction | None) -> None:
        self._total = start
        self._branch: Tensor | None = None
        self._eps, self._dtype, self._words = eps, dtype, words

    def add(self, branch: Tensor) -> None:
        """Add `branch`, after dropout."""
        self._branch = branch

    def normed(self, gain: Tensor) -> Tensor:
        branch, self._branch = self._branch, None
        if branch is None:
            return norm(self._total, gain, self._eps, self._dtype)
        draw = None if self._words is None else self._words.draw(branch.backend, branch.shape, self._dtype)
        self._total, normed = drop_add_norm(self._total, branch, draw, gain, self._eps)
        return normed
