import dataclasses
import gc

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend.dry import DryBackend
from gpudrop.dropout.policy import Policy
from gpudrop.memory.budget import DESIGN_CARD
from gpudrop.memory.footprint import explicit_mask_bytes, footprint
from gpudrop.model.architecture import Architecture
from gpudrop.model.code import as_code
from gpudrop.model.decoder import Decoder
from gpudrop.model.network import Network
from gpudrop.model.quantized import Quantization
from gpudrop.training.spec import JobSpec
from tests import emulator
from tests.strictness import card
from tests.support import EXAMPLES, GROUPED, TENSOR_CORE, random_batch

LAPTOP, TINY = (gd.DecoderConfig.preset(name) for name in ("laptop", "tiny"))
SMOL = gd.DecoderConfig(
    vocab_size=49_152, width=576, layers=30, heads=9, kv_heads=3, ffn_width=1536, context=8192
)
FAMILY_LIKE = [
    ({"qk_norm": True, "post_norms": True, "window": 9, "window_rope_base": 9, "full_layers": [1]}, "cheap"),
    ({"norm": "layer", "gated": False, "learned_positions": 99, "qkv_bias": True, "ffn_bias": True}, "block"),
]
LORA = {"adapter": gd.LoRA(16, dropout=0.1).adapter()}


def planned(config=LAPTOP, dropout=0.1, code=None, freeze=(), model=None, **changes):
    fields = {"card": DESIGN_CARD, "dtype": "bfloat16", "optimizer": gd.AdamW} | changes
    return JobSpec(
        model=Architecture(config, as_code(code), freeze, **model or {}), dropout=Policy(dropout, 0), **fields
    )


def really_taken(work, backend):
    """All the device memory of a run that trains, evaluates, saves, restores and samples past its context."""
    model = Decoder.around(Network.on(work.model, backend, work.dtype, work.offload))
    options = {"every": work.every, "lanes": work.lanes, "recompute": work.recompute, "clip": 1}
    trainer = gd.Trainer(model, work.optimizer(model.parameters()), dropout=work.new_dropout(), **options)
    ids = np.zeros((work.batch, work.config.context), int)
    for _ in range(2):
        trainer.epoch([gd.Batch(ids, ids)] * (work.every + 1))
        trainer.epoch(
            gd.Batch(ids, np.where(np.arange(ids.shape[1]) % 8 < n, ids, -100)) for n in (1, 2, 4, 6)
        )
        trainer.fingerprint()
        trainer.evaluate([gd.Batch(ids, ids), gd.Batch(ids[:1, :-1], ids[:1, 1:])])
    cache = model.cache()
    for length in (work.config.context // 2, 1, 1):
        model.decode(ids[:1, :length], cache)
    return emulator.stats.peak_bytes


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("name", "work"),
    [
        *[
            pytest.param("sm_86", planned(recompute=level, batch=batch), marks=pytest.mark.slow)
            for level, batch in (("none", 1), ("cheap", 2), ("block", 5))
        ],
        *[("sm_86", planned(TINY, batch=12, every=2, recompute=blocks)) for blocks in range(TINY.layers + 2)],
        ("sm_86", planned(model=LORA | {"quantization": Quantization()}, batch=3, recompute=5)),
        ("sm_86", planned(code=EXAMPLES / "own_block.py", batch=2, recompute="cheap")),
        pytest.param(
            "sm_86",
            planned(TINY, code=EXAMPLES / "own_kernel.py", batch=12, every=2, recompute="block"),
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            "sm_86",
            planned(freeze=("embedding", "blocks.[0-3]", "*.key"), batch=2, every=2),
            marks=pytest.mark.thorough,
        ),
        *[
            pytest.param(
                "sm_86",
                planned(dataclasses.replace(TINY, **options), batch=9, recompute=level),
                marks=pytest.mark.thorough,
            )
            for options, level in FAMILY_LIKE
        ],
        pytest.param("sm_86", planned(model=LORA, batch=2, every=2), marks=pytest.mark.slow),
        ("sm_86", planned(model=LORA | {"quantization": Quantization()}, batch=3, recompute="block")),
        pytest.param(
            "sm_86",
            planned(model=LORA | {"quantization": Quantization.of("int8")}, batch=3, recompute=5),
            marks=pytest.mark.slow,
        ),
        ("sm_90", planned(TINY, dtype="float32", batch=12, every=3, recompute="block")),
        pytest.param(
            "sm_75",
            planned(TINY, dtype="float16", batch=7, every=2, lanes=1, recompute="cheap"),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "sm_86",
            planned(dataclasses.replace(GROUPED, tied=False), dtype="float64", batch=3, dropout=0),
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            "sm_86",
            planned(dataclasses.replace(TENSOR_CORE, context=999), batch=2, every=2),
            marks=pytest.mark.thorough,
        ),
        # Its peak is the optimizer's.
        ("sm_86", planned(dataclasses.replace(TINY, context=8), optimizer=gd.Muon)),
    ],
)
def test_the_plan_is_never_below_and_within_1_percent_of_what_the_process_takes(name, work):
    import cupy

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    before = emulator.stats.live_bytes
    emulator.stats.reset()
    with card(name) as backend, emulator.skipping_kernels():
        taken = really_taken(work, backend) - before
        assert taken <= footprint(dataclasses.replace(work, card=backend.card)).peak <= 1.01 * taken


