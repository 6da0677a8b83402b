"""Noticing that the loss has blown up, while there is still time to stop."""

import math
from collections import deque
from statistics import fmean

_UPDATES = 10
_MARGIN = 1.0  # of loss: a perplexity e times as high


class Divergence:
    """It warns when ten updates in a row are far above the lowest mean of ten, which no spike or noise does."""

    def __init__(self, vocab_size: int) -> None:
        self._recent: deque[float] = deque(maxlen=_UPDATES)
        self._guessing, self._lowest, self._warned = math.log(vocab_size), math.inf, False

    def warning(self, step: int, loss: float | None) -> str | None:
        """Give it each update in turn. It warns again only after the loss has come back."""
        if loss is None:
            return None
        recent = self._recent
        recent.append(loss)
        # One loss is too noisy to go by, but a run that blows up at once has no better mean.
        self._lowest = min(self._lowest, fmean(recent) if len(recent) > 2 else max(loss, self._guessing))
        bar = self._lowest + _MARGIN
        self._warned &= max(recent) > bar
        if self._warned or len(recent) < _UPDATES or min(recent) <= bar:
            return None
        self._warned = True
        return (
            f"the loss is diverging: it was down to {self._lowest:.2f}, and is {fmean(recent):.2f} at update "
            f"{step:,}; try a lower --lr or a longer --warmup, anew or with --from a snapshot before it rose"
        )
