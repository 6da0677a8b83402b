"""Import and export, each against transformers. A round trip would hide a wrong layout, as would small weights."""

import json
from pathlib import Path

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.checkpoints.models import open_model
from gpudrop.data.order import in_order
from tests.data.tools import PROSE, chat, jsonl, prepared, write
from tests.formats.tools import PRECEDENCE, SCALING, write_base, write_specials
from tests.peers.tools import assert_same_in_transformers, their_logits
from tests.support import random_batch

pytestmark = pytest.mark.peers

# Measured with transformers 5.27.1 and PyTorch 2.13.0, in float32 on a CPU.
SMOLLM2 = json.loads(Path(__file__).with_name("smollm2.json").read_text())
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("tied", "rope", "stored_as"), [(True, {"rope_type": "default"}, "float32"), (False, LLAMA_3, "bfloat16")]
)
def test_an_import_gives_the_logits_of_transformers(tmp_path, device, tied, rope, stored_as):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 101, "hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
    model = LlamaForCausalLM(
        LlamaConfig(**sizes, **heads, tie_word_embeddings=tied, rope_parameters=rope | {"rope_theta": 500.0})
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, float(parameter.ndim == 1), 0.2)
    model.to(getattr(torch, stored_as)).save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1

    inputs = random_batch(0, 2, 70, 101).inputs
    expected = their_logits(LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), inputs)
    found = gd.load(tmp_path, device=device, dtype="float32").logits(inputs).numpy()
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("changes", [{}, {"tied": False, "rope_base": 500, "rope_scaling": SCALING}])
def test_an_export_gives_the_logits_of_the_weights_that_it_was_made_from(tmp_path, changes):
    from transformers import AutoModelForCausalLM

    config, weights = write_base(tmp_path, **changes)
    ours, inputs = (
        gd.Decoder.around(gd.Decoder(config, device="cpu").network, weights.items()),
        random_batch(0, 2, 70).inputs,
    )
    expected = their_logits(AutoModelForCausalLM.from_pretrained(tmp_path), inputs)
    np.testing.assert_allclose(ours.logits(inputs).numpy(), expected, atol=1e-4, rtol=0)
    assert_same_in_transformers(tmp_path, tmp_path, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "tokenizer"), [("prose.txt", "bytes"), ("chats.jsonl", "bytes"), ("prose.txt", "bpe")]
)
def test_a_run_exports_with_its_tokenizer(tmp_path, name, tokenizer):
    data = write(tmp_path / name, PROSE if name == "prose.txt" else jsonl([chat("Hi", "Hello")] * 9))
    run = gd.train(
        data, out=tmp_path / "run", tokenizer=tokenizer, model="bridge", context=64, steps=2, device="cpu"
    )
    assert_same_in_transformers(run, gd.export(run, tmp_path / "exported"), atol=1e-4)


@pytest.mark.parametrize(("config", "special_map", "specials"), PRECEDENCE)
def test_special_tokens_are_those_that_transformers_reads(tmp_path, config, special_map, specials):
    from transformers import AutoTokenizer

    write_base(tmp_path)
    write_specials(tmp_path, config, special_map)
    theirs = AutoTokenizer.from_pretrained(tmp_path).special_tokens_map
    assert open_model(tmp_path).tokenizer().conventions.specials == theirs == specials


@pytest.mark.parametrize("name", SMOLLM2)
def test_smollm2_gives_its_losses_logits_and_greedy_text(name):
    model, tokenizer = gd.load(name, device="cpu", dtype="float32"), open_model(name).tokenizer()
    for case in SMOLLM2[name]:
        ids = case["ids"]
        assert tokenizer.encode(case["prompt"]).tolist() == ids
        loss = model.forward(gd.Batch([ids[:-1]], [ids[1:]]), mode="eval").loss
        assert float(loss) == pytest.approx(case["mean_loss"], abs=1e-4)
        last = model.logits([ids]).numpy()[0, -1]
        assert np.argsort(-last)[:5].tolist() == case["top5_ids"]
        np.testing.assert_allclose(last[case["top5_ids"]], case["top5_logits"], atol=1e-3, rtol=0)
        assert list(model.generate(ids, max_tokens=12, temperature=0)) == case["greedy_ids"]


def test_smollm2s_chats_have_the_ids_of_transformers_and_learn_the_end_token_that_also_pads(tmp_path):
    from transformers import AutoTokenizer

    record, tokenizer = chat("Hi", "Hello there.", "And?", "Bye"), open_model(INSTRUCT).tokenizer()
    corpus = prepared(write(tmp_path / "chat.jsonl", jsonl([record])), tokenizer=tokenizer).corpus
    theirs = AutoTokenizer.from_pretrained(INSTRUCT)
    assert corpus.tokens.tolist() == theirs.apply_chat_template(record["messages"]).input_ids[:-1]
    assert theirs.pad_token_id == tokenizer.end
    (batch,) = in_order(corpus, rows=1, context=64)
    assert theirs.decode(batch.targets[batch.targets != -100]) == "Hello there.<|im_end|>Bye<|im_end|>"
