"""A short name for the exact bits of some weights."""

import hashlib
from collections.abc import Sequence

from gpudrop.backend import ops
from gpudrop.backend.dtypes import UINT64
from gpudrop.training.flat import ChunkResults, Parameters, Span, named, spans_of


def fingerprint(parameters: Parameters) -> str:
    """A checksum of the master weights, computed on their device. Equal bits give equal checksums on any."""
    return fingerprint_spans(spans_of(named(parameters)))


def fingerprint_spans(spans: Sequence[Span]) -> str:
    sums = ChunkResults.of(spans, UINT64)
    for span, share in sums.shares:
        ops.fingerprint(span.weights, span.chunks, share)
    return hashlib.blake2b(sums.whole.read().astype("<u8").tobytes(), digest_size=8).hexdigest()
