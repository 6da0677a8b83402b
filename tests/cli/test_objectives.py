from pathlib import Path

import pytest

from gpudrop.checkpoints.folder import open_run
from gpudrop.checkpoints.journal import read_journal
from gpudrop.runs import loop
from gpudrop.runs.analysis.picture import draw
from tests.runs.objectives import settings_of
from tests.runs.tools import flags


def trained(gpudrop, kind, monkeypatch):
    """What the command said, and the titles of the report's panels that have a curve."""
    monkeypatch.setattr(loop, "report", lambda run: None)
    settings = settings_of(kind, ".")
    result = gpudrop(f"train {settings.pop('data')} {' '.join(flags(settings))} --out run --stop-after 2")
    figure = draw([(open_run("run"), read_journal(Path("run/metrics.jsonl")))])
    return result, {axes.get_title("left") for axes in figure.axes if axes.lines}


@pytest.mark.slow
def test_dpo_shows_its_figures(gpudrop, monkeypatch):
    result, panels = trained(gpudrop, "dpo", monkeypatch)
    for said in ("by DPO with beta 0.1", "  accuracy ", "  margin ", "before update 1: 0.6931, margin"):
        assert said in result.err
    assert {"Accuracy", "Margin", "Validation accuracy"} <= panels


@pytest.mark.slow
def test_grpo_shows_its_figures_and_its_answers(gpudrop, monkeypatch):
    result, panels = trained(gpudrop, "grpo", monkeypatch)
    for said in (
        "  reward ",
        "  length ",
        "  cut_short ",
        "  no_signal ",
        "  gap ",
        "Validation reward after",
    ):
        assert said in result.err
    assert {"Reward", "Length", "Cut short", "No signal", "Gap", "Validation reward"} <= panels
    assert "To go on: gpudrop resume run --reward rewards.py" in result.out
    exported = gpudrop("export run out --dtype bfloat16")
    assert (exported.status, exported.out) == (0, "out\n")
    assert "\nA GRPO run holds out only prompts" in exported.err
    assert "not measured" not in exported.err
    shown = gpudrop("replay run --step 2")
    assert (shown.status, shown.out.count("prompts.jsonl:"), shown.out.count("(cut short)")) == (0, 2, 6)


@pytest.mark.slow
def test_grpo_with_no_signal_says_so_and_shows_no_loss(gpudrop, monkeypatch):
    monkeypatch.setattr(loop, "report", lambda run: None)
    Path("same.py").write_text("def reward(completions):\n    return [1.0] * len(completions)\n")
    settings = settings_of("grpo", ".") | {"reward": "same.py"}
    result = gpudrop(f"train {settings.pop('data')} {' '.join(flags(settings))} --out run --stop-after 2")
    assert result.out.startswith("Saved run after update 2: no signal in that update")
    assert "loss none" not in result.err
    assert "In the last 2 updates, 100% of the prompts gave no signal" in result.err
