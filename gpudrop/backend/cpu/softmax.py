"""Online softmax: the one NumPy implementation, shared by attention, decoding, and the ops and losses here.

Rows lie along the last axis. A cell whose bias is `masked(dtype)` contributes exactly 0, and a row that has
met no other cell is empty: its sum, reciprocal and probabilities are 0, and nothing is ever NaN.
"""

from functools import cache, lru_cache
from typing import Any

import numpy as np

from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import DType, HostArray, wide, widen
from gpudrop.backend.ops import IGNORE


@cache
def masked(dtype: DType) -> Any:
    return np.finfo(dtype).min


@cache
def _least_score(dtype: DType) -> Any:
    return np.nextafter(masked(dtype), dtype.type(0))


@lru_cache(maxsize=32)
def _ones(length: int, dtype: DType) -> HostArray:
    """A product with this column is faster than `sum`."""
    return np.ones((length, 1), dtype)


class OnlineSoftmax:
    """The running maximum and sum of some rows. Both keep a last axis of 1, to broadcast over a block."""

    def __init__(self, rows: tuple[int, ...], dtype: DType) -> None:
        self.maximum: HostArray = np.full((*rows, 1), masked(dtype), dtype)
        self.total: HostArray = np.zeros((*rows, 1), dtype)

    def part(self, rows: slice) -> "OnlineSoftmax":
        """A view of some of the rows, along their last axis."""
        part = object.__new__(OnlineSoftmax)
        part.maximum, part.total = self.maximum[..., rows, :], self.total[..., rows, :]
        return part

    def begin(self, block: HostArray, bias: HostArray | None = None) -> None:
        """The first `step`, which has no earlier sums to correct."""
        _bias(block, bias)
        np.maximum.reduce(block, axis=-1, keepdims=True, initial=masked(block.dtype), out=self.maximum)
        np.matmul(_exp_below(block, self.maximum), _ones(block.shape[-1], block.dtype), out=self.total)

    def step(self, block: HostArray, bias: HostArray | None = None) -> HostArray:
        """Overwrite scores with their unnormalised probabilities; return the factor for earlier sums."""
        _bias(block, bias)
        maximum = np.maximum(self.maximum, block.max(axis=-1, keepdims=True))
        _exp_below(block, maximum)
        correction = self._raise_to(maximum)
        self.total += block @ _ones(block.shape[-1], block.dtype)
        return correction

    def merge(self, later: "OnlineSoftmax") -> tuple[HostArray, HostArray]:
        """Take in the next part of the rows; return the factors for this part's sums and for that one's."""
        maximum = np.maximum(self.maximum, later.maximum)
        theirs = _exp_below(later.maximum.copy(), maximum)
        ours = self._raise_to(maximum)
        self.total += theirs * later.total
        return ours, theirs

    def reciprocal(self) -> HostArray:
        inverse: HostArray = np.sign(self.total) / self._divisor()
        return inverse

    def log_sum_exp(self) -> HostArray:
        lse: HostArray = self.maximum + np.log(self._divisor())
        return lse

    def _divisor(self) -> HostArray:
        """The sum, or for an empty row a number whose logarithm is lost in the rounding of a masked cell."""
        divisor: HostArray = np.maximum(self.total, np.finfo(self.total.dtype).tiny)
        return divisor

    def _raise_to(self, maximum: HostArray) -> HostArray:
        correction = _exp_below(self.maximum.copy(), maximum)
        self.maximum[...] = maximum
        self.total *= correction
        return correction


def probabilities(block: HostArray, lse: HostArray, bias: HostArray | None = None) -> None:
    """Overwrite scores with their final probabilities, rebuilt from the rows' log-sum-exp."""
    _bias(block, bias)
    _exp_below(block, lse)


def softmax(x: HostArray, y: HostArray, logarithm: bool) -> None:
    def work(rows: slice) -> None:
        whole, weights = _softmax_of(x[rows])
        y[rows] = _log_probability(whole, widen(x[rows])) if logarithm else weights * whole.reciprocal()

    spread(work, row_pieces(x.shape))


def softmax_backward(dy: HostArray, y: HostArray, dx: HostArray, logarithm: bool) -> None:
    def work(rows: slice) -> None:
        g, cells = widen(dy[rows]), widen(y[rows])
        if logarithm:
            dx[rows] = g - np.exp(cells) * g.sum(axis=-1, keepdims=True)
        else:
            dx[rows] = cells * (g - (g * cells).sum(axis=-1, keepdims=True))

    spread(work, row_pieces(y.shape))


