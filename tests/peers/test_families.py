"""Each family against transformers, both ways. Run as a module, this records what `make test` holds them to."""

import copy
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.formats.hugging_face.config import FAMILIES
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.model.tensors import Tensors
from tests.formats.families import BATCH, CONFIGS, RECORDED, recorded, write_family
from tests.peers.tools import TEXT, assert_same_in_transformers, no_warnings, their_logits
from tests.support import backward

pytestmark = pytest.mark.peers

GPT2 = "openai-community/gpt2"


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager").eval()


def their_shapes(family, **keys):
    from transformers import AutoConfig, AutoModelForCausalLM

    blank = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(CONFIGS[family]) | keys))
    scalars = [(name, one) for name, one in blank.named_buffers() if name.endswith("layer_scalar")]
    return {name: list(weight.shape) for name, weight in [*blank.named_parameters(), *scalars]}


def record(family, folder):
    shapes = their_shapes(family)
    logits = their_logits(load(write_family(folder, family, shapes)), BATCH.inputs)[:, -1]
    return {"shapes": shapes, "logits": logits.astype(float).round(6).tolist()}


@pytest.mark.parametrize("family", CONFIGS)
def test_the_record_is_what_transformers_gives(family, tmp_path):
    now, then = record(family, tmp_path), recorded(family)
    assert now["shapes"] == then["shapes"]
    np.testing.assert_allclose(now["logits"], then["logits"], atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", CONFIGS)
def test_an_import_has_the_logits_and_the_gradients_of_transformers(family, device, tmp_path):
    import torch

    theirs = load(write_family(tmp_path / "old", family))
    theirs.save_pretrained(tmp_path / "new")  # with the keys of today's transformers
    ours = gd.load(tmp_path / "new", device=device, dtype="float32")
    assert ours.config == gd.load(tmp_path / "old", device="cpu").config

    logits = theirs(torch.tensor(BATCH.inputs).long()).logits
    loss = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), torch.tensor(BATCH.targets).long().flatten()
    )
    loss.backward()
    out = backward(ours, BATCH)
    np.testing.assert_allclose(out.logits.numpy(), logits.detach().numpy(), atol=1e-4, rtol=0)
    assert float(out.loss) == pytest.approx(loss.item(), abs=1e-5)

    layout = Layout(FAMILIES[CONFIGS[family]["model_type"]], ours.config)
    found = layout.theirs(Tensors.of({name: p.grad.numpy() for name, p in ours.parameters().items()}))
    zero = layout.theirs(Tensors.of({name: np.zeros(p.shape) for name, p in ours.parameters().items()}))
    for name, weight in theirs.named_parameters():
        expected = weight.grad.numpy()
        assert np.linalg.norm(found[name] - zero[name] - expected) <= 1e-3 * np.linalg.norm(expected), name


@pytest.mark.parametrize("family", CONFIGS)
def test_transformers_gives_an_export_the_logits_of_a_model_that_it_never_saw(family, device, tmp_path):
    config = gd.load(write_family(tmp_path / "base", family), device="cpu").config
    ours, random = gd.Decoder(config, device=device, dtype="float32"), np.random.default_rng(0)
    for weight in ours.parameters().values():
        weight.assign(weight.numpy() + random.normal(0, 0.25, weight.shape))
    ours.save(tmp_path / "saved")
    if family == "phi3 longrope":  # transformers warns once of the keys that Phi's makers write too
        load(tmp_path / "base")
    with no_warnings():
        theirs = load(gd.export(tmp_path / "saved", tmp_path / "out"))
    assert theirs.config.model_type == CONFIGS[family]["model_type"].removesuffix("moehybrid")
    np.testing.assert_allclose(
        ours.logits(BATCH.inputs).numpy(), their_logits(theirs, BATCH.inputs), atol=1e-4, rtol=0
    )


def test_gpt2_has_the_loss_and_the_greedy_text_of_transformers_and_fine_tunes(tmp_path):
    import torch
    from transformers import AutoTokenizer

    theirs, tokenizer, prompt = (
        load(GPT2),
        AutoTokenizer.from_pretrained(GPT2),
        "The lighthouse keeper said that",
    )
    ids = torch.tensor([tokenizer(prompt + TEXT).input_ids])
    batch = gd.Batch(ids[:, :-1].numpy(), ids[:, 1:].numpy())
    loss = float(gd.load(GPT2, device="cpu").forward(batch, mode="eval").loss)
    assert loss == pytest.approx(theirs(ids, labels=ids).loss.item(), abs=1e-4)
    greedy = theirs.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12, do_sample=False)
    found = "".join(gd.sample(GPT2, prompt, temperature=0, max_tokens=12, device="cpu"))
    assert tokenizer.decode(greedy[0]).endswith(found)
    assert len(found) > 20

    line = json.dumps({"text": "Orvell keeps the lighthouse at Quenby."})
    (data := tmp_path / "facts.jsonl").write_text(f"{line}\n" * 12)
    run = gd.train(
        data, model=GPT2, out=tmp_path / "run", context=24, steps=4, lr=3e-4, device="cpu", val_fraction=0
    )
    assert run.record.config.vocab_size == 50_257  # its own end token serves
    assert gd.score(run, data, device="cpu").loss < gd.score(GPT2, data, context=24, device="cpu").loss - 1
    assert_same_in_transformers(run, gd.export(run, tmp_path / "out"), atol=1e-3, model_type="gpt2")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f"{json.dumps(name)}: {json.dumps(record(name, Path(scratch, name)))}" for name in CONFIGS]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
