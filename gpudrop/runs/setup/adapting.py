"""Which adapter a run trains, and on what form of its base."""

from dataclasses import replace

import msgspec

from gpudrop.base.checks import flag
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.record import Record
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.flags import LORA, Settings
from gpudrop.model.architecture import Architecture
from gpudrop.model.lora import LoRA
from gpudrop.model.quantized import Quantization


def as_recorded(model: Architecture, record: Record) -> Architecture:
    model = replace(model, selects_targets=record.selects_targets)
    if (adapted := record.adaptation) is None:
        return model
    return replace(model, adapter=adapted.adapter, quantization=adapted.quantization)


def as_asked(model: Architecture, asked: Settings, stored: StoredModel | None, tokens: int) -> Architecture:
    """With a new adapter, or the one that the `stored` model has already. The run's tokenizer has so many `tokens`."""
    if (lora := _lora(asked, stored)) is None:
        return replace(model, selects_targets=stored is not None)
    if stored is None:  # a preset, which can be planned but not trained
        adapter, quantization = lora.adapter(), Quantization() if asked.quantize else None
    else:
        adapter, quantization = stored.adapted(lora), stored.quantized(asked.quantize)
        if tokens and tokens > (known := stored.tokenizer().vocab_size):
            first = adapter.new_rows[0] if adapter.new_rows else known
            adapter = msgspec.structs.replace(adapter, new_rows=(min(first, known), tokens))
    return replace(model, adapter=adapter, quantization=quantization, selects_targets=True)


def _lora(asked: Settings, stored: StoredModel | None) -> LoRA | None:
    alpha, dropout, targets = asked.lora_alpha, asked.lora_dropout, asked.lora_targets or ()
    if stored is not None and (own := stored.adapter) is not None:
        return LoRA(asked.lora or own.rank, alpha, own.dropout if dropout is None else dropout, targets)
    if asked.lora:
        return LoRA(asked.lora, alpha, dropout or 0, targets)
    for name in LORA:
        if getattr(asked, name) is not None:
            trained = "" if stored else ", and with a --model to adapt"
            raise InputError(f"{flag(name)} goes with --lora, as in `--lora 16`{trained}")
    return None
