"""The choice of a token, in the whole numbers and the float32 steps of `kernels/choose.cu`."""

import numpy as np

from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import Choice

# The series of 2^f, highest power first. No two libraries have the same `exp`.
_SERIES = 0.000154035304, 0.00133335581, 0.00961812911, 0.0555041087, 0.240226507, 0.693147181, 1.0
_LARGEST = np.finfo(np.float32).max


def choose(
    logits: HostArray,
    words: HostArray,
    tokens: HostArray,
    log_probabilities: HostArray,
    choice: Choice,
    seen: HostArray | None,
) -> None:
    def work(rows: slice) -> None:
        for row in range(rows.start, rows.stop):
            scores = logits[row].astype(np.float32, copy=False)
            finite = np.isfinite(scores)
            if seen is not None:
                ids = np.flatnonzero(seen[row] & finite)
                logits[row, ids] = scores[ids] = _penalized(scores[ids], choice.penalty)
            if not finite.all():
                tokens[row], log_probabilities[row] = 0, np.nan
            elif choice.factor == 0:
                tokens[row], log_probabilities[row] = scores.argmax(), 0
            else:
                tokens[row], log_probabilities[row] = _drawn(scores, int(words[row]), choice)
            if seen is not None:
                seen[row, tokens[row]] = 1

    spread(work, row_pieces(logits.shape))


def _penalized(logits: HostArray, penalty: float) -> HostArray:
    return np.clip(np.where(logits < 0, logits * penalty, logits / penalty), -_LARGEST, _LARGEST)


def _drawn(logits: HostArray, word: int, choice: Choice) -> tuple[int, float]:
    ids = np.arange(len(logits))
    if choice.top_k:
        # A partition's own choice among ties depends on the processor, so it only finds the bar.
        contenders = np.flatnonzero(logits >= np.partition(logits, -choice.top_k)[-choice.top_k])
        ids = np.sort(_likeliest_first(contenders, logits)[: choice.top_k])
        logits = logits[ids]
    odds = _odds(logits, choice.factor)
    if choice.top_p:
        total = int(odds.sum())
        target = (total - 1) * choice.top_p >> 64
        # Those below this bar cannot make up the rest together, so they need no sorting.
        order = _likeliest_first(np.flatnonzero(odds >= (total - target) // len(odds)), logits)
        count = np.searchsorted(np.cumsum(odds[order]), target, side="right") + 1
        kept = np.sort(order[:count])
        ids, odds = ids[kept], odds[kept]
    if choice.least_odds:
        odds[odds < choice.least_odds] = 0
    mass = np.cumsum(odds)
    at = np.searchsorted(mass, int(mass[-1]) * word >> 64, side="right")
    return ids[at], np.log(odds[at] / mass[-1])


def _likeliest_first(ids: HostArray, logits: HostArray) -> HostArray:
    return ids[np.argsort(-logits[ids], kind="stable")]


def _odds(logits: HostArray, factor: float) -> HostArray:
    x = np.maximum((logits - logits.max()) * np.float32(factor), -63)
    whole = np.rint(x)
    x -= whole
    power = np.full_like(x, _SERIES[0])
    for term in _SERIES[1:]:
        power *= x
        power += term
    odds: HostArray = (power * 2**24).astype(np.int64) << 16 >> (-whole).astype(np.int64)
    return odds
