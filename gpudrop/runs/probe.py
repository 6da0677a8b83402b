"""Trying a model of the user's own for leaks: a target's loss may follow only from its document so far."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import IGNORE
from gpudrop.base.errors import InputError, NonFiniteError
from gpudrop.base.rng import Generator
from gpudrop.model.batch import Batch
from gpudrop.model.lora import NEW_ROWS, A, B
from gpudrop.parallel.leader import Leader
from gpudrop.runs.stepper import Stepper
from gpudrop.training.objective import NEXT_TOKEN

_NEAR = 3  # the targets beside the tokens that change, in which a leak shows most
_ROUNDING = 4e-6  # of a loss
_MIXING = (
    "mix tokens in gd.attention, given the forward's `tokens`; the mean of each token of `x` and the one before it is "
    "`gd.attention(gd.concatenate([0 * x, 0 * x, x], axis=-1), tokens, heads=config.heads, window=2)`"
)


def check_for_leaks(stepper: Stepper) -> None:
    """It only evaluates batches of the run's shape, so it takes the memory of a validation, and changes no bit."""
    if stepper.job.model.stamp is None:
        return
    try:
        with _gates_open(stepper):
            leak = _leak(stepper)
    except NonFiniteError:
        try:
            leak = _leak(stepper)
        except NonFiniteError:  # the first update fails too, in a run that `replay` can explain
            return
    if leak is not None:
        raise InputError(f"in the model of {stepper.job.model.stamp.name}, {leak}")


def _leak(stepper: Stepper) -> str | None:
    place = np.arange(stepper.job.batches.shape[1])
    edges = [edge for edge in (len(place) // 2, len(place) // 2 + 1) if 0 < edge < len(place)]
    for edge in edges:  # there are two, as a model that works in chunks may have a border at one
        if _matters(stepper, place >= edge, slice(max(edge - _NEAR, 0), edge), np.zeros_like(place)):
            return (
                "the loss of a target depends on later tokens, so it would learn to read its answers, and could "
                f"not write; keep causal=True, and {_MIXING}"
            )
    if len(stepper.job.splits.training.starts) == 1:
        return None
    for edge in edges:
        if _matters(stepper, place < edge, slice(edge, edge + _NEAR), (place >= edge).astype(int)):
            return (
                "the loss of a target depends on another document in its row, as a slice does not stop where a "
                f"document begins; train on a single text, or {_MIXING}"
            )
    return None


def _matters(stepper: Stepper, changing: HostArray, scored: slice, documents: HostArray) -> bool:
    """Whether the tokens at the `changing` places of each row move the loss at the `scored` ones."""
    shape, vocab_size = stepper.job.batches.shape, stepper.job.model.config.vocab_size
    inputs, others, *answers = Generator(0).words(4 * math.prod(shape)).reshape(4, *shape) % vocab_size

    def losses(answer: HostArray) -> tuple[float, float]:
        targets, labels = np.full(shape, IGNORE), np.broadcast_to(documents, shape)
        targets[:, scored] = answer[:, scored]
        before = stepper.trainer.evaluate_by(NEXT_TOKEN, [Batch(inputs, targets, labels)])
        after = stepper.trainer.evaluate_by(
            NEXT_TOKEN, [Batch(np.where(changing, others, inputs), targets, labels)]
        )
        return before.loss, after.loss

    before, after = losses(answers[0])
    rounding = _ROUNDING * max(abs(before), 1)
    if abs(after - before) <= rounding:
        return False
    # A head may add a penalty on the whole batch, which moves the loss alike whatever the targets are.
    other_before, other_after = losses(answers[1])
    return abs((after - before) - (other_after - other_before)) > rounding


@contextmanager
def _gates_open(stepper: Stepper) -> Iterator[None]:
    """A gate that starts shut hides a leak until it has trained. So each constant weight has noise for a while."""
    model, weights = stepper.job.model, stepper.trainer.state().parameters
    constants = {}
    for name in sorted(name for name in model.trained if not name.endswith((A, B, NEW_ROWS))):
        values = weights[name]
        bits = values.view(f"u{values.itemsize}")
        if bits.min() == bits.max():
            constants[name] = np.broadcast_to(values.flat[0], values.shape)
    generator = Generator(0)
    for name, values in constants.items():
        noise = generator.uniform(values.size).reshape(values.shape) / 4
        if values.ndim > 1:
            noise /= math.sqrt(values.size / values.shape[-1])
        _assign(stepper, {name: values + noise})
    try:
        yield
    except NonFiniteError:
        _assign(stepper, constants)
        raise
    _assign(stepper, constants)  # after any other failure, the trainer is given up


def _assign(stepper: Stepper, weights: Mapping[str, HostArray]) -> None:
    if isinstance(stepper.trainer, Leader):
        stepper.trainer.take_weights(weights.items())
        return
    for name, values in weights.items():
        stepper.trainer.passes.weights[name].assign(values)
