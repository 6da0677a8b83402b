"""A sample of the power cuts, and that the simulation sees what it should."""

import os
import random
import re
from pathlib import Path

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.base import disk
from tests.runs import power_cuts
from tests.runs.recording import Recording

pytestmark = pytest.mark.posix("they sync folders")

PACKAGE = Path(gd.__file__).parent


def lines_with(pattern):
    return {
        f"{file.relative_to(PACKAGE).as_posix()}:{number}"
        for file in PACKAGE.rglob("*.py")
        for number, line in enumerate(file.read_text("utf-8").splitlines(), 1)
        if re.search(pattern, line)
    }


@pytest.mark.parametrize(
    "table", [power_cuts.basic_jobs, pytest.param(power_cuts.further_jobs, marks=pytest.mark.slow)]
)
def test_no_cut_loses_what_was_saved_or_blocks_a_retry(tmp_path, table):
    with power_cuts.recorded(tmp_path, table) as trials:
        for trial in trials:
            made, _ = power_cuts.survive([trial], 16)
            assert made.total() == 16
            for left in trial.recording.torn_cuts():
                trial.check(len(trial.recording.calls), left)


def test_removing_any_one_sync_loses_something(tmp_path):
    with power_cuts.recorded(tmp_path, power_cuts.basic_jobs) as trials:
        sites = power_cuts.sync_sites(trials)
        assert lines_with(r"(?<!def )\bf?sync\(") - {line for site in sites for line in site} == set()
        assert [site for site in sites if power_cuts.loss_without(trials, site) is None] == []


@pytest.mark.slow
def test_the_syncs_of_dpo_and_grpo_are_needed_but_for_those_of_the_run_s_own_folder(tmp_path):
    """The next snapshot makes the names of the reference and of `samples` last, and nothing needs them before."""
    with power_cuts.recorded(tmp_path, power_cuts.further_jobs) as trials:
        trials = [trial for trial in trials if trial.name in ("DPO run", "GRPO run")]
        sites = [site for site in power_cuts.sync_sites(trials) if re.search("dpo|rollouts", site[0])]
        needed = [site[0].partition(":")[0] for site in sites if power_cuts.loss_without(trials, site)]
        assert needed == ["runs/rollouts.py", "runs/rollouts.py", "training/dpo.py"]
        assert len(sites) == len(needed) + 2


def test_only_the_disk_module_renames_syncs_or_makes_partial_names():
    found = lines_with(r"\bfsync\b|\bfdatasync\b|\.rename\(|os\.replace\(|shutil\.move\(|\.partial[\"']")
    assert {line.partition(":")[0] for line in found} == {"base/disk.py"}


def test_a_write_that_goes_round_the_disk_module_is_seen_and_can_be_lost(tmp_path):
    def work(report):
        disk.write_whole(tmp_path / "ours", b"synced")
        np.arange(1000, dtype=np.uint8).tofile(tmp_path / "draft")  # in C
        os.rename(tmp_path / "draft", tmp_path / "theirs")

    recording = Recording(tmp_path, work)
    chance = random.Random(0)
    cuts = [recording.random_cut(len(recording.calls), chance) for _ in range(100)]
    assert {cut[Path("ours")] for cut in cuts} == {b"synced"}
    whole, left = (tmp_path / "theirs").read_bytes(), {cut.get(Path("theirs")) for cut in cuts}
    assert left > {None, b"", whole}
    assert any(Path("draft") in cut for cut in cuts)
