"""A folder's model card. `test_adapters_out.py` runs its lines."""

import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import gpudrop as gd
from gpudrop.runs import loop
from tests.data.tools import jsonl, write
from tests.formats.hub import COMMIT, local_hub
from tests.formats.tools import write_base
from tests.runs.objectives import settings_of
from tests.runs.tools import journal
from tests.support import EXAMPLES

FROM_THE_HUB = """
import sys, gpudrop as gd, gpudrop.runs.loop as loop
loop.report = lambda run: None
data, out = sys.argv[1:]
run = gd.train(data, model="owner/open", out=f"{out}/run", lora=2, steps=1, context=16, val_fraction=0, device="cpu")
for format in ("peft", "transformers"):
    gd.export(run, f"{out}/{format}", format=format)
"""


@pytest.fixture
def private(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "report", lambda run: None)
    (tmp_path / "secret-client").mkdir()
    return tmp_path / "secret-client"


def records(folder):
    return write(folder / "secret.jsonl", jsonl({"secret_field": f"the secret {n}"} for n in range(20)))


def card_of(model, out, **flags):
    """Its text, and the rows of its tables."""
    text = (gd.export(model, out, **flags) / "README.md").read_text()
    assert "secret" not in text
    return text, dict(re.findall(r"^\| (.*) \| (.*) \|$", text, re.MULTILINE))


def test_it_has_the_figures_of_the_snapshot_and_nothing_private(private):
    write_base(private / "secret-base")
    settings = {"lora": 2, "lora_alpha": 6, "lr": 0.01, "steps": 3, "eval_every": 1, "save_every": 1}
    settings |= {"text_field": "secret_field", "val_fraction": 0.2, "context": 16, "device": "cpu"}
    run = gd.train(records(private), model=private / "secret-base", out=private / "secret-run", **settings)
    lines = journal(run)
    for format in ("peft", "transformers"):
        text, rows = card_of(run.folder / "snapshots/00000002", private / format, format=format)
        assert (ModelCard(text).data.library_name, ModelCard(text).data.base_model) == (format, None)
        assert "using next-token loss, with LoRA." in text
        assert (rows["LoRA"], rows["Updates"]) == ("rank 2, alpha 6, dropout 0", "2 of 3")
        assert rows["Validation loss"] == f"{lines[1]['val_loss']:.4f}"
        assert rows["Validation loss before training"] == f"{lines[0]['val_loss_before']:.4f}"
    write(run.folder / "metrics.jsonl", "damaged\n\n")
    assert "Updates" not in card_of(run, private / "later")[1]


@pytest.mark.parametrize(
    ("kind", "setting", "figure"), [("dpo", "Beta", "margin"), ("grpo", "Generations", "reward")]
)
def test_it_names_the_method_with_its_settings_and_figures(private, kind, setting, figure):
    run = gd.train(**settings_of(kind, private) | {"steps": 1, "out": private / "run"})
    text, rows = card_of(run, private / "out")
    assert (f"using {kind.upper()}," in text, kind in ModelCard(text).data.tags) == (True, True)
    assert rows[setting] == str(getattr(run.record.recipe.objective, setting.lower()))
    assert rows[f"{figure.capitalize()} of the last update"] == f"{journal(run)[0][figure]:.4f}"


def test_an_objective_of_ones_own_goes_unnamed(private):
    code = write(private / "secret.py", (EXAMPLES / "own_objective.py").read_text())
    settings = {"model": "bridge", "steps": 1, "text_field": "secret_field", "device": "cpu"}
    run = gd.train(records(private), objective=code, out=private / "run", **settings)
    assert "using a custom objective, from random weights." in card_of(run, private / "out")[0]


@pytest.mark.slow
def test_a_base_from_the_hub_is_named_as_the_hub_wants(tmp_path):
    write_base(tmp_path / "base")
    with local_hub(
        {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()}, tmp_path
    ) as python:
        python(FROM_THE_HUB, str(write(tmp_path / "a.txt", "the then " * 40)), str(tmp_path))
    adapter, merged = (ModelCard.load(Path(tmp_path, name, "README.md")) for name in ("peft", "transformers"))
    assert adapter.data.base_model == merged.data.base_model == "owner/open"
    assert "name = 'owner/open'" in adapter.text
    assert f"revision='{COMMIT}'" in adapter.text
