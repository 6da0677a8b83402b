"""The tests of stored runs must be able to fail: each fault is planted in a clone that has today's files."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.released import history
from tests.released.tools import commit_all

pytestmark = [pytest.mark.released, pytest.mark.thorough]

# Changes as small as one of rounding.
MOVED_BITS = {
    "cpu": ("gpudrop", "slope /= spare", "slope *= 1 / spare"),
    "cuda": (
        "kernels",
        "up[i] *= f.sigmoid(gate[i]) * gate[i]",
        "up[i] *= f.sigmoid(gate[i]) * gate[i] * 1.00001f",
    ),
}
BROKEN_MIGRATIONS = {
    "from 1": ('"schedule": "cosine",', '"schedule": "linear",', "test_a_run_resumes and 0.1.0-cpu-text"),
    "from 2": ('["held_out"] = "tail"', '["held_out"] = "files"', "test_a_run_resumes and 0.2.0-cpu-text"),
    "of a snapshot": (
        '"steps": optimizer["steps"], "powers": optimizer["powers"]',
        '"steps": 0, "powers": [1, 1]',
        "test_a_run_resumes and 0.2.0-cpu-text",
    ),
    "of a model file": (
        "header = decode(stored, _Header)",
        'header = decode(stored | {"config": stored["config"] | {"rope_base": 2e4}}, _Header)',
        "test_a_model_file and 0.1.0-cpu-text",
    ),
}


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    history.git("clone", "--quiet", "--shared", str(history.ROOT), str(folder))
    for name in ("gpudrop", "kernels", "tests"):
        shutil.rmtree(folder / name)
        shutil.copytree(history.ROOT / name, folder / name)
    return folder


def plant(folder, right, wrong):
    sources = [path for path in folder.rglob("*") if path.suffix in (".py", ".cu")]
    [path] = [path for path in sources if right in path.read_text("utf-8")]
    path.write_text(path.read_text("utf-8").replace(right, wrong), "utf-8")


def raise_revision(clone, backend):
    now = history.revisions(None)
    plant(clone / "gpudrop", json.dumps(now), json.dumps(now | {backend: now[backend] + 1}))


def stored_runs(clone, selection):
    """The exit status and the output of the selected tests."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "released", "-k", selection]
    ended = subprocess.run(
        [*command, "--basetemp", clone.with_name("temporary"), "tests/released/test_stored_runs.py"],
        cwd=clone,
        env=os.environ | {"PYTHONPATH": str(clone)},
        capture_output=True,
        text=True,
    )
    return ended.returncode, ended.stdout + ended.stderr


@pytest.mark.parametrize("name", BROKEN_MIGRATIONS)
def test_a_broken_migration_is_caught(clone, name):
    right, wrong, selection = BROKEN_MIGRATIONS[name]
    plant(clone / "gpudrop", right, wrong)
    status, output = stored_runs(clone, selection)
    assert status == pytest.ExitCode.TESTS_FAILED, output
    assert re.search(r"\b1 failed, \d+ deselected", output), output


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.emulated)])
def test_a_moved_bit_is_caught_until_the_revision_rises_and_again_after_that_commit(clone, backend):
    folder, right, wrong = MOVED_BITS[backend]
    selection = f"test_a_run_resumes and {backend}-text"
    plant(clone / folder, right, wrong)
    status, output = stored_runs(clone, selection)
    assert status == pytest.ExitCode.TESTS_FAILED, output
    assert "AssertionError: fingerprint of update 4: a bit has moved" in output

    raise_revision(clone, backend)
    status, output = stored_runs(clone, selection)
    assert status == pytest.ExitCode.OK, output

    commit_all(clone)
    status, output = stored_runs(clone, selection)
    assert status == pytest.ExitCode.OK, output

    plant(clone / folder, wrong, right)
    status, output = stored_runs(clone, selection)
    assert status == pytest.ExitCode.TESTS_FAILED, output
    assert f"[raised-{backend}-text]" in output
    assert "AssertionError: fingerprint of update 4: a bit has moved" in output
