import json
import subprocess
import sys

import pytest

from gpudrop.backend.table import TABLE
from profiling import benchmark, gpu_check
from profiling.gpu_check import FAILED, NOT_RUN, PASSED, Runner


class Scripted(Runner):
    """Runs a line of Python in place of each module."""

    def __init__(self, *scripts, **options):
        super().__init__(emulated=False, **options)
        self.scripts = iter(scripts)

    def python(self, *_):
        return [sys.executable, "-c", next(self.scripts)]


def printing(result):
    return f"print({json.dumps(result)!r})"


@pytest.mark.emulated
def test_the_whole_check_runs_on_the_emulator_and_says_so(tmp_path):
    command = [sys.executable, gpu_check.__file__, "--emulated"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    assert done.returncode == 0, report
    assert {name: step["status"] for name, step in report["steps"].items()} == {
        **dict.fromkeys(["doctor", "fingerprints", "benchmarks", "cuda_tests", "updates"], PASSED),
        "sanitizer": NOT_RUN,
    }
    figures = report["steps"]["benchmarks"]["result"]
    assert report["emulated"]
    assert figures["emulated"]
    timed = {row["name"].partition("(")[0] for row in figures["rows"]}
    assert timed == TABLE.keys() - benchmark.UNTIMED | {"copy"}
    assert done.stdout.startswith("EMULATED")
    assert done.stdout.count("(emulated)\n") == len(figures["rows"]) + len(
        report["steps"]["updates"]["result"]["rows"]
    )


def test_a_failure_is_recorded_and_the_later_steps_still_run(tmp_path):
    runner = Scripted("import no_such_package", printing({"rows": []}))
    gpu_check.check(runner, tmp_path / "out.json", [gpu_check.doctor, gpu_check.benchmarks])
    steps = json.loads((tmp_path / "out.json").read_text())["steps"]
    assert (steps["doctor"]["status"], steps["benchmarks"]["status"]) == (FAILED, PASSED)
    assert "no_such_package" in steps["doctor"]["output"]


def test_a_step_that_hangs_is_stopped_with_its_children_and_the_budget_holds():
    hangs = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import time; time.sleep(3600)'])"
    runner = Scripted(hangs, "pass", budget=1)
    assert gpu_check.benchmarks(runner)["note"].startswith("stopped after")
    assert gpu_check.benchmarks(runner) == {"status": FAILED, "note": "no time was left"}


@pytest.mark.parametrize(
    ("first", "second", "note"),
    [
        ({"straight": ["a", "b"]}, {"straight": ["a", "c"]}, "other bits when straight in process 2"),
        ({"straight": ["a", "b"], "restored": ["a", "c"]}, {}, "other bits when restored in process 1"),
        ({"straight": ["a", "a"]}, {"straight": ["a", "a"]}, "the weights never changed"),
    ],
)
def test_fingerprints_that_differ_or_never_move_fail(first, second, note):
    agreeing = {"straight": ["x", "y"]}
    step = gpu_check.fingerprints(
        Scripted(*(printing({"trainer": agreeing, "run": ways}) for ways in (first, second)))
    )
    assert (step["status"], step["note"]) == (FAILED, note)


@pytest.mark.emulated
def test_the_emulator_never_passes_for_a_real_card():
    step = gpu_check.cuda_tests(Runner(emulated=False))
    assert (step["status"], step["note"]) == (FAILED, "the tests find no real GPU")


def test_each_tool_of_the_sanitizer_runs_and_a_finding_fails(tmp_path, monkeypatch):
    program = tmp_path / "compute-sanitizer"
    program.write_text('#!/bin/sh\necho "$@"\n[ "$2" != synccheck ]\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    step = gpu_check.sanitizer(Runner(emulated=False))
    assert (step["status"], step["note"]) == (FAILED, "synccheck: exit status 1")
    assert step["result"]["racecheck"]["output"].endswith("gpudrop doctor\n")
