"""Loading a stored model: as it is, or for one use, with whatever the card has no room for on the host."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.offload.parts import EVERY_PART, NO_PART, GivenOffload, Offload, as_offload, spelled
from gpudrop.backend.offload.timeline import Cost
from gpudrop.backend.select import select
from gpudrop.base.checks import AnyPath
from gpudrop.base.errors import InputError, OutOfMemoryError
from gpudrop.checkpoints.models import open_model, pack
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.flags import memory_bytes, offload_parts
from gpudrop.memory.budget import LATE_ALLOWANCE, Budget, size, usual_host_memory
from gpudrop.memory.fitting import cheapest
from gpudrop.memory.footprint import Footprint, inference_cost, of_inference
from gpudrop.model.architecture import Architecture
from gpudrop.model.batch import Batch
from gpudrop.model.code import GivenCode
from gpudrop.model.decoder import Decoder
from gpudrop.model.decoding import Sampling
from gpudrop.model.generation import TextGenerator
from gpudrop.model.lora import LoRA
from gpudrop.model.outline import Globs, as_globs
from gpudrop.model.quantized import Quantization
from gpudrop.training.passes import evaluate

Use = Callable[[Decoder], object]  # the most that will be asked of a model, to try on a dry one

_log = logging.getLogger(__name__)


def load(
    model: AnyPath,
    *,
    device: str = "auto",
    dtype: str | None = None,
    code: GivenCode | None = None,
    base: AnyPath | None = None,
    freeze: Globs = (),
    lora: LoRA | None = None,
    quantize: str | None = None,
    seed: int = 0,
    offload: GivenOffload = "none",
) -> Decoder:
    """The decoder of a run's last complete snapshot, of one snapshot, of a model's folder, or of a Hub id.

    With `lora` it gets new adapters, whose first values follow from `seed`. `offload` is as for a `Decoder`.
    """
    stored = open_model(model, base)
    whole, adapter, quantization = stored.architecture(code, quantize), stored.adapter, None
    if lora is not None:
        adapter = stored.adapted(lora, whole.code)
    if adapter or quantize:  # or else nothing of it could be trained
        quantization = whole.quantization
    trainable = replace(whole, freeze=as_globs(freeze), adapter=adapter, quantization=quantization)
    decoder = stored.decoder(trainable, device, dtype, seed, as_offload(offload))
    try:  # now, as its files may be gone when the model is saved
        decoder.packed_tokenizer = pack(stored.tokenizer())
    except InputError as error:
        _log.warning("the model will be saved with no tokenizer: %s", error)
    return decoder


def evaluating(rows: int, length: int) -> Use:
    ids = np.zeros((rows, length), np.int32)
    return lambda model: evaluate(model, [Batch(ids, ids)])


def generating(sampling: Sampling, longest_prompt: int, capacity: int, **options: Any) -> Use:
    """The `options` are those of a `TextGenerator`."""

    def use(model: Decoder) -> object:
        most = min(capacity, model.config.context)
        generator = TextGenerator(model.network, sampling, lambda ids: False, capacity=most, **options)
        return generator.rehearse(longest_prompt)

    return use


def decoder_for(
    use: Use,
    stored: StoredModel,
    model: Architecture,
    device: str,
    dtype: str | None,
    offload: GivenOffload = "auto",
    host_memory: str | int | None = None,
) -> Decoder:
    parts, backend, host = offload_parts(offload), select(device), usual_host_memory()
    if host_memory is not None:
        host = memory_bytes(host_memory, "--host-memory")
    if isinstance(backend, CudaBackend) and parts != NO_PART:
        work = model, backend.card, stored.dtype_on(backend, dtype), use
        measure = cache(partial(of_inference, *work))
        if parts is None:
            in_int8 = partial(of_inference, replace(model, quantization=Quantization.of("int8")), *work[1:])
            parts = _needed(
                measure, cache(partial(inference_cost, *work)), Budget(backend.room(), host=host), in_int8
            )
        else:
            excess = Budget(measure(parts).peak, host=host).excess(measure(parts))
            if excess:
                raise InputError(f"the model does not fit: {excess}")
    return stored.decoder(model, device, dtype, offload=parts or NO_PART)


def _needed(
    measure: Callable[[Offload], Footprint],
    cost: Callable[[Offload], Cost],
    room: Budget,
    in_int8: Callable[[Offload], Footprint],
) -> Offload:
    """No bit depends on it, so it may follow from the memory that is free."""
    parts = cheapest(measure, cost, replace(room, total=room.total - LATE_ALLOWANCE))
    if parts is None:  # the allowance is only an estimate
        parts = cheapest(measure, cost, room)
    if parts is None:
        kind = "nf4"
        with suppress(InputError):  # a side is too long for int8
            if any(room.excess(in_int8(some)) is None for some in (NO_PART, EVERY_PART)):
                kind = "int8"
        raise OutOfMemoryError(
            f"the model takes {size(measure(NO_PART).peak)} and the card has {size(room.total)} free, and even with "
            f"--offload all {room.excess(measure(EVERY_PART))}; "
            f"close other programs that use the card, or use --quantize {kind}, a shorter text or a smaller model"
        )
    if parts:
        _log.warning(
            "the card cannot hold the model, so --offload %s keeps %s in RAM, "
            "which is slower and gives identical results",
            spelled(parts),
            size(measure(parts).host_bytes),
        )
    return parts
