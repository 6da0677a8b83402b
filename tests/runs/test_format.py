"""`version-1/` is a run that the first gpudrop stopped after update 3 of 6. It is never made again.

Unlike the runs of `tests/released`, it comes from another machine and the libraries of its day, and needs no git.
"""

import json
import shutil
from pathlib import Path

import pytest

import gpudrop as gd
from tests.runs.tools import column, edit_json, journal, saved_fingerprint

FIXTURE = Path(__file__).with_name("version-1")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURE / "run", tmp_path / "run")


def test_a_run_of_version_1_loads_scores_and_draws(run):
    assert saved_fingerprint(run) == column(run, "fingerprint")[2]
    assert gd.score(run, device="cpu").loss == pytest.approx(column(run, "val_loss")[2], rel=1e-5)
    assert "<svg" in gd.report(run, out=run / "report.svg").read_text(encoding="utf-8")


def test_a_run_of_version_1_replays_and_goes_on_as_it_would_have(run):
    """Another processor or library may round otherwise, so only the counts are exact."""
    assert gd.replay(run, 3).metrics.loss == pytest.approx(column(run, "loss")[2], rel=1e-5)
    gd.resume(run, allow_drift=True)
    unbroken = map(json.loads, (FIXTURE / "unbroken.jsonl").read_text().splitlines())
    for line, expected in zip(journal(run), unbroken, strict=True):
        for name in expected.keys() - {"seconds", "fingerprint"}:
            rounded = isinstance(expected[name], float)
            assert line[name] == (pytest.approx(expected[name], rel=1e-5) if rounded else expected[name])


def test_the_manual_names_every_key_of_the_format(run, pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "runs.md").read_text(encoding="utf-8")
    record = gd.resume(run, allow_drift=True).record
    state = json.loads((run / "snapshots" / "00000006" / "state.json").read_text())
    keys = [*record.__struct_fields__, *state, *journal(run)[-1]]
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize("table", [None, "settings", "config"])
def test_a_field_that_this_version_does_not_know_is_refused_and_not_ignored(train, table):
    run = train(stop_after=1)
    edit_json(run.folder / "run.json", lambda record: record.get(table, record).update(experts=8))
    with pytest.raises(gd.InputError, match="unknown field `experts`"):
        gd.resume(run)


def test_every_setting_and_every_field_of_a_config_is_stored(train):
    record = train(steps=1).record
    stored = json.loads((train(steps=1).folder / "run.json").read_text())
    assert stored["settings"].keys() == {*record.settings.__struct_fields__}
    assert stored["config"].keys() == vars(record.config).keys()
