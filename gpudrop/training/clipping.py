"""The gradient norm, and clipping by it."""

from collections.abc import Sequence

import numpy as np

from gpudrop import checks
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import FLOAT64
from gpudrop.errors import NonFiniteError
from gpudrop.training.flat import ChunkResults, Parameters, Span, named, spans_of


def clip_grad_norm(parameters: Parameters, ceiling: float) -> float:
    """Scale the gradients by `min(1, ceiling / norm)`, and return their norm before that."""
    ceiling = checks.real("the clipping ceiling", ceiling, above=0)
    spans = spans_of(named(parameters))
    backend = spans[0].store.backend
    report = backend.zeros((4,), FLOAT64)
    judge(spans, backend.upload(np.array([1, ceiling], FLOAT64)), report[:3], report[3:])
    norm, _, factor, failed = report.read().tolist()
    if failed:
        raise NonFiniteError(f"the gradient norm is {norm}; the gradients are as they were")
    if factor != 1:
        for span in spans:
            ops.binary(
                span.gradient, backend.upload(np.array(factor, span.gradient.dtype)), span.gradient, "mul"
            )
    return float(norm)


def judge(spans: Sequence[Span], limits: Array, verdict: Array, flag: Array) -> None:
    """Leave the verdict of `ops.clip_factor` on the device, without waiting for it."""
    squares = ChunkResults.of(spans, FLOAT64)
    for span, share in squares.shares:
        ops.sum_squares(span.gradient, span.chunks, share)
    ops.clip_factor(squares.whole, limits, verdict, flag)
