"""python -m profiling.sampling: the host's time to choose a token by top-k, against sorting the whole vocabulary.

Both ways get the same logits and the same seed, and must choose the same tokens.
"""

import argparse
import time
from collections.abc import Iterator
from unittest.mock import patch

import numpy as np

from gpudrop.backend.dtypes import BFLOAT16, HostArray
from gpudrop.model import decoding
from profiling.workload import WORKLOADS

VOCABULARY = WORKLOADS["qwen2.5-0.5b"].config.vocab_size


def by_sorting(logits: HostArray, count: int | None) -> HostArray:
    return np.argsort(-logits, kind="stable")[:count]


def timed(rows: HostArray, top_k: int) -> tuple[list[int], float]:
    """The token chosen from each row, and the median milliseconds."""
    sampler, tokens, seconds = decoding.Sampler(1.0, top_k, None, seed=0), [], []
    for logits in rows:
        began = time.perf_counter()
        tokens.append(sampler.choose(logits))
        seconds.append(time.perf_counter() - began)
    return tokens, float(np.median(seconds)) * 1e3


def lines(vocabulary: int, tokens: int) -> Iterator[str]:
    smooth = 3 * np.random.default_rng(0).standard_normal((tokens, vocabulary), np.float32)
    tied = smooth.astype(BFLOAT16).astype(np.float32)
    for name, rows in {"float32": smooth, "bfloat16, with ties": tied}.items():
        for top_k in (50, 1_000):
            chosen, ours = timed(rows, top_k)
            with patch.object(decoding, "_likeliest", by_sorting):
                expected, theirs = timed(rows, top_k)
            if chosen != expected:
                raise SystemExit(f"top-k {top_k} chooses {chosen}, but a whole sort {expected}")
            yield f"{name:21}top-k {top_k:<6}{ours:6.2f} ms a token, {theirs:6.2f} with a whole sort; same tokens"


def main() -> None:
    parser = argparse.ArgumentParser("python -m profiling.sampling", description=__doc__.splitlines()[0])
    parser.add_argument("--vocabulary", type=int, default=VOCABULARY, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=100, help="default: %(default)s")
    options = parser.parse_args()
    for line in lines(options.vocabulary, options.tokens):
        print(line, flush=True)


if __name__ == "__main__":
    main()
