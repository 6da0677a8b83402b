"""A model's settings for sampling and its end tokens: who uses them, and that they go out with it."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

import gpudrop as gd
from gpudrop import cli
from gpudrop.checkpoints.models import open_model
from gpudrop.cli import terminal
from gpudrop.data import store
from gpudrop.model.decoding import Sampling
from gpudrop.runs import loop
from tests.data.tools import PROSE, write
from tests.formats.test_gguf import value
from tests.formats.tools import write_random
from tests.formats.vocabularies import LIBRARIES, as_ours
from tests.model.drawing import drawn
from tests.peers import llama_cpp

ADVISED = {"temperature": 0.75, "top_k": 7, "top_p": 0.875, "min_p": 0.125, "repetition_penalty": 1.5}
PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
BRIEFLY = {"context": 32, "steps": 2, "val_fraction": 0, "device": "cpu"}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "report", lambda run: None)


def base(name="base", conventions=None, **settings):
    folder = write_random(Path(name), as_ours(LIBRARIES["gpt2"](), **conventions or {}))
    write(folder / "generation_config.json", json.dumps(generation(folder) | settings))
    return name


def generation(folder):
    return json.loads(Path(folder, "generation_config.json").read_text())


def sampled(model, **flags):
    return "".join(gd.sample(model, "the end", max_tokens=30, device="cpu", **flags))


def answered(model, **flags):
    return "".join(gd.chat(model, max_tokens=30, device="cpu", **flags).say("the end"))


@pytest.mark.parametrize("lora", [None, 2])
def test_the_settings_go_out_through_runs_saved_models_and_adapters(lora):
    settings = ADVISED | {"do_sample": True}
    run = gd.train(write(Path("a.txt"), PROSE), model=base(**settings), lora=lora, out="run", **BRIEFLY)
    gd.load(run, device="cpu").save("saved")
    models = ["run", "saved"]
    if lora:
        assert generation(gd.export(run, "adapter", format="peft")) == generation("base")
        shutil.copytree("adapter", "theirs", ignore=shutil.ignore_patterns("generation_config.json"))
        models += ["adapter", "theirs"]
    for model in models:
        assert generation(gd.export(model, f"{model}-out")) == generation("base")
    reader = gguf.GGUFReader(gd.export(run, "out.gguf"))
    keys = ["temp", "top_k", "top_p", "min_p", "penalty_repeat", "penalty_last_n"]
    assert [value(reader, f"general.sampling.{key}") for key in keys] == [*ADVISED.values(), 512]


@pytest.mark.parametrize("text", [sampled, answered])
def test_they_are_used_unless_a_flag_says_otherwise(text):
    bare, advised = base("bare"), base("advised", **ADVISED)
    assert text(advised) == text(bare, **ADVISED) != text(bare) == text(advised, **PLAIN)
    assert text(advised, repetition_penalty=0.2) == text(bare, **ADVISED | {"repetition_penalty": 0.2})
    assert text(advised, repetition_penalty=0.2) != text(advised)


def test_a_model_that_does_not_sample_is_greedy_until_a_flag_asks_for_chance():
    bare, greedy = base("bare"), base("greedy", do_sample=False, temperature=0.5)
    assert sampled(greedy, repetition_penalty=2) == sampled(bare, repetition_penalty=2, temperature=0)
    assert sampled(greedy, top_k=9) == sampled(bare, top_k=9, temperature=0.5) != sampled(greedy)
    assert value(gguf.GGUFReader(gd.export(greedy, "out.gguf")), "general.sampling.temp") == 0


def test_the_command_has_the_model_s_settings_and_the_flags(capsys):
    base(**ADVISED)
    with pytest.raises(SystemExit, match="0"):
        cli.main(["sample", "base", "--prompt=the end", "--max-tokens=30", "--device=cpu", "--min-p=1"])
    printed = capsys.readouterr().out
    terminal.result("the end" + sampled("base", temperature=0))
    assert printed == capsys.readouterr().out


def test_a_setting_that_cannot_be_used_is_named_and_left_out(caplog):
    base(top_k=-1, top_p="most", min_p=None, temperature=0.5)
    assert open_model("base").tokenizer().conventions.sampling.given == {"temperature": 0.5}
    assert "gives top_k as -1, which is left out" in caplog.text


def test_they_change_neither_the_token_store_nor_which_tokenizer_it_is(monkeypatch):
    monkeypatch.setattr(store, "home", lambda: Path("tokens").absolute())
    data = write(Path("a.txt"), PROSE)
    gd.train(data, model=base(), out="run", stop_after=1, **BRIEFLY)
    base(**ADVISED)
    gd.resume("run")
    gd.train(data, model="run", tokenizer="base", out="more", **BRIEFLY)
    gd.train(data, model="base", out="again", **BRIEFLY)
    assert len(list(Path("tokens").iterdir())) == 1


def test_the_token_that_ends_a_turn_is_an_end_token_of_the_export():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>\n{% endfor %}"
    ends = [*map(LIBRARIES["gpt2"]().token_to_id, ("<last>", "<turn>"))]
    assert generation(base(conventions={"template": template}))["eos_token_id"] == ends[0]
    assert generation(gd.export("base", "out"))["eos_token_id"] == ends
    reader = gguf.GGUFReader(gd.export("base", "out.gguf"))
    assert [value(reader, f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot")] == ends


@pytest.mark.peers
@pytest.mark.parametrize("settings", [{"repetition_penalty": 3.0}, {"min_p": 0.3}, ADVISED])
def test_each_token_has_the_chance_that_transformers_gives_it(settings):
    import torch
    from transformers import AutoModelForCausalLM

    theirs, ids = (
        AutoModelForCausalLM.from_pretrained(base(do_sample=True, **{"top_k": 0} | settings)),
        [5, 9],
    )
    logits = gd.load("base", device="cpu").logits([ids]).numpy()[0, -1]
    ids = [*np.argsort(logits)[[0, -1, -1, -3]].tolist(), *ids]
    out = theirs.generate(
        torch.tensor([ids]),
        max_new_tokens=1,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logits, expected = out.logits[0][0].numpy(), out.scores[0][0].softmax(0).numpy()
    tokens, log_probabilities = drawn(logits, Sampling(**settings), 4000, ids)
    np.testing.assert_allclose(np.exp(log_probabilities), expected[tokens], rtol=1e-4)
    shares = np.bincount(tokens, minlength=len(logits)) / 4000
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()


@pytest.mark.peers
def test_a_greedy_text_under_a_penalty_is_that_of_transformers():
    import torch
    from transformers import AutoModelForCausalLM

    gd.export(base(do_sample=False, repetition_penalty=0.6), "out")
    tokenizer = open_model("base").tokenizer()
    ids = tokenizer.encode("the end").tolist()
    theirs = AutoModelForCausalLM.from_pretrained("out").generate(torch.tensor([ids]), max_new_tokens=30)
    assert sampled("base") == "".join(tokenizer.decode(theirs[0, len(ids) :].tolist()))
    assert sampled("base") != sampled("base", repetition_penalty=1)


@pytest.mark.peers
def test_llama_cpp_samples_by_the_file_s_settings():
    file = gd.export(base(**ADVISED), "out.gguf")
    for _ in range(10):  # a thread writes the log, and on a busy machine the program may end before that has
        _, log = llama_cpp.run("completion", file, "-p", "the", "-n", 1, "-no-cnv", "--threads", 1)
        if "sampler chain" in log:
            break
    assert "sampler chain" in log
    for setting in ("temp = 0.750", "top_k = 7,", "top_p = 0.875", "min_p = 0.125"):
        assert setting in log
    assert "repeat_last_n = 512, repeat_penalty = 1.500" in log
