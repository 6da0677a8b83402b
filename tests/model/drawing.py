import numpy as np

from gpudrop.backend import ops
from gpudrop.backend.select import select


def drawn(logits, sampling, count, seen=(), device="cpu"):
    """So many tokens from the same logits, and their log-probabilities."""
    backend, rows = select(device), np.tile(np.asarray(logits, np.float32), (count, 1))
    flags = np.tile(np.isin(np.arange(len(logits)), seen).astype(np.uint8), (count, 1))
    words = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
    results = [backend.empty((count,), np.dtype(name)) for name in ("int32", "float32")]
    choice = sampling.choice(len(logits))
    ops.choose(backend.upload(rows), backend.upload(words), *results, choice, backend.upload(flags))
    return [result.read() for result in results]
