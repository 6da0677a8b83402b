"""Running a model on one batch: `eager` serves any model, and `decoder` one made of layers."""

import logging
from collections.abc import Iterable
from functools import cache
from typing import Any

from gpudrop.base import checks
from gpudrop.dropout.stream import Dropout
from gpudrop.model.decoder import Decoder
from gpudrop.training.passes.decoder import DecoderPasses
from gpudrop.training.passes.eager import Evaluation, Model, Passes


def passes_for(model: Model, dropout: Dropout, *, capture: bool = True) -> Passes:
    """A subclass of the decoder may keep state in a `forward` of its own, so it is then a model like any other."""
    if isinstance(model, Decoder) and type(model).forward is Decoder.forward:
        return DecoderPasses(model, dropout, capture=capture)
    if isinstance(model, Decoder) and capture:
        _warn_once(type(model).__name__)
    return Passes(
        model, dropout, capture=capture, network=model.network if isinstance(model, Decoder) else None
    )


def evaluate(model: Model, batches: Iterable[Any], *, dropout: Dropout | None = None) -> Evaluation:
    """The mean loss over every target of some batches: in eval mode, or under the next masks of a `dropout`.

    If it fails, that cursor has not moved.
    """
    if dropout is None:
        return Evaluation.of(*passes_for(model, Dropout(0.0, seed=0)).summed_loss(batches))
    checks.instance("dropout", dropout, Dropout)
    cursor = dropout.cursor
    try:
        return Evaluation.of(*passes_for(model, dropout, capture=False).summed_loss(batches, "train"))
    except BaseException:
        dropout.cursor = cursor
        raise


@cache
def _warn_once(kind: str) -> None:
    logging.getLogger(__name__).warning(
        "%s runs eagerly, and not as a graph, because it has its own forward; Decoder(code=...) makes a graph of "
        "your own layers",
        kind,
    )
