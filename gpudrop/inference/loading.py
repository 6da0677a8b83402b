"""Loading a stored model."""

import logging
from dataclasses import replace

from gpudrop.backend.offload.parts import GivenOffload, as_offload
from gpudrop.base.checks import AnyPath
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.models import open_model, pack
from gpudrop.model.code import GivenCode
from gpudrop.model.decoder import Decoder
from gpudrop.model.lora import LoRA
from gpudrop.model.outline import Globs, as_globs

_log = logging.getLogger(__name__)


def load(
    model: AnyPath,
    *,
    device: str = "auto",
    dtype: str | None = None,
    code: GivenCode | None = None,
    freeze: Globs = (),
    lora: LoRA | None = None,
    quantize: str | None = None,
    seed: int = 0,
    offload: GivenOffload = "none",
) -> Decoder:
    """The decoder of a run's newest whole snapshot, of one snapshot, of a model's folder, or of a Hub id.

    With `lora` it gets new adapters, whose first values follow from `seed`. `offload` is as for a `Decoder`.
    """
    stored = open_model(model)
    whole, adapter = (
        stored.architecture(code, quantize),
        stored.adapter if lora is None else stored.adapted(lora),
    )
    quantization = whole.quantization if adapter or quantize else None  # or nothing of it could be trained
    trainable = replace(
        whole,
        freeze=as_globs(freeze),
        adapter=adapter,
        quantization=quantization,
        selects_targets=bool(adapter),
    )
    decoder = stored.decoder(trainable, device, dtype, seed, as_offload(offload))
    try:  # now, as its files may be gone when the model is saved
        decoder.packed_tokenizer = pack(stored.tokenizer())
    except InputError as error:
        _log.warning("the model will be saved with no tokenizer: %s", error)
    return decoder
