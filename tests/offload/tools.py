"""Small jobs that have all that could tell where a tensor lives."""

import dataclasses
from functools import partial

import numpy as np

import gpudrop as gd
from gpudrop.backend.offload.parts import as_offload
from gpudrop.backend.select import select
from gpudrop.dropout.policy import Policy
from gpudrop.model.architecture import Architecture
from gpudrop.model.quantized import Quantization
from gpudrop.model.weight import first_values
from gpudrop.training.spec import JobSpec
from gpudrop.training.updater import LossScale
from tests.support import random_batch, shaken, state

# With enough blocks for the first to have left the card before backward needs it, and sizes that align with nothing.
ODD = gd.DecoderConfig(
    vocab_size=37, width=10, layers=4, heads=3, kv_heads=1, ffn_width=7, context=8, head_size=2, qkv_bias=True
)
ADAPTER = gd.LoRA(2, dropout=0.1).adapter()
FULL = Architecture(ODD)
QLORA = Architecture(ODD, adapter=ADAPTER, quantization=Quantization())


def job(model=FULL, offload="none", **changes):
    usual = {"dtype": "float16", "clip": 0.1, "batch": 1, "every": 3, "lanes": 2, "recompute": "block"}
    return JobSpec(
        model=model,
        card=select("cuda").card,
        offload=as_offload(offload),
        **{"optimizer": partial(gd.AdamW, lr=0.01), "dropout": Policy(0.1, 0)} | usual | changes,
    )


def untied(model):
    return dataclasses.replace(model, config=dataclasses.replace(model.config, tied=False))


def trainer_of(spec):
    trainer = spec.trainer(select("cuda"), first_values(spec.model.weights, 0))
    shaken(trainer.model)
    return trainer


def update(trainer, spec, number):
    batches = (
        random_batch(spec.every * number + n, spec.batch, spec.config.context) for n in range(spec.every)
    )
    (made,) = trainer.epoch(batches)
    return repr(made), trainer.fingerprint()


def history(spec, updates=3):
    """The first update is eager and the later ones are graphs. In float16 the second overflows."""
    trainer, found = trainer_of(spec), []
    for number in range(updates):
        if trainer.loss_scale:
            trainer.updater.loss_scale = LossScale(2.0**40 if number == 1 else 4.0)
        found.append(update(trainer, spec, number))
    found.append(trainer.evaluate([random_batch(0, spec.batch, spec.config.context)]))
    cache = trainer.model.cache()
    logits = [trainer.model.decode(ids, cache).numpy() for ids in ([[1, 2]], [[3]], [[4]])]
    return [*found, np.array(logits).tobytes(), state(trainer)]
