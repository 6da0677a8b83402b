"""Each family, held to logits that transformers gave, and to the promises. `tests/peers` has transformers itself."""

import json
import logging
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gpudrop as gd
from gpudrop.runs import loop
from tests.formats.families import BATCH, CONFIGS, DISTINCT, recorded, write_family
from tests.support import GROUPED, backward, bits, gradients

GPT2_DROPOUT = {"resid_pdrop": 0.1, "attn_pdrop": 0.2, "embd_pdrop": 0.3}


@pytest.fixture(params=CONFIGS)
def family(request):
    return request.param


@pytest.fixture
def folder(family, tmp_path):
    return write_family(tmp_path / "base", family)


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr(loop, "report", lambda run: None)


def assert_has_recorded_logits(folder, family, device="cpu"):
    logits = gd.load(folder, device=device, dtype="float32").logits(BATCH.inputs).numpy()
    np.testing.assert_allclose(logits[:, -1], recorded(family)["logits"], atol=1e-4, rtol=0)


def test_an_import_has_the_logits_of_transformers(folder, family, device):
    assert_has_recorded_logits(folder, family, device)


def test_an_export_has_the_family_and_the_tensors_that_came_in(folder, family, tmp_path):
    exported = gd.export(folder, tmp_path / "out")
    assert json.loads((exported / "config.json").read_text())["model_type"] == CONFIGS[family]["model_type"]
    before, after = (load_file(one / "model.safetensors") for one in (folder, exported))
    assert before.keys() == after.keys()
    for name, values in before.items():
        np.testing.assert_allclose(after[name], values, atol=2e-7, rtol=0, err_msg=name)
    assert_has_recorded_logits(exported, family)


@pytest.mark.parametrize("family", DISTINCT)
def test_packed_rows_are_their_documents_apart_and_decoding_is_the_whole_forward(folder, device):
    model, (ids, targets) = (
        gd.load(folder, device=device, dtype="float64"),
        (BATCH.inputs[:1], BATCH.targets[:1]),
    )
    packed = backward(model, gd.Batch(ids, targets, [[0] * 7 + [1] * 12]))
    together, apart = gradients(model), gd.load(folder, device=device, dtype="float64")
    with gd.Tape() as tape:
        parts = [apart.forward(gd.Batch(ids[:, at], targets[:, at]), mode="train") for at in np.s_[:7, 7:]]
        loss = (7 * parts[0].loss + 12 * parts[1].loss) / 19
    tape.backward(loss)
    assert float(packed.loss) == pytest.approx(float(loss), abs=1e-12)
    np.testing.assert_allclose(together, gradients(apart), atol=1e-11)

    cache, whole = model.cache(), model.logits(ids).numpy()
    for start, end in [(0, 8), (8, 9), (9, 10), (10, 19)]:
        np.testing.assert_allclose(
            model.decode(ids[:, start:end], cache).numpy(), whole[:, end - 1], atol=1e-11
        )
    assert cache.nbytes


@pytest.mark.parametrize("family", ["llama biased linear", "gpt2"])
def test_a_bias_in_the_fused_norm_has_the_bits_of_separate_ops(folder, device):
    def run(form):
        model = gd.load(folder, device=device, dtype="float16")
        return bits(backward(model, BATCH, gd.Dropout(0.2, seed=1, form=form)).loss), bits(gradients(model))

    assert run("fused") == run("explicit")


