"""Gemma 4 with its real heads, its multimodal checkpoint, PEFT, its chat template and llama.cpp."""

import copy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.runs import loop
from tests.data.tools import chat, jsonl, write
from tests.formats.families import BATCH, CONFIGS, write_family
from tests.formats.tools import write_random
from tests.formats.vocabularies import LIBRARIES, TEXT, as_ours
from tests.peers import llama_cpp
from tests.peers.test_families import load, their_shapes
from tests.peers.test_llama_cpp import MODELS, assert_chats_alike, gap, random_model
from tests.peers.tools import their_logits
from tests.support import backward, gradients, random_batch

pytestmark = pytest.mark.peers

GEMMA = "gemma4_text"


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr(loop, "report", lambda run: None)


@pytest.mark.parametrize("exact_on", ["cpu", pytest.param("cuda", marks=pytest.mark.thorough)])
def test_heads_of_256_and_512_match_in_float32_and_come_close_on_tensor_cores(exact_on, tmp_path):
    keys = {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
    keys |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 20}
    keys["layer_types"] = ["sliding_attention", "full_attention"] * 2
    theirs = load(write_family(tmp_path / "raw", GEMMA, their_shapes(GEMMA, **keys), **keys))
    for name, weight in theirs.named_parameters():
        if "q_norm" in name:  # as nothing else scales the scores
            weight.data /= 16
    theirs.save_pretrained(tmp_path / "base")
    batch, found = random_batch(0, 1, 40, 40), {}
    expected = their_logits(theirs, batch.inputs)
    for device, dtype, atol in ((exact_on, "float32", 1e-4), ("cuda", "bfloat16", 0.2)):
        ours = gd.load(tmp_path / "base", device=device, dtype=dtype)
        np.testing.assert_allclose(backward(ours, batch).logits.numpy(), expected, atol=atol, rtol=0)
        found[dtype], cache = gradients(ours), ours.cache()
        for start, end in [(0, 33), (33, 34), (34, 40)]:
            decoded = ours.decode(batch.inputs[:, start:end], cache).numpy()
            np.testing.assert_allclose(decoded, expected[:, end - 1], atol=atol, rtol=0)
    backward(on_host := gd.load(tmp_path / "base", device="cpu", dtype="bfloat16"), batch)
    errors = [np.linalg.norm(one - found["float32"]) for one in (found["bfloat16"], gradients(on_host))]
    assert errors[0] < 2 * errors[1] < 0.2 * np.linalg.norm(found["float32"])


@pytest.fixture(params=["text", "multimodal"])
def theirs(request, tmp_path):
    """It is saved in `base`."""
    from transformers import Gemma4Config, Gemma4ForConditionalGeneration

    model = text = load(write_family(tmp_path / "raw", GEMMA))
    if request.param == "multimodal":
        tower = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision = tower | {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 4}
        keys = copy.deepcopy(CONFIGS[GEMMA]) | {"pad_token_id": 0}
        config = Gemma4Config(text_config=keys, vision_config=vision, audio_config=tower)
        model = Gemma4ForConditionalGeneration(config).eval()
        model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path / "base")
    return model


@pytest.mark.parametrize("targets", [(), "query,layer_projection,layer_gate"], ids=["default", "chosen"])
def test_peft_gives_our_logits_for_our_adapter(theirs, targets, tmp_path):
    from peft import PeftModel

    ours = gd.load(tmp_path / "base", device="cpu", lora=gd.LoRA(2, targets=targets))
    before, random = their_logits(theirs, BATCH.inputs), np.random.default_rng(0)
    np.testing.assert_allclose(ours.logits(BATCH.inputs).numpy(), before, atol=1e-4, rtol=0)
    for weight in ours.parameters().values():
        weight.assign(random.normal(0, 0.2, weight.shape))
    ours.save(tmp_path / "saved")
    adapter = gd.export(tmp_path / "saved", tmp_path / "adapter", format="peft")
    after = their_logits(PeftModel.from_pretrained(theirs, adapter), BATCH.inputs)
    assert np.abs(after - before).max() > 0.1
    for model in ours, gd.load(adapter, device="cpu"):
        np.testing.assert_allclose(model.logits(BATCH.inputs).numpy(), after, atol=1e-4, rtol=0)


def test_we_give_peft_s_logits_for_its_adapter_of_every_linear_layer(theirs, tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    before, config = (
        their_logits(theirs, BATCH.inputs),
        LoraConfig(r=2, lora_alpha=2, target_modules="all-linear", init_lora_weights=False),
    )
    adapted = get_peft_model(theirs, config).eval()
    adapted.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    adapted.save_pretrained(tmp_path / "adapter")
    after = their_logits(adapted, BATCH.inputs)
    assert np.abs(after - before).max() > 0.1
    for model in tmp_path / "adapter", gd.export(tmp_path / "adapter", tmp_path / "merged"):
        np.testing.assert_allclose(
            gd.load(model, device="cpu").logits(BATCH.inputs).numpy(), after, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_llama_cpp_has_the_logits_of_a_merged_adapter(quantize, tmp_path):
    base, data = random_model(tmp_path, GEMMA), write(tmp_path / "text.txt", TEXT * 9)
    settings = {"lora": 4, "quantize": quantize, "lr": 0.02, "steps": 3, "context": 128, "val_fraction": 0}
    run = gd.train(data, model=base, out=tmp_path / "run", device="cpu", **settings)
    file = gd.export(run, tmp_path / "model.gguf")
    assert gap(run, file) < 0.02 < 0.2 < gap(base, file)


def test_its_tokenizer_has_our_ids_in_any_text(tmp_path, caplog):
    library, random = LIBRARIES["gemma"](), np.random.default_rng(0)
    file = gd.export(random_model(tmp_path, GEMMA), tmp_path / "model.gguf")
    assert (
        file.read_bytes().count(b"\x06\0\0\0\0\0\0\0gemma4") == 3
    )  # the architecture, the tokenizer, its splitter
    pieces = [
        *(TEXT[at : at + 7] for at in range(len(TEXT))),
        *["<turn>", "<think>", "<last>", " ", "\n"] * 9,
    ]
    text = "".join(random.choice(pieces, 400))
    assert llama_cpp.ids(file, text) == library.encode(text).ids
    assert all(message.startswith("Ollama has a template") for message in caplog.messages)


def test_an_adapter_learns_to_chat_by_google_s_template_and_llama_cpp_answers_alike(tmp_path):
    template = Path(find_spec("trl").origin).with_name("chat_templates") / "gemma4.jinja"
    library = LIBRARIES["gemma"]()
    library.add_special_tokens(["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"])
    base = write_random(
        tmp_path / "base", as_ours(library, template=template.read_text()), **MODELS[GEMMA][2]
    )
    data = write(tmp_path / "chats.jsonl", jsonl([chat("Who keeps it?", "Ann does.")] * 8))
    settings = {"lora": 8, "lr": 0.01, "steps": 40, "context": 64, "batch": 1, "every": 1, "val_fraction": 0}
    settings["template_option"] = {"enable_thinking": False}  # or llama.cpp would turn it on
    run = gd.train(data, model=base, out=tmp_path / "run", device="cpu", **settings)
    talk = gd.chat(run, device="cpu", temperature=0, max_tokens=20)
    assert "".join(talk.say("Who keeps it?")) == "Ann does."
    assert assert_chats_alike(run, gd.export(run, tmp_path / "model.gguf"), tokens=20) == "Ann does."
