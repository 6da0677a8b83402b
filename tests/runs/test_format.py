"""`version-1/` is a run that the first gpudrop stopped after update 3 of 6. It is never made again.

Unlike the runs of `tests/released`, it comes from another machine and the libraries of its day, and needs no git.
"""

import json
import shutil
from pathlib import Path

import pytest

import gpudrop as gd
from tests.runs.tools import at, column, edit_json, journal, saved_fingerprint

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
    docs = pytestconfig.rootpath / "docs"
    manual = "".join((docs / page).read_text("utf-8") for page in ("internals/formats.md", "results.md"))
    record = gd.resume(run, allow_drift=True).record
    state = json.loads((run / "snapshots" / "00000006" / "state.json").read_text())
    keys = [*record.__struct_fields__, *record.recipe.__struct_fields__, *state, *journal(run)[-1]]
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize("table", ["", "flags", "recipe", "recipe.optimizer", "recipe.model.config"])
def test_a_field_that_this_version_does_not_know_is_refused_and_not_ignored(train, table):
    run = train(stop_after=1)
    edit_json(run.folder / "run.json", lambda record: at(record, table).update(experts=8))
    with pytest.raises(gd.InputError, match=r"(unknown field|no setting) .experts."):
        gd.resume(run)


@pytest.mark.parametrize("table", ["", "settings", "config"])
def test_so_is_one_in_a_run_of_version_1(run, table):
    edit_json(run / "run.json", lambda record: at(record, table).update(experts=8))
    with pytest.raises(gd.InputError, match=r"(unknown field|no setting) .experts."):
        gd.resume(run)


@pytest.mark.parametrize("key", ["settings", "environment", "training", "resumes"])
@pytest.mark.parametrize("value", [None, 7, [7], {}])
def test_a_damaged_run_of_version_1_is_refused_by_name(run, key, value):
    edit_json(run / "run.json", lambda record: record.update({key: value or ["x"], "config": value}))
    with pytest.raises(gd.InputError, match=r"cannot read .*run\.json"):
        gd.resume(run)


def test_other_text_is_refused_even_as_drift_though_the_run_has_no_hash_of_its_file(run):
    (run / "counting.txt").write_text("Something else altogether. " * 20)
    with pytest.raises(gd.InputError, match="the data has changed"):
        gd.resume(run, allow_drift=True)
