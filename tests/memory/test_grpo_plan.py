"""Generation and training share one plan."""

import gc

import numpy as np
import pytest

from gpudrop.memory.budget import DESIGN_CARD, Budget
from gpudrop.memory.footprint import footprint
from gpudrop.model.decoding import Sampling
from gpudrop.model.generation import Prompt
from gpudrop.runs.resolve import Resolution
from gpudrop.training.grpo import Sample, microbatches
from profiling.shapes import MODELS
from tests import emulator
from tests.strictness import card

QWEN = {"lora": 16, "max_tokens": 1024, "offload": "none", "memory": Budget.of(DESIGN_CARD).total}


def really_taken(spec, backend):
    """By validations, and by updates whose rows are all answers, mostly answers, and mostly a prompt."""
    trainer, context = spec.trainer(backend), spec.config.context
    sampler = spec.objective.generator(trainer.model.network, lambda ids: False)
    for answer in (context - 1, context * 3 // 4, 3):
        prompt = np.zeros(context - answer, np.int32)
        for generator in (sampler, sampler.choosing(Sampling(temperature=0.0))):
            list(generator.answers([Prompt(prompt, 2)], 0))
        unused = {"source": "", "line": 1, "text": "", "reward": 1, "rewards": {}, "ended": False}
        sample = Sample(**unused, advantage=1, ids=[0] * answer, log_probabilities=[0] * answer)
        trainer.epoch(microbatches([(prompt, sample)] * 2, spec.batch, context))
        trainer.fingerprint()
    return emulator.stats.peak_bytes


@pytest.mark.emulated
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"model": "laptop", "shape": {"layers": 2}}, id="laptop", marks=pytest.mark.slow),
        pytest.param(MODELS["Qwen3-1.7B"] | QWEN, id="Qwen3-1.7B", marks=pytest.mark.thorough),
        pytest.param(
            MODELS["Qwen3-4B"] | QWEN | {"quantize": "nf4"}, id="Qwen3-4B", marks=pytest.mark.thorough
        ),
    ],
)
def test_it_fits_and_the_plan_is_within_1_percent_of_what_the_process_takes(settings):
    import cupy

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    before = emulator.stats.live_bytes
    with card("sm_86") as backend, emulator.skipping_kernels():
        resolution = Resolution(settings | {"reward": "exact"}, foreseeing=True)
        placement = resolution.placement(resolution.foreseen(), backend, 1)
        assert placement.problem is None
        emulator.stats.reset()
        taken, planned = really_taken(placement.spec, backend) - before, footprint(placement.spec).peak
        print(f"planned {planned:,}, taken {taken:,}, recompute {placement.spec.recompute}")
        assert taken <= planned <= 1.01 * taken
