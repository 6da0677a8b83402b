"""Cross-entropy, whose gradient takes the place of the logits."""

import numpy as np

from gpudrop.backend.cpu.softmax import OnlineSoftmax
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import IGNORE


def cross_entropy(
    logits: HostArray,
    targets: HostArray,
    count: HostArray,
    losses: HostArray,
    vocab: int,
    upstream: HostArray | None,
    cap: float | None,
) -> None:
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
