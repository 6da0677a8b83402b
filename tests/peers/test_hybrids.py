"""Qwen3.5, LFM2 and LFM3 against transformers, PEFT and llama.cpp, in rows of several chunks."""

import copy
import re
from contextlib import chdir

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.checkpoints.models import open_model
from gpudrop.formats.gguf.export import GgufModel
from gpudrop.runs import loop
from tests.data.tools import write
from tests.formats.families import CONFIGS, write_family
from tests.formats.test_hybrids import HYBRIDS, IDS, QWEN, SMALL_QWEN, write_long
from tests.formats.tools import edit_weights, write_random
from tests.formats.vocabularies import LIBRARIES, TEXT, as_ours, byte_level, split_by
from tests.peers.test_dropout import full_gradients, worst_error
from tests.peers.test_families import load, their_shapes
from tests.peers.test_llama_cpp import assert_chats_alike, gap
from tests.peers.test_peft import in_four_bits, their_loss
from tests.peers.tools import their_logits
from tests.support import backward, random_batch

pytestmark = pytest.mark.peers

LONG = random_batch(2, 2, 150, 40)
LORA = {
    "context": 150,
    "steps": 3,
    "lr": 0.01,
    "lora": 3,
    "lora_alpha": 5,
    "device": "cpu",
    "val_fraction": 0,
}


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr(loop, "report", lambda run: None)


def assert_alike(ours, theirs):
    if not isinstance(ours, gd.Decoder):
        ours = gd.load(ours, device="cpu")
    expected = their_logits(theirs, LONG.inputs)
    np.testing.assert_allclose(ours.logits(LONG.inputs).numpy(), expected, atol=1e-4, rtol=0)


def write_wide(folder, family):
    """Its rows are whole blocks of NF4, whose maxima differ. `write_for_four_bits` says why."""
    keys = {"hidden_size": 64, "head_dim": 16, "max_position_embeddings": 256}
    write_family(folder, family, their_shapes(family, **keys), **keys)
    edit_weights(
        folder, lambda all: all.update({n: np.tan(2.9 * v) / 20 for n, v in all.items() if v.ndim == 2})
    )
    return folder


def write_seeing(folder):
    """Qwen3.5 as it is published: with a part that sees."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = load(write_long(folder.with_name("text"), QWEN))
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 24}
    keys = copy.deepcopy(CONFIGS[QWEN]) | {"max_position_embeddings": 256}
    config = AutoConfig.for_model("qwen3_5", text_config=keys, vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder)
    return AutoModelForImageTextToText.from_pretrained(folder).eval()


def adapted(base, folder, **settings):
    np.save(data := folder / "ids.npy", IDS)
    return gd.train(data, model=base, out=folder / "run", **LORA | settings)


def by_its_card(adapter):
    names = {}
    lines = re.search("```python(.*)```", (adapter / "README.md").read_text(), re.DOTALL)[1]
    with chdir(adapter.parent):
        exec(lines, names)
    for module in names["model"].modules():  # or some processors would take its products in bfloat16
        module.support_avx512bf16_for_cpu = False
    return names["model"]


@pytest.mark.parametrize("family", HYBRIDS)
def test_long_rows_have_the_logits_and_the_gradients_of_transformers(family, device, tmp_path):
    base = write_long(tmp_path / "base", family)
    theirs, ours = load(base), gd.load(base, device=device, dtype="float32")
    assert_alike(ours, theirs)
    assert_alike(ours, load(gd.export(base, tmp_path / "out")))
    their_loss(theirs, LONG).backward()
    backward(ours, LONG)
    for found, expected in full_gradients(ours, theirs):
        assert np.linalg.norm(found - expected.numpy()) <= 1e-3 * np.linalg.norm(expected.numpy())


@pytest.mark.parametrize("family", [QWEN, "lfm3"])
@pytest.mark.parametrize("dtype", ["bfloat16"], indirect=True)
def test_in_16_bits_they_are_as_near_as_transformers_own(family, device, dtype, tmp_path):
    base = write_long(tmp_path, family)
    edit_weights(base, lambda all: all.update({name: v / 3 for name, v in all.items() if v.ndim == 2}))
    exact, narrow, ours = load(base), load(base).bfloat16(), gd.load(base, device=device, dtype=dtype)
    for theirs in (exact, narrow):
        their_loss(theirs, LONG).backward()
    backward(ours, LONG)
    pairs = zip(narrow.parameters(), exact.parameters(), strict=True)
    their_error = worst_error((rounded.grad.float().numpy(), weight.grad) for rounded, weight in pairs)
    assert worst_error(full_gradients(ours, exact)) < 1.5 * their_error < 0.3


def test_qwen_goes_out_with_a_width_that_is_no_multiple_of_its_heads_as_the_27b_has(tmp_path):
    config = gd.DecoderConfig.preset("tiny", family=SMALL_QWEN, width=26, head_size=8, context=150)
    gd.Decoder(config, device="cpu").save(tmp_path / "saved")
    assert_alike(tmp_path / "saved", load(gd.export(tmp_path / "saved", tmp_path / "out")))


def test_the_delta_rule_s_state_outlasts_a_chunk_in_that_model(tmp_path):
    """Or a state that was dropped between chunks would pass."""
    base = write_long(tmp_path, QWEN)
    edit_weights(base, lambda all: all.update({name: 0 * all[name] for name in all if "o_proj" in name}))
    model = gd.load(base, device="cpu")
    whole, later = (model.logits(ids).numpy()[:, -1] for ids in (LONG.inputs, LONG.inputs[:, -70:]))
    assert np.abs(whole - later).max() > 0.01


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_run_has_the_logits_of_its_adapter_in_peft_and_of_its_merged_export(family, quantize, tmp_path):
    """bitsandbytes quantizes Qwen's queries and their gates as one, so both begin from its own checkpoint."""
    base = write_wide(tmp_path / "base", family)
    if quantize and family == QWEN:
        in_four_bits(base).save_pretrained(base := tmp_path / "small")
    run = adapted(base, tmp_path, quantize=quantize)
    ours = gd.load(run, device="cpu")
    assert (
        np.abs((ours.logits(LONG.inputs) - gd.load(base, device="cpu").logits(LONG.inputs)).numpy()).max()
        > 0.1
    )
    adapter = gd.export(run, tmp_path / "adapter", format="peft")
    assert_alike(ours, by_its_card(adapter))
    assert_alike(ours, load(gd.export(run, tmp_path / "merged")))
    assert_alike(adapter, by_its_card(adapter))


