import json
import os
import re
import subprocess
import sys

import pytest

from gpudrop.backend.cuda import compiler
from gpudrop.backend.select import select
from gpudrop.backend.table import TABLE
from profiling import benchmark, fine_tune, gpu_check, graphs
from profiling.gpu_check import FAILED, NOT_RUN, PASSED, Runner
from profiling.workload import WORKLOADS
from tests import emulator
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
        **dict.fromkeys(gpu_check.STEPS, PASSED),
        "sanitizer": NOT_RUN,
    }
    job = report["steps"]["fine_tune"]["result"]
    assert (job["dtype"], job["answer"], job["recompute"]) == ("bfloat16", fine_tune.ANSWER, 1)
    assert job["losses"][-1] < job["losses"][0]
    modelled = [
        line for line in done.stdout.splitlines() if "modelled for the NVIDIA GeForce RTX 4060" in line
    ]
    assert [line.partition(":")[0] for line in modelled] == [
        *("toy, LoRA", "toy, QLoRA", "toy, int8"),
        "toy",
        *("toy, full", "toy, QLoRA"),
    ]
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


def test_a_step_that_hangs_is_stopped_with_its_children_and_leaves_the_next_its_time(tmp_path, monkeypatch):
    hangs = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import time; time.sleep(3600)'])"
    monkeypatch.setitem(gpu_check.LIMITS, gpu_check.updates, 0.5)
    runner = Scripted(hangs, printing({"rows": []}), patience=2)
    steps = gpu_check.check(runner, tmp_path / "out.json", [gpu_check.updates, gpu_check.benchmarks])["steps"]
    assert (steps["updates"]["status"], steps["benchmarks"]["status"]) == (FAILED, PASSED)
    assert steps["updates"]["note"].startswith("stopped at its limit")


def test_the_commands_of_a_step_share_its_limit():
    runner = Scripted("import time; time.sleep(3600)", "pass")
    runner.allow(0.5)
    runner.run(runner.python())
    assert runner.run(runner.python()) == {"status": FAILED, "note": "no time was left"}


def test_the_main_job_and_the_ratios_come_first_and_fit_ten_minutes():
    first = list(gpu_check.LIMITS)[:5]
    assert {gpu_check.doctor, gpu_check.fine_tune, gpu_check.adapters, gpu_check.updates} <= set(first)
    assert sum(gpu_check.LIMITS[step] for step in first) < 600


def test_the_manual_has_each_step_with_its_limit():
    manual = (gpu_check.ROOT / "docs/internals/cards.md").read_text("utf-8")
    listed = re.findall(r"^\| `(\w+)` \|.*\| (\d+) s \|$", manual, re.MULTILINE)
    assert listed == [(step.__name__, str(limit)) for step, limit in gpu_check.LIMITS.items() if limit]


def test_a_flag_chooses_the_steps_and_their_order(tmp_path):
    with pytest.raises(SystemExit) as end:
        gpu_check.main(
            ["--emulated", "--out", str(tmp_path / "out.json"), "--steps", "sanitizer", "packages"]
        )
    assert not end.value.code
    assert list(json.loads((tmp_path / "out.json").read_text())["steps"]) == ["sanitizer", "packages"]


@pytest.mark.parametrize("flag", ["--steps=nonesuch", "--patience=0", "--patience=nan"])
def test_a_bad_flag_is_refused_before_any_step(flag, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main(["--out", str(tmp_path / "out.json"), flag])
    assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out.json").exists()


@pytest.mark.slow
def test_a_real_card_is_given_the_tests_of_offload():
    options = gpu_check.pytest_options(gpu_check.ON_THE_CARD)
    command = [sys.executable, "-m", "pytest", "--collect-only", *options, "tests/offload"]
    chosen = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True, check=True).stdout
    assert "test_offload_leaves_the_bits_of_qlora" in chosen
    assert "test_a_loop_written_by_hand_keeps_its_bits" in chosen


@pytest.mark.emulated
def test_the_measure_of_graphs_finds_what_the_card_takes_for_them():
    with emulator.graph_memory(2**14), emulator.skipping_kernels():
        found = graphs.measure(WORKLOADS["toy"], select("cuda"))
    assert found["card_bytes"] == found["kernels"] * 2**14 > 0


@pytest.mark.parametrize(("kilobytes", "status"), [(16, PASSED), (17, FAILED)])
def test_graphs_that_take_more_than_their_bound_supposes_fail(kilobytes, status):
    found = {"kernels": 1000, "card_bytes": 1000 * kilobytes * 2**10, "host_bytes": 0, "taken_for": 2**14}
    step = gpu_check.graphs(Scripted(printing(found)))
    assert step["status"] == status
    assert step["note"].startswith(f"each of 1,000 kernels takes {kilobytes}.0 KB of the card")


TUNED = ["dequantize<bf16>", *(f"{name}<bf16, 64, 64, 64, 64, 1>" for name in fine_tune.PASSES)]


@pytest.mark.parametrize(
    ("launched", "cause"),
    [
        ([*TUNED, "attention<bf16, 1>"], "fell back on the plain attention"),
        (TUNED[1:], "never launched dequantize"),
        (TUNED[:-1], "never launched flash_backward_keys"),
        ([name.replace("bf16", "f16") for name in TUNED], "in bf16"),
        ([name.replace("1>", "0>") for name in TUNED], "with no dropout"),
    ],
)
def test_a_fine_tune_on_other_kernels_than_the_tuned_ones_fails(launched, cause):
    fine_tune.check_kernels(TUNED, "bf16", 86)
    with pytest.raises(SystemExit, match=cause):
        fine_tune.check_kernels(launched, "bf16", 86)


@pytest.mark.parametrize(
    ("first", "second", "note"),
    [
        ({"straight": ["a", "b"]}, {"straight": ["a", "c"]}, "different numbers when straight in process 2"),
        (
            {"straight": ["a", "b"], "restored": ["a", "c"]},
            {},
            "different numbers when restored in process 1",
        ),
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
