"""An export for PEFT loads as the model that was trained, and tells nothing of the machine that trained it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import gpudrop as gd
from gpudrop import cli
from gpudrop.checkpoints.models import open_model
from gpudrop.runs import loop
from tests.data.tools import PROSE, chat, jsonl, write
from tests.formats.test_exporting import contents
from tests.formats.tools import edit_weights, write_random
from tests.formats.vocabularies import LIBRARIES, as_ours
from tests.peers.tools import their_logits

BRIEFLY = {"context": 32, "steps": 3, "lr": 0.02, "val_fraction": 0.1, "device": "cpu"}
SHAPE = {"width": 64, "layers": 1, "heads": 4, "kv_heads": 2, "ffn_width": 64}
IDS = [[5, 80, 256, 31, 200, 7]]


@pytest.fixture(autouse=True)
def _in_a_private_folder(tmp_path, monkeypatch):
    write(tmp_path / "private-name" / "a.txt", PROSE)
    monkeypatch.chdir(tmp_path / "private-name")
    monkeypatch.setattr(loop, "report", lambda run: None)


def on_a_folder(**flags):
    """The maxima of its blocks differ, so that the last place of their mean decides no code."""
    base = write_random(Path("models/small"), as_ours(LIBRARIES["gpt2"]()))
    edit_weights(base, lambda all: all.update({n: v * (1 + 4 * v**2) for n, v in all.items() if v.ndim == 2}))
    return gd.train("a.txt", model="models/small", lora=2, out="run", **BRIEFLY, **flags)


def on_a_run(**flags):
    """Its base has no end token, so the adapter adds a row."""
    gd.train("a.txt", model="bridge", tokenizer="bytes", shape=SHAPE, out="first", **BRIEFLY)
    data = write(Path("chats.jsonl"), jsonl([chat(f"{n}?", "Ann.") for n in range(20)]))
    return gd.train(data, model="first", lora=2, out="run", **BRIEFLY, **flags)


def logits(model):
    return gd.load(model, device="cpu").logits(IDS).numpy()


def named_base(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"]


@pytest.mark.parametrize(("train", "name"), [(on_a_folder, "models/small"), (on_a_run, "./peft/base")])
def test_no_export_holds_a_path_that_was_not_typed(train, name):
    gd.load(train(), device="cpu").save("saved")
    for source, out in (("run", "peft"), ("saved", "of-saved"), ("peft", "of-peft")):
        np.testing.assert_allclose(logits(gd.export(source, out, format="peft")), logits("run"), atol=1e-5)
    assert named_base("peft") == name
    gd.export("run", "merged")
    gd.export("run", "llama/a.gguf")
    for folder in ("saved", "peft", "of-saved", "of-peft", "merged", "llama"):
        assert not [file for file, held in contents(folder).items() if held and b"private-name" in held]


@pytest.mark.posix("they make symbolic links")
def test_from_another_folder_the_base_is_named_by_what_was_typed(monkeypatch, caplog):
    run = on_a_folder().folder.absolute()
    Path("below").mkdir()
    monkeypatch.chdir("below")
    assert named_base(gd.export("../run", "out", format="peft")) == "../models/small"
    Path("../../apart").mkdir()
    monkeypatch.chdir("../../apart")
    Path("linked").symlink_to(run)
    assert named_base(gd.export("linked", "out", format="peft")) == "small"
    assert "export with --base" in caplog.text
    advised = gd.export("linked", "again", format="peft", base=run.parent / "models/small")
    np.testing.assert_allclose(logits(advised), logits(run), atol=1e-5)


def test_a_base_that_is_a_run_goes_out_too_and_moves_with_its_adapter():
    expected = logits(on_a_run())
    gd.export("run", "out", format="peft").rename("moved")
    np.testing.assert_array_equal(
        open_model("moved/base").weights()["embedding"], open_model("first").weights()["embedding"]
    )
    np.testing.assert_allclose(logits("moved"), expected, atol=1e-5)


def test_the_command_gives_the_loss_on_the_16_bit_base_too(capsys):
    on_a_folder(quantize="nf4")
    with pytest.raises(SystemExit, match="0"):
        cli.main(["export", "run", "out", "--format=peft", "--device=cpu"])
    stored = open_model("run")
    own = gd.score(stored, device="cpu").loss
    stored.quantization = None
    whole = gd.score(stored, device="cpu").loss
    assert abs(whole - own) > 1e-3
    assert f"{whole:.4f} on the 16-bit base, {own:.4f} in the run" in capsys.readouterr().err


@pytest.mark.peers
@pytest.mark.parametrize("format", ["peft", "transformers"])
@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("train", [on_a_folder, on_a_run])
def test_the_lines_in_the_folder_load_the_model_as_it_was_trained(train, quantize, format):
    card = (gd.export(train(quantize=quantize), "it's out", format=format) / "README.md").read_text()
    names = {}
    exec(re.search("```python(.*)```", card, re.DOTALL)[1], names)
    for module in names["model"].modules():  # or some processors would take its products in bfloat16
        module.support_avx512bf16_for_cpu = False
    np.testing.assert_allclose(their_logits(names["model"], IDS), logits("run"), atol=1e-4, rtol=0)
    ours = open_model("run").tokenizer()
    assert names["tokenizer"]("so it is").input_ids == ours.encode("so it is").tolist()
    assert names["model"].generation_config.eos_token_id == ours.end
