"""What Phi's LongRoPE, Ministral 3 and Granite need beyond `test_families.py`."""

import json

import numpy as np
import pytest

import gpudrop as gd
from tests.formats.families import BATCH, CONFIGS, write_family
from tests.peers import llama_cpp
from tests.peers.test_families import load
from tests.peers.test_hybrids import by_its_card
from tests.peers.tools import TEXT, their_logits

pytestmark = pytest.mark.peers

GRANITE = "ibm-granite/granite-4.0-350m"


@pytest.mark.parametrize("context", [16, 48])
def test_a_run_keeps_its_longrope_factors_in_decoding_and_in_its_export(context, tmp_path, caplog):
    """The original context is 32. transformers chooses anew at each call, by the call's length."""
    base, ids = write_family(tmp_path / "base", "phi3 longrope"), np.arange(48)[None] * 7 % 37
    np.save(data := tmp_path / "ids.npy", np.arange(400, dtype=np.uint16) % 37)
    run = gd.train(data, model=base, out=tmp_path / "run", device="cpu", steps=1, context=context, lr=1e-12)
    assert ("LongRoPE's long factors" in caplog.text) == (context == 48)
    ours, expected = gd.load(run, device="cpu"), their_logits(load(base), ids[:, :context])
    np.testing.assert_allclose(ours.logits(ids[:, :context]).numpy(), expected, atol=1e-4)
    np.testing.assert_allclose(ours.decode(ids[:, :9], ours.cache()).numpy(), expected[:, 8], atol=1e-4)

    exported = gd.export(run, tmp_path / "out")
    np.testing.assert_allclose(their_logits(load(exported), ids[:, :9]), expected[:, :9], atol=1e-4)
    again = gd.load(exported, device="cpu")
    np.testing.assert_allclose(again.logits(ids[:, :9]).numpy(), expected[:, :9], atol=1e-4)
    assert again.config.context == (32 if context == 16 else 128)
    assert json.loads((exported / "config.json").read_text())["max_position_embeddings"] == 128
    assert (np.abs(their_logits(load(base), ids[:, :9]) - expected[:, :9]).max() > 0.01) == (context == 48)


@pytest.mark.parametrize("context", [16, 48])
def test_an_adapter_keeps_its_longrope_factors_in_peft_and_back(context, tmp_path):
    base, ids = write_family(tmp_path / "base", "phi3 longrope"), np.arange(9)[None]
    np.save(data := tmp_path / "ids.npy", np.arange(400, dtype=np.uint16) % 37)
    run = gd.train(data, model=base, out=tmp_path / "run", device="cpu", steps=1, context=context, lora=2)
    adapter = gd.export(run, tmp_path / "adapter", format="peft")
    expected = gd.load(run, device="cpu").logits(ids).numpy()
    np.testing.assert_allclose(gd.load(adapter, device="cpu").logits(ids).numpy(), expected, atol=1e-4)
    np.testing.assert_allclose(their_logits(by_its_card(adapter), ids), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "own_head"), [("ministral3", False), ("ministral3", True), ("mistral", False)]
)
def test_the_text_part_of_a_mistral3_has_its_logits_and_takes_an_adapter(family, own_head, tmp_path):
    """The whole says that it is tied even if it has its own head, as in a fine-tune of Ministral 3 8B."""
    import torch
    from peft import PeftModel
    from transformers import Mistral3Config, Mistral3ForConditionalGeneration

    torch.manual_seed(0)
    vision = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "head_dim": 4, "image_size": 28}
    text = json.loads(json.dumps(CONFIGS[family])) | {"initializer_range": 0.3}
    config = Mistral3Config(text_config=text, vision_config=vision, image_token_index=99)
    theirs = Mistral3ForConditionalGeneration(config).eval()
    if own_head:
        theirs.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(theirs.lm_head.weight))
    theirs.save_pretrained(tmp_path / "base")
    theirs = Mistral3ForConditionalGeneration.from_pretrained(tmp_path / "base")
    ours = gd.load(tmp_path / "base", device="cpu", lora=gd.LoRA(2))
    assert ours.config.tied != own_head
    before = their_logits(theirs, BATCH.inputs)
    np.testing.assert_allclose(ours.logits(BATCH.inputs).numpy(), before, atol=1e-4)

    for weight in ours.parameters().values():
        weight.assign(np.random.default_rng(0).normal(0, 0.2, weight.shape))
    ours.save(tmp_path / "saved")
    adapter = gd.export(tmp_path / "saved", tmp_path / "adapter", format="peft")
    after = their_logits(PeftModel.from_pretrained(theirs, adapter), BATCH.inputs)
    np.testing.assert_allclose(ours.logits(BATCH.inputs).numpy(), after, atol=1e-4)
    assert np.abs(after - before).max() > 0.1


def test_granite_4_goes_out_under_the_type_that_it_came_with(tmp_path):
    base = write_family(tmp_path / "base", "granitemoehybrid")
    exported = load(gd.export(base, tmp_path / "out"))
    assert exported.config.model_type == "granitemoehybrid"
    np.testing.assert_array_equal(
        their_logits(exported, BATCH.inputs), their_logits(load(base), BATCH.inputs)
    )


@pytest.mark.thorough
def test_the_real_granite_has_the_logits_of_transformers_and_of_llama_cpp(tmp_path):
    ids, in_llama_cpp = llama_cpp.logits(gd.export(GRANITE, tmp_path / "model.gguf"), TEXT)
    ours = gd.load(GRANITE, device="cpu").logits([ids]).numpy()
    gaps = np.abs(ours - their_logits(load(GRANITE), np.array([ids]))), np.abs(ours[0, -1] - in_llama_cpp)
    print("largest gaps:", *(gap.max() for gap in gaps))
    assert gaps[0].max() < 1e-3
    assert gaps[1].max() < 1e-2
    assert "Paris" in "".join(
        gd.sample(GRANITE, "The capital of France is", temperature=0, max_tokens=8, device="cpu")
    )
