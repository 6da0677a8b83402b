import json

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.data.packing import windows_of
from gpudrop.runs import loop
from gpudrop.runs.job import reopen
from tests.formats.families import CONFIGS, DISTINCT, write_family
from tests.parallel.team import on_ranks, team
from tests.parallel.tools import SETTINGS, write_answers
from tests.runs.tools import column, outcome, snapshot


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr(loop, "report", lambda run: None)


@pytest.fixture
def alone(tmp_path):
    return gd.train(write_answers(tmp_path), out=tmp_path / "alone", **SETTINGS)


def train(data, **settings):
    return gd.train(data, **settings)


def resume(run, **changes):
    return gd.resume(run, **changes)


def test_the_run_has_uneven_targets_a_short_group_and_one_batch_to_validate_on(alone):
    job = reopen(alone, 0)
    assert [len(job.batches.group(step)) for step in (1, 2, 3)] == [7, 7, 2]
    assert len({job.batches.microbatch(index).count for index in job.batches.group(1)}) > 2
    assert windows_of(job.splits.validation, 16).count <= SETTINGS["batch"]
    assert len(set(column(alone, "dropout_cursor"))) == SETTINGS["steps"]


@pytest.mark.parametrize(
    ("ranks", "cut"),
    [
        (2, None),
        pytest.param(3, None, marks=pytest.mark.slow),
        pytest.param(4, None, marks=pytest.mark.thorough),
        (2, "1:2"),
    ],
)
def test_any_number_of_ranks_leave_the_journal_and_the_snapshot_of_one(alone, tmp_path, ranks, cut):
    run = team(ranks).run(train, alone.record.settings.data, out=tmp_path / "run", cut=cut, **SETTINGS)
    assert outcome(run) == outcome(alone)
    assert (snapshot(run, 5) / "state.json").read_bytes() == (snapshot(alone, 5) / "state.json").read_bytes()


@pytest.mark.slow
def test_a_run_may_change_its_ranks_at_each_resume(alone, tmp_path):
    run = team(3).run(train, alone.record.settings.data, out=tmp_path / "run", stop_after=1, **SETTINGS)
    gd.resume(run, stop_after=2)
    team(2).run(resume, run, stop_after=3, cut="0:1")
    team(4).run(resume, run, stop_after=4)
    team(2).run(resume, run, cut="none")
    assert outcome(run) == outcome(alone)
    assert gd.replay(run, 4).mismatch is None


@pytest.mark.parametrize("cut", [None, "0:2"])
def test_two_gpus_leave_the_run_of_one(tmp_path, cut):
    settings = SETTINGS | {"device": "cuda", "every": 3, "steps": 2}
    one = gd.train(write_answers(tmp_path), out=tmp_path / "one", **settings)
    two = team(2, "cuda").run(train, one.record.settings.data, out=tmp_path / "two", cut=cut, **settings)
    assert outcome(two) == outcome(one)


MOST_DISTINCT = ("qwen3", "gemma3_text", "gpt2")


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *[(family, "cpu") for family in MOST_DISTINCT],
        *[
            pytest.param(family, "cpu", marks=pytest.mark.thorough)
            for family in DISTINCT
            if family not in MOST_DISTINCT
        ],
        pytest.param("gemma3_text", "cuda", marks=pytest.mark.thorough),
        pytest.param("gpt2", "cuda", marks=pytest.mark.thorough),
    ],
)
def test_each_family_keeps_its_bits_resumed_recomputed_on_two_ranks_and_cut(family, device, tmp_path):
    np.save(data := tmp_path / "ids.npy", np.arange(400, dtype=np.uint16) ** 2 % 37)
    settings = {"model": write_family(tmp_path / "base", family), "device": device, "context": 12, "batch": 2}
    settings |= {"every": 2, "steps": 3, "dropout": 0.1}
    unbroken = gd.train(data, out=tmp_path / "unbroken", **settings)
    run = gd.train(data, out=tmp_path / "stopped", stop_after=1, recompute="cheap", **settings)
    assert outcome(gd.resume(run, recompute="block")) == outcome(unbroken)
    cuts = ["none"] if family == "gemma4_text" else ["none", "1:2"]  # test_gemma4.py has its refusal of a cut
    for cut in cuts:
        assert outcome(
            team(2, device).run(train, data, out=tmp_path / cut[0], cut=cut, **settings)
        ) == outcome(unbroken)
    exported = json.loads((gd.export(run, tmp_path / "out") / "config.json").read_text())
    assert exported["model_type"] == CONFIGS[family]["model_type"]


def test_the_ranks_never_choose_the_batch_or_the_lanes():
    asked = {"model": "laptop", "tokens_per_update": 32768, "memory": "1.5GB"}
    plans = [gd.plan(ranks=ranks, **asked) for ranks in (1, 4)]
    assert len({(plan.batch, plan.every, plan.lanes, plan.fits) for plan in plans}) == 1
    assert 1 < plans[0].batch < 64


@pytest.mark.parametrize("ranks", [3])
@on_ranks
def test_a_cut_needs_two_ranks_and_blocks_that_exist(ranks, tmp_path):
    with pytest.raises(gd.InputError, match="--cut takes two processes, not 3"):
        gd.train(out=tmp_path / "run", cut="0:1")
    with pytest.raises(gd.InputError, match="reaches block 4, but the model's are 0 to 3"):
        gd.plan(cut="2:5", ranks=2)
    with pytest.raises(gd.InputError, match="such as 4:8"):
        gd.plan(cut="2:2", ranks=2)
    assert not (tmp_path / "run").exists()
