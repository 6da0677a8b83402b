"""`version-3/` has a run of each kind that gpudrop 0.3.0 added, stopped after update 3. They are never made again.

As those of version 2, they have moved with their data, and name their bases on the Hub: `bases/NAME` is `owner/NAME`.
`saved/` has a model file and an adapter, and `seen.json` the losses that 0.3.0 found on `unseen.txt`.
Where the machine and the arithmetic are those of their day, they are held to their bits.
"""

import json
import shutil
from pathlib import Path

import pytest

from gpudrop.checkpoints.folder import open_run
from tests.formats.hub import local_hub
from tests.runs.tools import column, journal

FIXTURE = Path(__file__).with_name("version-3")
KINDS = ("dpo", "gemma4", "grpo", "int8", "lfm", "long-rows", "mixed", "own-objective", "qwen3.5", "watched")
SAVED = {"adapter": "int8", "model": "lfm"}  # with the run of each
USE_EACH = """
import json, sys, gpudrop as gd
from pathlib import Path
from matplotlib.figure import Figure
Figure.savefig = lambda *_, **__: None

def opened(model):
    frozen = "embedding" if str(model).endswith(("lfm/run", "model")) else ()
    return {
        "fingerprint": gd.fingerprint(gd.load(model, device="cpu", freeze=frozen).parameters()),
        "unseen": gd.score(model, "unseen.txt", device="cpu").loss,
    }

found = {saved.name: opened(saved) for saved in Path("saved").iterdir()}
for kind in sys.argv[1:]:
    run = f"{kind}/run"
    objective = "objective.py" if kind == "own-objective" else None
    found[kind] = opened(run) | {
        "replayed": gd.replay(run, 3, objective=objective).metrics.line(),
        "exported": gd.score(gd.export(run, f"{kind}/export"), "unseen.txt", device="cpu").loss,
    }
    gd.resume(run, allow_drift=True, objective=objective, reward="rewards.py" if kind == "grpo" else None)
print(json.dumps(found))
"""


def hub_of(folder):
    bases = {
        base.name: {file.name: file.read_bytes() for file in base.iterdir()}
        for base in (folder / "bases").iterdir()
    }
    return local_hub({}, folder, others=bases)


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """The folder after each run was loaded, scored, replayed, exported and resumed, and what that gave."""
    folder = shutil.copytree(FIXTURE, tmp_path_factory.mktemp("stored") / "runs")
    with hub_of(folder) as python:
        return folder, json.loads(python(USE_EACH, *KINDS))


def seen(name):
    return json.loads((FIXTURE / "seen.json").read_bytes())[name]


def rounding(kind):
    """In int8, the least change of an input may move a code."""
    return {"rel": 1e-2 if kind == "int8" else 1e-3, "abs": 1e-4}


def assert_agrees(line, expected, kind):
    """A later journal may have more keys."""
    names = expected.keys() - {"seconds", "fingerprint"}
    floats = {name for name in names if isinstance(expected[name], float)}
    rounded = {name: pytest.approx(expected[name], **rounding(kind)) for name in floats}
    assert {name: line[name] for name in names} == {name: expected[name] for name in names} | rounded


def test_every_stored_run_is_tried():
    assert sorted(path.parent.name for path in FIXTURE.glob("*/run")) == [*KINDS]


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_of_version_3_opens_whole_replays_and_exports(used, kind):
    found, last = used[1][kind], journal(FIXTURE / kind / "run")[-1]
    assert found["fingerprint"] == last["fingerprint"]
    assert_agrees(found["replayed"], {name: last[name] for name in last if not name.startswith("val_")}, kind)
    assert [found["unseen"], found["exported"]] == pytest.approx([seen(kind)] * 2, **rounding(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_it_goes_on_as_it_would_have(used, kind):
    run = used[0] / kind / "run"
    unbroken = [json.loads(line) for line in (FIXTURE / kind / "unbroken.jsonl").read_bytes().splitlines()]
    for line, expected in zip(journal(run), unbroken, strict=True):
        assert_agrees(line, expected, kind)
    if not open_run(run).record.resumes[-1].drift:
        assert column(run, "fingerprint") == [line["fingerprint"] for line in unbroken]


@pytest.mark.parametrize(("name", "kind"), SAVED.items())
def test_a_model_file_of_version_3_has_its_run_s_model(used, name, kind):
    assert used[1][name] == {
        "fingerprint": column(FIXTURE / kind / "run", "fingerprint")[-1],
        "unseen": pytest.approx(seen(kind), **rounding(kind)),
    }
