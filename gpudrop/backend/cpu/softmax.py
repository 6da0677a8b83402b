"""Online softmax: the one NumPy implementation, shared by attention, decoding and the loss.

Rows lie along the last axis. A cell whose bias is `masked(dtype)` contributes exactly 0, and a row that has
met no other cell is empty: its sum, reciprocal and probabilities are 0, and nothing is ever NaN.
"""

from functools import cache
from typing import Any

import numpy as np

from gpudrop.backend.dtypes import DType, HostArray


@cache
def masked(dtype: DType) -> Any:
    return np.finfo(dtype).min


class OnlineSoftmax:
    """The running maximum and sum of some rows. Both keep a last axis of 1, to broadcast over a block."""

    def __init__(self, rows: tuple[int, ...], dtype: DType) -> None:
        self.maximum: HostArray = np.full((*rows, 1), masked(dtype), dtype)
        self.total: HostArray = np.zeros((*rows, 1), dtype)

    def step(self, block: HostArray, scale: float = 1.0, bias: HostArray | None = None) -> HostArray:
        """Overwrite scores with their unnormalised probabilities; return the factor for earlier sums."""
        _bias(block, scale, bias)
        maximum = np.maximum(self.maximum, block.max(axis=-1, keepdims=True))
        _exp_below(block, maximum)
        correction = self._raise_to(maximum)
        self.total += block @ np.ones((block.shape[-1], 1), block.dtype)  # faster than `sum`
        return correction

    def merge(self, later: "OnlineSoftmax") -> tuple[HostArray, HostArray]:
        """Take in the next part of the rows; return the factors for this part's sums and for that one's."""
        maximum = np.maximum(self.maximum, later.maximum)
        theirs = _exp_below(later.maximum.copy(), maximum)
        ours = self._raise_to(maximum)
        self.total += theirs * later.total
        return ours, theirs

    def reciprocal(self) -> HostArray:
        inverse: HostArray = np.divide(1, self.total, out=np.zeros_like(self.total), where=self.total != 0)
        return inverse

    def log_sum_exp(self) -> HostArray:
        lse: HostArray = self.maximum + np.log(
            self.total, out=np.zeros_like(self.total), where=self.total != 0
        )
        return lse

    def _raise_to(self, maximum: HostArray) -> HostArray:
        correction = _exp_below(self.maximum, maximum)
        self.maximum = maximum
        self.total *= correction
        return correction


def probabilities(
    block: HostArray, lse: HostArray, scale: float = 1.0, bias: HostArray | None = None
) -> None:
    """Overwrite scores with their final probabilities, rebuilt from the rows' log-sum-exp."""
    _bias(block, scale, bias)
    _exp_below(block, lse)


def _bias(block: HostArray, scale: float, bias: HostArray | None) -> None:
    if scale != 1:
        block *= scale
    if bias is not None:
        block += bias  # any score is lost in the rounding of a masked cell


def _exp_below(values: HostArray, top: HostArray) -> HostArray:
    """`values = exp(values - top)`. An empty row is measured from 0, which takes its masked cells to 0."""
    values -= np.where(top == masked(top.dtype), 0, top)
    np.exp(values, out=values)
    return values