@pytest.mark.parametrize("family", ["gemma3_text"])
@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_s_text_part_is_read_from_a_model_that_also_sees(folder, family, prefix):
    text = {
        prefix + name.removeprefix("model."): v for name, v in load_file(folder / "model.safetensors").items()
    }
    save_file(text | {"vision_tower.patches.weight": np.ones(3)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": CONFIGS[family]}))
    assert_has_recorded_logits(folder, family)


@pytest.mark.parametrize("family", ["gpt2"])
def test_gpt2_s_first_files_have_no_prefix_and_hold_masks(folder, family):
    bare = {
        name.removeprefix("transformer."): v for name, v in load_file(folder / "model.safetensors").items()
    }
    save_file(bare | {"h.0.attn.bias": np.ones((1, 1, 3, 3), bool)}, folder / "model.safetensors")
    assert_has_recorded_logits(folder, family)
    with pytest.raises(gd.InputError, match="the context is 33, but the model learns only 32 positions"):
        gd.plan(model=folder, context=33)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3"])
def test_gemma_in_float16_is_warned_of_before_training(folder, family, tmp_path, caplog):
    np.save(data := tmp_path / "ids.npy", np.arange(400, dtype=np.uint16) % 37)
    with caplog.at_level(logging.WARNING):
        gd.train(data, model=folder, out=tmp_path / "run", device="cpu", dtype="float16", steps=1)
    assert ("overflow float16" in caplog.text) == (family == "gemma3_text")


@pytest.mark.parametrize(
    ("family", "keys", "given", "advice"),
    [
        ("gpt2", GPT2_DROPOUT, {}, "--dropout 0.1 --attention-dropout 0.2 --embedding-dropout 0.3"),
        ("gpt2", GPT2_DROPOUT, {"dropout": 0.05}, None),
        ("qwen3", {"attention_dropout": 0.1}, {"lora": 2}, "--attention-dropout 0.1"),
        ("qwen3", {"attention_dropout": 0.0}, {}, None),
    ],
)
def test_a_dropout_that_the_config_names_is_said_to_be_off(family, keys, given, advice, tmp_path, caplog):
    np.save(data := tmp_path / "ids.npy", np.arange(400, dtype=np.uint16) % 37)
    folder = write_family(tmp_path / "base", family, **keys)
    gd.train(data, model=folder, out=tmp_path / "run", device="cpu", steps=1, **given)
    assert re.findall("which is off here; (.*) turns it on", caplog.text) == [advice] * bool(advice)


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({"activation": "gelu", "ffn_bias": True}, "llama"),
        ({"window": 4}, "mistral"),
        ({"qkv_bias": True}, "qwen2"),
        ({"qk_norm": True, "window": 4, "full_layers": [0]}, "qwen3"),
        ({"no_rope_layers": [1]}, "smollm3"),
        ({"rope_size": 2}, "phi3"),
        ({"qk_norm": True, "post_norms": True, "scaled_embedding": True, "logit_cap": 9}, "gemma3_text"),
        ({"logit_cap": 9}, "the nearest, llama, cannot have logit_cap = 9.0"),
        ({"qk_norm": True, "ffn_bias": True}, "cannot have (qk_norm|ffn_bias) = True"),
    ],
)
def test_a_model_from_scratch_exports_as_the_family_that_can_hold_it(tmp_path, options, found):
    model = gd.Decoder(gd.DecoderConfig(**vars(GROUPED) | options), device="cpu")
    model.save(tmp_path / "saved")
    if "cannot" in found:
        with pytest.raises(gd.InputError, match=found):
            gd.export(tmp_path / "saved", tmp_path / "out")
        assert not (tmp_path / "out").exists()
    else:
        exported = gd.export(tmp_path / "saved", tmp_path / "out")
        assert json.loads((exported / "config.json").read_text())["model_type"] == found
        assert gd.load(exported, device="cpu").config == model.config


def test_every_option_is_a_key_of_a_shape_and_is_stored(tmp_path):
    (config := tmp_path / "run.toml").write_text(
        'model = "bridge"\n[shape]\nqk_norm = true\nnorm = "layer"\nwindow = 4\nfull_layers = [1]\n'
        'rope_scaling = {kind = "linear", factor = 2}\n'
    )
    run = gd.resume(
        gd.train(config=config, out=tmp_path / "run", steps=2, stop_after=1, device="cpu", val_fraction=0)
    )
    stored = gd.load(run, device="cpu").config
    assert (stored.qk_norm, stored.norm, stored.full_layers, stored.rope_scaling.kind) == (
        True,
        "layer",
        (1,),
        "linear",
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "batch"}, "norm must be one of 'rms', 'layer'"),
        ({"qk_norm": 1}, "qk_norm must be true or false"),
        ({"qk_norm": True, "head_size": 514}, "at most 512"),
        ({"window": 0}, "window must be"),
        ({"window": 2, "full_layers": [2]}, "has layer 2, but the layers are 0 to 1"),
        ({"no_rope_layers": 1}, "a list of layers' numbers"),
        ({"rope_size": 3}, "rope_size must be even"),
        ({"rope_scaling": {"kind": "yarn", "factor": 2}}, "original context"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "any of kind, factor"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(gd.InputError, match=message):
        gd.DecoderConfig(**vars(GROUPED) | options)