@pytest.mark.parametrize(("level", "most"), [("none", 150_000), ("cheap", 110_000), ("block", 40_000)])
def test_activations_for_each_further_token_meet_their_target_and_grow_linearly_with_context(level, most):
    def kept(batch, context):
        return footprint(
            planned(dataclasses.replace(LAPTOP, context=context), batch=batch, recompute=level)
        ).kept

    a_token = (kept(2, 512) - kept(1, 512)) / 512
    assert 0.6 * most < a_token <= most
    assert [(kept(1, context) - kept(1, 512)) / (context - 512) for context in (1024, 4096)] == [a_token] * 2
    # Of longer rows, a block that is recomputed keeps the stream alone, and no branch in 16 bits beside it.
    spared = (LAPTOP.layers - 1) * LAPTOP.width * 2 if level == "block" else 0
    assert (kept(1, 12_288) - kept(1, 8192)) / 4096 == a_token - spared


@pytest.mark.emulated
def test_memory_is_flat_over_300_updates():
    model = gd.Decoder(TENSOR_CORE, device="cuda")
    trainer, taken = gd.Trainer(model, gd.AdamW(model.parameters()), dropout=gd.Dropout(0.1, seed=0)), []
    gc.collect()
    for update in range(300):
        trainer.step(random_batch(update, 1, 4))
        trainer.fingerprint()
        taken.append((emulator.stats.live_bytes, emulator.stats.allocations))
    assert len(set(taken[3:])) == 1


@pytest.mark.parametrize(
    ("name", "batch", "masks", "cache"),
    [
        ("reference", 16, 4_096, 1_024),
        ("bridge", 8, 65_536, 16_384),
        ("laptop", 1, 33_554_432, 2_097_152),
        ("production", 1, None, 10_737_418_240),
    ],
)
def test_the_presets_have_the_published_mask_and_cache_bytes(name, batch, masks, cache):
    work = planned(gd.DecoderConfig.preset(name), batch=batch, dtype="float64")
    assert masks in (None, explicit_mask_bytes(work))
    assert explicit_mask_bytes(dataclasses.replace(work, dropout=Policy(0, 0))) == 0
    model = gd.Decoder(work.config, device=DryBackend(DESIGN_CARD), dtype="bfloat16")
    assert model.cache(rows=batch).nbytes == cache


def test_the_parts_are_what_their_names_say():
    count, parts = LAPTOP.parameter_count, footprint(planned(every=2)).parts
    assert (parts["gradients"], parts["moments"], parts["kv_cache"]) == (8 * count, 8 * count, 2_097_152)
    assert parts["weights"] == 6 * count + 4 * 512 * 64  # with the table of rotations
    assert footprint(planned(every=2, lanes=1)).parts["gradients"] == 4 * count


def test_smollm2_s_shape_at_context_8192_fits_the_8_gb_profile_s_total():
    assert footprint(planned(SMOL, every=8, recompute="block")).peak <= 6_710_886_400