@pytest.mark.parametrize("family", HYBRIDS)
def test_an_adapter_that_peft_made_is_a_model(family, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=3, lora_alpha=1, init_lora_weights=False, target_modules="all-linear")
    theirs = get_peft_model(load(write_long(tmp_path / "base", family)), config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    assert_alike(tmp_path / "adapter", theirs)


def test_adapters_go_both_ways_under_the_names_of_the_model_that_also_sees(tmp_path):
    from peft import LoraConfig, get_peft_model

    whole = write_seeing(base := tmp_path / "base")
    assert_alike(base, whole)
    run = adapted(base, tmp_path)
    assert_alike(run, by_its_card(gd.export(run, tmp_path / "ours", format="peft")))

    config = LoraConfig(r=3, lora_alpha=1, init_lora_weights=False, target_modules="all-linear")
    theirs = get_peft_model(whole, config).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    assert_alike(tmp_path / "theirs", theirs)


def qwens_tokenizer():
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

    return byte_level(split_by(PRETOKENIZE_REGEX))


@pytest.mark.parametrize(
    ("library", "options"),
    [
        (qwens_tokenizer, {"family": SMALL_QWEN | {"value_heads": 6}, "head_size": 32, "rope_size": 8}),
        (LIBRARIES["llama3"], {"family": "lfm2", "mixers": ["convolution", "attention", "convolution"]}),
    ],
    ids=["qwen35", "lfm2"],
)
def test_llama_cpp_has_our_ids_and_logits_and_those_of_a_merged_adapter(library, options, tmp_path):
    base = write_random(tmp_path / "base", as_ours(library()), layers=5, rope_base=300, **options)
    edit_weights(base, lambda all: all.update({name: 5 * all[name] - 3 for name in all if "A_log" in name}))
    edit_weights(base, lambda all: all.update({name: all[name] + 1 for name in all if "attn.norm" in name}))
    file = gd.export(base, tmp_path / "base.gguf")
    assert gap(base, file) < 1e-3
    assert_chats_alike(base, file)
    stored = open_model(base)
    for name, values in GgufModel(stored.config, stored.tokenizer(), FLOAT32, None, None).read(file).items():
        np.testing.assert_allclose(values, stored.weights()[name], atol=1e-6, err_msg=name)
    assert gap(base, gd.export(base, tmp_path / "small.gguf", dtype="float16", quantize="q8_0")) < 0.5

    run = gd.train(
        write(tmp_path / "a.txt", TEXT * 9), model=base, out=tmp_path / "run", **LORA | {"context": 256}
    )
    file = gd.export(run, tmp_path / "run.gguf")
    assert gap(run, file) < 1e-3 < 0.1 < gap(base, file)
