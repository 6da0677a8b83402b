"""The NVTX ranges as a profiler receives them, and the script that starts one."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from gpudrop.backend.table import TABLE
from profiling import trace
from profiling.workload import WARM_UP, WORKLOADS

ROOT = Path(trace.__file__).parents[1]
STEP = "update/microbatch"
# The planner's dry updates have ranges too, so the real loop gets one around it.
RUN = """
import sys, nvtx, gpudrop as gd

class Bracket(gd.Callback):
    def on_start(self, run, step): nvtx.push_range("loop", domain="gpudrop")
    def on_end(self): nvtx.pop_range(domain="gpudrop")

settings = dict(model="bridge", tokenizer="bytes", device="cpu", batch=1, steps=3, every=3, dropout=0.1)
settings["eval_every"] = 3
gd.train(sys.argv[1], out=sys.argv[2], callbacks=[Bracket()], **settings)
"""


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    library, source = (
        tmp_path_factory.mktemp("nvtx") / "recorder.so",
        Path(__file__).with_name("nvtx_recorder.cpp"),
    )
    subprocess.run(["g++", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


def ranges(recorder, *arguments):
    """How often each range of the `gpudrop` domain opened, by its path. Dry runs are left out."""
    environment = os.environ | {"NVTX_INJECTION64_PATH": str(recorder)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    stack, paths = [], Counter()
    for event, _, *name in (line.split("\t") for line in done.stdout.splitlines() if "\tgpudrop" in line):
        if event == "pop":
            stack.pop()
        else:
            stack += name
            paths["/".join(stack)] += "dry run" not in stack
    assert not stack
    return +paths


def test_the_ranges_of_a_run_are_rightly_nested(recorder, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Round the rugged rock the ragged rascal ran. " * 200)
    found = ranges(recorder, "-c", RUN, text, tmp_path / "run")
    paths = Counter({path.removeprefix("loop/"): n for path, n in found.items() if path.startswith("loop/")})

    expected = {"update": 3, STEP: 9, "update/optimizer/adamw": 2, "snapshot": 2}
    # Each step is a lane of its own, so all are one program. It runs once eagerly and once captured, then replays.
    for block in ("block 0", "block 1"):
        expected[f"{STEP}/forward/{block}/attention"] = 2
        expected[f"{STEP}/backward/{block}/attention_backward"] = 2
    assert {path: paths[path] for path in expected} == expected
    assert {f"{STEP}/data", "evaluation/block 1/swiglu"} <= paths.keys()
    assert not [path for path in paths if TABLE.keys() & path.split("/")[:-1]], "an op holds another range"


@pytest.mark.emulated
def test_only_warm_updates_are_measured_and_a_graph_shows_no_ops(recorder):
    script = "-m", "tests.emulator", "--skip-kernels", "profiling.trace", "--shape=toy", "--ranges-only"
    paths = ranges(recorder, *script, "--updates=2")
    assert (paths["update"], paths["measured/update"], paths[f"measured/{STEP}"]) == (WARM_UP, 2, 4)
    assert f"{STEP}/backward/block 0/swiglu_backward" in paths
    assert not [path for path in paths if path.startswith("measured") and TABLE.keys() & path.split("/")]


def test_the_table_times_every_call_of_an_update(device):
    work = trace.warm_updates(WORKLOADS["toy"], device, 2, capture=False)
    calls = trace.timed_calls(work)
    counts = Counter(call.op.name for call in calls)
    assert (counts["adamw"], counts["attention"]) == (2, 4)
    assert min(call.milliseconds() for call in calls) > 0


@pytest.mark.parametrize(("tool", "selects"), [("nsys", "measured@gpudrop"), ("ncu", "gpudrop@measured/")])
def test_nsight_is_started_on_the_measured_range(tool, selects, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["trace", "--under", tool, "--shape", "tiny"])
    with pytest.raises(SystemExit, match="not on the PATH"):
        trace.main()
    (tmp_path / tool).write_text('#!/bin/sh\necho "$@"\nexit 3\n')
    (tmp_path / tool).chmod(0o755)
    with pytest.raises(SystemExit, match="3"):
        trace.main()
    its_own, _, ours = capfd.readouterr().out.partition("-m profiling.trace")
    assert selects in its_own
    assert {"--ranges-only", "--shape=tiny"} <= {*ours.split()}
    assert ("--eager" in ours) == (tool == "ncu")
