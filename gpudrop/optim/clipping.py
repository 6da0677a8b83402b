"""The gradient norm, and clipping by it."""

from collections.abc import Sequence

import numpy as np

from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import FLOAT64
from gpudrop.backend.offload.pieces import in_pieces
from gpudrop.base import checks
from gpudrop.base.errors import NonFiniteError
from gpudrop.optim.spans import ChunkResults, Parameters, Span, named, spans_of


def clip_grad_norm(parameters: Parameters, max_norm: float) -> float:
    """Scale the gradients by `min(1, max_norm / norm)`, and return their norm before that."""
    max_norm = checks.real("max_norm", max_norm, above=0)
    spans = spans_of(named(parameters))
    backend = spans[0].store.backend
    report = backend.zeros((4,), FLOAT64)
    ops.clip_factor(
        squares_of(spans), backend.upload(np.array([1, max_norm], FLOAT64)), report[:3], report[3:]
    )
    norm, _, factor, failed = report.read().tolist()
    if failed:
        raise NonFiniteError(f"the gradient norm is {norm}; the gradients are as they were")
    if factor != 1:
        for span in spans:
            scale = backend.upload(np.array(factor, span.weights.dtype))
            for (gradient,) in in_pieces(span.gradient):
                ops.binary(gradient, scale, gradient, "mul")
    return float(norm)


def squares_of(spans: Sequence[Span]) -> Array:
    """The sum of squares of each chunk of the gradients, which `ops.clip_factor` adds in order."""
    squares = ChunkResults.of(spans, FLOAT64)
    for span, share in squares.shares:
        gradient = span.gradient
        for piece in span.pieces:
            ops.sum_squares(gradient[piece.elements], piece.chunks, share[piece.rows])
    return squares.whole