def log_probabilities(logits: HostArray, targets: HostArray, out: HostArray, lse: HostArray) -> None:
    def work(rows: slice) -> None:
        (whole, _), counts = _softmax_of(logits[rows]), targets[rows] != IGNORE
        chosen = widen(np.take_along_axis(logits[rows], (targets[rows] * counts)[:, None], -1))
        out[rows] = np.where(counts, _log_probability(whole, chosen)[:, 0], 0)
        lse[rows] = np.where(counts, whole.log_sum_exp()[:, 0], 0)

    spread(work, row_pieces(logits.shape))


def log_probabilities_backward(
    dout: HostArray, logits: HostArray, targets: HostArray, lse: HostArray, dlogits: HostArray
) -> None:
    def work(rows: slice) -> None:
        block, ignored = logits[rows].astype(lse.dtype), targets[rows] == IGNORE
        probabilities(block, lse[rows, None])
        block[np.arange(len(block)), np.where(ignored, 0, targets[rows])] -= 1
        block *= -dout[rows, None]
        block[ignored] = 0
        dlogits[rows] = block

    spread(work, row_pieces(logits.shape))


def softmax_step(
    scores: HostArray, maximum: HostArray, total: HostArray, weights: HostArray, correction: HostArray
) -> None:
    def work(rows: slice) -> None:
        state, block = _state_of(maximum[rows], total[rows]), scores[rows].astype(total.dtype)
        correction[rows] = state.step(block)[:, 0]
        maximum[rows], total[rows], weights[rows] = state.maximum[:, 0], state.total[:, 0], block

    spread(work, row_pieces(scores.shape))


def softmax_merge(
    maximum: HostArray,
    total: HostArray,
    later_maximum: HostArray,
    later_total: HostArray,
    ours: HostArray,
    theirs: HostArray,
) -> None:
    state = _state_of(maximum, total)
    ours[:, None], theirs[:, None] = state.merge(_state_of(later_maximum, later_total))
    maximum[:, None], total[:, None] = state.maximum, state.total


def softmax_read(maximum: HostArray, total: HostArray, reciprocal: HostArray, lse: HostArray) -> None:
    state = _state_of(maximum, total)
    reciprocal[:, None], lse[:, None] = state.reciprocal(), state.log_sum_exp()


def _softmax_of(scores: HostArray) -> tuple[OnlineSoftmax, HostArray]:
    """The state of whole rows, and their unnormalised probabilities."""
    block = scores.astype(wide(scores.dtype))
    whole = OnlineSoftmax(block.shape[:-1], block.dtype)
    whole.begin(block)
    return whole, block


def _log_probability(whole: OnlineSoftmax, scores: HostArray) -> HostArray:
    """The maximum goes first, so that a large one does not swallow the logarithm. An empty row stays masked."""
    return np.where(whole.total == 0, scores, scores - whole.maximum - np.log(whole.total))


def _state_of(maximum: HostArray, total: HostArray) -> OnlineSoftmax:
    state = OnlineSoftmax(total.shape, total.dtype)
    state.total[:, 0] = total
    np.copyto(state.maximum[:, 0], maximum, where=total != 0)
    return state


def _bias(block: HostArray, bias: HostArray | None) -> None:
    if bias is not None:
        block += bias  # any score is lost in the rounding of a masked cell


def _exp_below(values: HostArray, top: HostArray) -> HostArray:
    """`values = exp(values - top)`. An empty row is measured from above its masked cells, which takes them to 0."""
    values -= np.maximum(top, _least_score(top.dtype))
    np.exp(values, out=values)
    return values


def cross_entropy(
    logits: HostArray,
    targets: HostArray,
    count: HostArray,
    losses: HostArray,
    vocab: int,
    upstream: HostArray | None,
    cap: float | None,
) -> None:
    """The gradient takes the place of the logits."""
    ignored = targets == IGNORE
    columns = np.where(ignored, 0, targets)
    whole = OnlineSoftmax(losses.shape, losses.dtype)

    def work(rows: slice) -> None:
        block = logits[rows, :vocab].astype(losses.dtype, copy=upstream is None)
        if cap is not None:
            squashed = np.tanh(block / cap)
            block = cap * squashed
        target = np.arange(len(block)), columns[rows]
        losses[rows] = block[target]
        softmax = whole.part(rows)
        softmax.begin(block)
        if upstream is not None:
            weight = upstream.reshape(()) / max(count.item(), 1)
            block *= softmax.reciprocal() * weight
            block[target] -= weight
            if cap is not None:
                block *= 1 - squashed * squashed
            block[ignored[rows]] = 0
            logits[rows, :vocab] = block
            logits[rows, vocab:] = 0

    spread(work, row_pieces(logits.shape))
    losses[...] = np.where(ignored, 0, whole.log_sum_exp()[:, 0] - losses)


def mean_loss(losses: HostArray, count: HostArray, out: HostArray) -> None:
    out[...] = losses.sum() / max(count.item(), 1)
