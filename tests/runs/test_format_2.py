"""`version-2/` has a run of each kind that gpudrop 0.2.0 added, stopped part of the way. They are never made again.

Unlike the runs of `tests/released`, they come from another machine and the libraries of their day, have moved with
their data, and name a base on the Hub: `base` is its `owner/open`. The rounding may differ, so only counts are exact.
"""

import json
import shutil
from pathlib import Path

import pytest

import gpudrop as gd
from gpudrop.checkpoints.folder import open_run
from tests.formats.hub import local_hub
from tests.runs.tools import at, column, edit_json, journal

FIXTURE = Path(__file__).with_name("version-2")
KINDS = ("branch", "fine-tune", "muon", "options", "own-code", "qlora")
USE_EACH = """
import json, sys, gpudrop as gd
from matplotlib.figure import Figure
from gpudrop.data.tokenize.documents import Examples
Figure.savefig = lambda *_, **__: None
# The base's prompt ends in a space, which 0.2.0 joined to the answer. With its rows, all else must be as it was.
Examples._as_prompted = lambda self, rendered, ids, ends: (ids, ends)
found = {}
for kind in sys.argv[1:]:
    run, last = f"{kind}/run", 4 if kind == "branch" else 3
    code, frozen = ("own.py", "embedding") if kind == "own-code" else (None, ())
    found[kind] = {
        "fingerprint": gd.fingerprint(gd.load(run, device="cpu", code=code, freeze=frozen).parameters()),
        "val_loss": gd.score(f"{run}@best", device="cpu", code=code).loss,
        "loss": gd.replay(run, last, code=code).metrics.loss,
    }
    gd.resume(run, allow_drift=True, code=code)
print(json.dumps(found))
"""
RESUME_AS_IT_IS = """
import gpudrop as gd
from matplotlib.figure import Figure
Figure.savefig = lambda *_, **__: None
gd.resume("fine-tune/run", allow_drift=True)
"""


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """The folder after each run was loaded, scored, replayed and resumed, and what that gave."""
    folder = shutil.copytree(FIXTURE, tmp_path_factory.mktemp("stored") / "runs")
    with local_hub({file.name: file.read_bytes() for file in (FIXTURE / "base").iterdir()}, folder) as python:
        return folder, json.loads(python(USE_EACH, *KINDS))


def test_every_stored_run_is_tried():
    assert sorted(path.parent.name for path in FIXTURE.glob("*/run")) == [*KINDS]


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_of_version_2_loads_scores_replays_and_goes_on_as_it_would_have(used, kind):
    (folder, found), stored = used, FIXTURE / kind / "run"
    losses = [*column(stored, "val_loss"), journal(stored)[0].get("val_loss_before")]
    assert found[kind] == {
        "fingerprint": column(stored, "fingerprint")[-1],
        "val_loss": pytest.approx(min(filter(None, losses)), rel=1e-5),
        "loss": pytest.approx(column(stored, "loss")[-1], rel=1e-5),
    }
    unbroken = map(json.loads, (FIXTURE / kind / "unbroken.jsonl").read_text().splitlines())
    for line, expected in zip(journal(folder / kind / "run"), unbroken, strict=True):
        for name in expected.keys() - {"seconds", "fingerprint"}:
            rounded = isinstance(expected[name], float)
            assert line[name] == (pytest.approx(expected[name], rel=1e-4) if rounded else expected[name])


def test_a_run_whose_prompts_are_now_split_otherwise_goes_on_as_drift(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "runs")
    with local_hub({file.name: file.read_bytes() for file in (FIXTURE / "base").iterdir()}, folder) as python:
        python(RESUME_AS_IT_IS)
    record = open_run(folder / "fine-tune/run").record
    assert record.resumes[-1].environment["data"] != record.environment["data"]
    assert record.recipe.data.ignore == ["dropped"]
    assert len(journal(folder / "fine-tune/run")) == record.recipe.schedule.steps


@pytest.mark.parametrize(
    ("kind", "place", "change", "message"),
    [
        ("muon", "settings", {"lr": 0.5}, "--lr was .* and is now 0.5"),
        ("muon", "settings", {"momentum": 0.5}, "--momentum was .* and is now 0.5"),
        (
            "fine-tune",
            "settings",
            {"optimizer": "muon", "momentum": 0.5},
            "--optimizer was adamw and is now muon",
        ),
        ("fine-tune", "base", {"identity": "other"}, "the first weights' hash was .* and is now other"),
        ("fine-tune", "tokenizer", {"identity": "other"}, "the tokenizer's hash was .* and is now other"),
        ("options", "config", {"logit_cap": 77.0}, "the model's logit_cap was .* and is now 77"),
        ("options", "training", {"tokens": 5}, "the training data's tokens was .* and is now 5"),
        ("own-code", "code", {"hash": "other"}, "the code's hash was .* and is now other"),
        ("qlora", "adaptation.adapter", {"alpha": 77.0}, "--lora-alpha was .* and is now 77"),
        ("qlora", "adaptation", {"quantization": None}, "the adapter's quantization"),
        ("branch", "parent.start", {"window": 77}, "the parent's start.window was .* and is now 77"),
    ],
)
def test_an_edit_to_a_run_of_version_2_is_refused(tmp_path, kind, place, change, message):
    run = shutil.copytree(FIXTURE / kind / "run", tmp_path / "run")
    edit_json(run / "run.json", lambda record: at(record, place).update(change))
    with pytest.raises(gd.InputError, match=f"has changed since the run began: .*{message}"):
        gd.resume(run, allow_drift=True)
