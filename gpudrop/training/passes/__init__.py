"""Running a model on one batch: `eager` serves any model, and `decoder` our own."""

from collections.abc import Iterable
from typing import Any

from gpudrop.dropout.stream import Dropout
from gpudrop.model.decoder import Decoder
from gpudrop.training.passes.decoder import DecoderPasses
from gpudrop.training.passes.eager import Evaluation, Model, Passes


def passes_for(model: Model, dropout: Dropout, *, capture: bool = True) -> Passes:
    """A subclass of the decoder may do anything in its forward, so it is a model like any other."""
    if type(model) is Decoder:
        return DecoderPasses(model, dropout, capture=capture)
    return Passes(model, dropout, capture=capture)


def evaluate(model: Model, batches: Iterable[Any]) -> Evaluation:
    """The mean loss over every target of some batches, in eval mode."""
    return Evaluation.of(*passes_for(model, Dropout(0.0, seed=0)).summed_loss(batches))
