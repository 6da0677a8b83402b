import json
import os
import subprocess
import sys

import pytest

from gpudrop.backend.cuda import compiler
from gpudrop.backend.table import TABLE
from profiling import benchmark, gpu_check
from profiling.gpu_check import FAILED, NOT_RUN, PASSED, Runner
from tests.backend.cuda.forms import launches

HIDING = """
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = classmethod(lambda _, name, *rest: None if name in {} else find(name, *rest))
"""


class Scripted(Runner):
    """Runs a line of Python in place of each module."""

    def __init__(self, *scripts, **options):
        super().__init__(emulated=False, **options)
        self.scripts = iter(scripts)

    def python(self, *_):
        return [sys.executable, "-c", next(self.scripts)]


def printing(result):
    return f"print({json.dumps(result)!r})"


@pytest.mark.slow
@pytest.mark.emulated
def test_the_whole_check_passes_on_one_emulated_card_with_no_optional_package_and_says_so(tmp_path):
    hidden = ["elftools", "hypothesis", "mpi4py", "pyarrow", "tensorboard", "torch", "transformers", "xdist"]
    (tmp_path / "sitecustomize.py").write_text(HIDING.format(hidden))
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, gpu_check.__file__, "--emulated"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    assert done.returncode == 0, report
    assert {name: step["status"] for name, step in report["steps"].items()} == {
        **dict.fromkeys(
            [
                "packages",
                "doctor",
                "fingerprints",
                "offload",
                "benchmarks",
                "cuda_tests",
                "updates",
                "adapters",
            ],
            PASSED,
        ),
        "sanitizer": NOT_RUN,
    }
    figures = report["steps"]["benchmarks"]["result"]
    assert report["emulated"]
    assert figures["emulated"]
    timed = {row["name"].partition("(")[0] for row in figures["rows"]}
    assert timed == TABLE.keys() - benchmark.UNTIMED | {"copy"}
    assert done.stdout.startswith("EMULATED")
    not_run = "\n".join(line for line in done.stdout.splitlines() if NOT_RUN in line)
    assert all(need in not_run for need in ("two GPUs", "hypothesis", "pyarrow", "tensorboard", "PyTorch"))
    assert done.stdout.count("(emulated)\n") == sum(
        len(report["steps"][step]["result"]["rows"])
        for step in ("offload", "benchmarks", "updates", "adapters")
    )


def test_a_failure_is_recorded_and_the_later_steps_still_run(tmp_path):
    runner = Scripted("import no_such_package", printing({"rows": []}))
    gpu_check.check(runner, tmp_path / "out.json", [gpu_check.doctor, gpu_check.benchmarks])
    steps = json.loads((tmp_path / "out.json").read_text())["steps"]
    assert (steps["doctor"]["status"], steps["benchmarks"]["status"]) == (FAILED, PASSED)
    assert "no_such_package" in steps["doctor"]["note"]


def test_every_missing_package_is_named(monkeypatch):
    for name in ("msgspec", "cupy"):
        monkeypatch.setitem(sys.modules, name, None)
    step = gpu_check.packages(None)
    assert (step["status"], step["note"]) == (FAILED, "cannot import msgspec, cupy; see docs/gpu.md")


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


@pytest.fixture
def sanitized(tmp_path, monkeypatch):
    def run(script):
        program = tmp_path / "compute-sanitizer"
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        return gpu_check.sanitizer(Runner(emulated=False))

    return run


@pytest.mark.parametrize(
    ("script", "status", "note"),
    [
        ("echo 36 match NumPy", PASSED, "memcheck; synccheck; racecheck"),
        ('echo 36 match NumPy; [ "$2" != synccheck ]', FAILED, "synccheck: exit status 1"),
        ("echo ERROR SUMMARY: 0 errors", FAILED, "memcheck: it ended without running the kernels"),
        (
            "echo Error: Device not supported. Please refer; exit 1",
            NOT_RUN,
            "memcheck: it refuses this device",
        ),
        ("echo Error: Failed to initialize WDDM debugger interface; exit 1", NOT_RUN, "memcheck: it refuses"),
    ],
)
def test_a_finding_of_the_sanitizer_fails_and_its_refusal_is_not_run(script, status, note, sanitized):
    step = sanitized(script)
    assert step["status"] == status
    assert step["note"].startswith(note)


def test_the_sanitizer_is_given_each_of_our_kernels_and_no_other(sanitized):
    command = sanitized("true")["result"]["racecheck"]["command"]
    filters = [word.removeprefix("kns=") for word in command if word.startswith("kns=")]
    forms = {kernel.name.partition("<")[0]: kernel for kernel in launches(86)}
    symbols = [compiler.build(kernel, 86).compiled.symbol for kernel in forms.values()]
    assert command[-2:] == ["gpudrop", "doctor"]
    assert sorted(part for symbol in symbols for part in filters if symbol.startswith(part)) == filters
    assert len(filters) == len(symbols)
