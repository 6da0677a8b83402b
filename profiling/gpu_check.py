"""Checks and measures gpudrop on this machine's GPU, with no network. See docs/internals/cards.md.

It runs from a checkout in which nothing is installed or built, and imports only the standard library itself, so
that a missing package is a finding. Each step has processes and a time limit of its own, so a failure stops no later
step, and a slow one takes no time from it.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from profiling.lines import kernel_line, update_line  # noqa: E402

EMULATED_PATIENCE = 4
PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"
ON_THE_CARD = "cuda or selfcheck or offload"  # in a test's name, its parameters or its path
SANITIZER_TOOLS = ("memcheck", "synccheck", "racecheck")
_KEPT_CHARACTERS = 6000  # of the end of a step's output
_SANITIZER_REFUSES = re.compile(
    r"Device not supported|Failed to initialize \w+ debugger interface|GPU debugging features are disabled"
    "|unsupported driver version"
)


class Runner:
    """Runs commands within the time that their step has left. On the emulated GPU, the sizes are toys."""

    def __init__(self, *, emulated, patience=1):
        self.emulated, self.patience = emulated, patience
        self.allow(max(LIMITS.values()))

    def allow(self, seconds):
        self._deadline = time.monotonic() + seconds * self.patience

    def python(self, module, *arguments):
        return [sys.executable, "-m", *(["tests.emulator"] if self.emulated else []), module, *arguments]

    def sized(self, module, *arguments):
        return self.python(module, *arguments, *(["--toy"] if self.emulated else []))

    def run(self, command, *, prints_json=False):
        """A command's `status`, the end of its `output` and, if it prints JSON, that as `result`."""
        limit = self._deadline - time.monotonic()
        if limit <= 0:
            return {"status": FAILED, "note": "no time was left"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
        with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as process:
            try:
                out, err = process.communicate(timeout=limit)
                note = _why(process.returncode, err if err.strip() else out) if process.returncode else ""
            except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
                _kill_with_children(process)
                if isinstance(stop, KeyboardInterrupt):
                    raise
                (out, err), note = process.communicate(), "stopped at its limit, which --patience raises"
        step = {"command": command}
        if prints_json:
            try:
                step["result"], out = json.loads(out), ""
            except ValueError:
                note = note or "it printed no result"
        return step | {
            "status": FAILED if note else PASSED,
            "note": note,
            "output": (err + out)[-_KEPT_CHARACTERS:],
        }


def _why(status, output):
    """With the last line, where Python puts its exception and pytest its count."""
    return ": ".join([f"exit status {status}", *output.strip().splitlines()[-1:]])


def _kill_with_children(process):
    if os.name == "nt":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    else:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def needs():
    """Each of the package's own dependencies is imported under the name that installs it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return [*(re.match(r"\w+", line)[0] for line in project["dependencies"]), "cupy", "pytest"]


def packages(runner):
    if missing := [name for name in needs() if not find_spec(name)]:
        return {"status": FAILED, "note": f"cannot import {', '.join(missing)}; see docs/gpu.md"}
    return {"status": PASSED, "note": ""}


def doctor(runner):
    forms = [] if runner.emulated else ["--all"]
    step = runner.run(runner.python("gpudrop", "doctor", "--json", *forms), prints_json=True)
    if result := step.get("result"):
        step["note"] = (result["problems"] or [f"{len(result['passed'])} kernel forms"])[0]
    return step


def fine_tune(runner):
    step = runner.run(runner.sized("profiling.fine_tune"), prints_json=True)
    if step["status"] == PASSED:
        step["note"] = "QLoRA in {dtype} resumes exactly, and answers {answer!r}".format(**step["result"])
    return step


def graphs(runner):
    """The bound on the live graphs is only as good as its figure for a kernel."""
    step = runner.run(runner.sized("profiling.graphs"), prints_json=True)
    if step["status"] != PASSED:
        return step
    found = step["result"]
    card, host = (found[side] / found["kernels"] / 2**10 for side in ("card_bytes", "host_bytes"))
    step["note"] = (
        f"each of {found['kernels']:,} kernels takes {card:.1f} KB of the card and {host:.1f} KB of the host"
    )
    if found["card_bytes"] > found["kernels"] * found["taken_for"]:
        step["status"] = FAILED
        step["note"] += f", but their bound supposes {found['taken_for'] / 2**10:.0f} KB of the card"
    return step


def fingerprints(runner):
    """Every way of making one run, in each of two processes, must give one list of fingerprints."""
    found = {}
    for process in (1, 2):
        step = runner.run(runner.sized("profiling.fingerprints"), prints_json=True)
        if step["status"] != PASSED:
            return step
        for run, ways in step["result"].items():
            found.setdefault(run, {}).update({f"{way} in process {process}": ways[way] for way in ways})
    for ways in found.values():
        first = next(iter(ways.values()))
        if differing := [way for way, values in ways.items() if values != first]:
            return {
                "status": FAILED,
                "note": (f"different numbers when {', '.join(differing)}"),
                "result": found,
            }
        if len(set(first)) <= 1:
            return {"status": FAILED, "note": "the weights never changed", "result": found}
    return {"status": PASSED, "note": f"{sum(map(len, found.values()))} runs agree", "result": found}


def benchmarks(runner):
    return _noting_the_rival(runner.run(runner.sized("profiling.benchmark", "--json"), prints_json=True))


def updates(runner):
    """One shape, and the mode that compiles quickly, to fit the time."""
    options = ["--shape", "toy" if runner.emulated else "8gb-gpu-core", "--compile", "reduce-overhead"]
    step = runner.run(runner.python("profiling.updates", "--json", "--rounds=3", *options), prints_json=True)
    return _noting_the_rival(step)


def adapters(runner):
    options = ["--shape", "toy" if runner.emulated else "smollm2-135m"]
    step = runner.run(runner.python("profiling.lora", "--json", "--rounds=3", *options), prints_json=True)
    rivals = (
        {row["name"].rpartition(", ")[2] for row in step["result"]["rows"]}
        if step["status"] == PASSED
        else None
    )
    lacking = [method for method in ("LoRA", "QLoRA", "int8") if rivals and f"{method}: PEFT" not in rivals]
    return step | {
        "not_run": [
            f"the comparison of {method}, which needs PEFT and for QLoRA bitsandbytes" for method in lacking
        ]
    }


def generation(runner):
    options = ["--shape", "smollm2-135m"]
    if runner.emulated:
        options = ["--shape", "toy", "--prompts=3", "--rows=2", "--max-tokens=2", "--rounds=1"]
    step = runner.run(
        runner.python("profiling.generation", "--json", "--device=cuda", *options), prints_json=True
    )
    if step["status"] == PASSED:
        step["note"] = step["result"]["summary"]
        if "speed" not in step["result"]:
            step["not_run"] = [
                "the comparison, which needs transformers and a PyTorch that runs on this card"
            ]
    return step


def offload(runner):
    options = ["--shape", "toy"] if runner.emulated else []
    step = runner.run(runner.python("profiling.offload", "--json", *options), prints_json=True)
    if step["status"] == PASSED:
        step["note"] = f"{len(step['result']['rows'])} runs are identical to one with no offload"
    return step


def _noting_the_rival(step):
    if step["status"] == PASSED and not step["result"].get("torch"):
        step["not_run"] = ["the comparison, which needs a PyTorch that runs on this card"]
    return step


def pytest_options(chosen):
    needs_no_card = (
        "emulator",
        "faults",
        "profiling",
        "backend/cuda/test_every_card.py",
        "offload/test_plan.py",
        "test_planted_faults.py",
    )
    options = ["-q", "-rsfE", "--tb=line", "--continue-on-collection-errors", "-p", "tests.optional"]
    options += ["-k", chosen, "-m", "not (peers or released or wheel)"]
    return options + [f"--ignore=tests/{path}" for path in needs_no_card]


def cuda_tests(runner):
    # With no card the tests would fall back on the emulator, and pass.
    probe = "import sys, tests.emulator as e; sys.exit(not e.real_gpu_present())"
    if not runner.emulated and (step := runner.run([sys.executable, "-c", probe]))["status"] != PASSED:
        return step | {"note": "the tests find no real GPU"}
    chosen = ON_THE_CARD
    if runner.emulated:  # it collects the same files, but runs only a few of their tests
        chosen = f"({chosen}) and (swiglu or parallel or another_offload or two_ranks_that_offload)"
    options = pytest_options(chosen)
    options += ["-n", "4"] if find_spec("xdist") and not runner.emulated else []
    step = runner.run(runner.python("pytest", *options))
    if step["status"] == PASSED:
        step["note"] = step["output"].splitlines()[-1]
    skipped = re.findall(r"^SKIPPED \[(\d+)\] .*?:\d+: (.+)", step.get("output", ""), re.MULTILINE)
    return step | {"not_run": [f"{count} of the tests or their files: {why}" for count, why in skipped]}


def sanitizer(runner):
    folders = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    program = shutil.which("compute-sanitizer", path=folders)
    if runner.emulated or program is None:
        return {
            "status": NOT_RUN,
            "note": "it needs a real GPU" if runner.emulated else "it is not installed",
        }
    # Libraries probe the driver with calls that are meant to fail.
    options = ["--error-exitcode", "1", "--report-api-errors", "no"]
    options += [word for symbol in our_kernels() for word in ("--kernel-name", f"kns={symbol}")]
    tools = {}
    for tool in SANITIZER_TOOLS:
        step = tools[tool] = runner.run(
            [program, "--tool", tool, *options, *runner.python("gpudrop", "doctor")]
        )
        if refusal := _SANITIZER_REFUSES.search(step.get("output", "")):
            step |= {"status": NOT_RUN, "note": f"it refuses this device ({refusal[0]})"}
        elif step["status"] == PASSED and "match NumPy" not in step["output"]:
            step |= {"status": FAILED, "note": "it ended without running the kernels"}
    for status in (FAILED, NOT_RUN):
        if notes := [f"{tool}: {step['note']}" for tool, step in tools.items() if step["status"] == status]:
            return {"status": status, "note": "; ".join(notes), "result": tools}
    return {"status": PASSED, "note": "; ".join(tools), "result": tools}


def our_kernels():
    """How their mangled names begin. cuBLAS's kernels are slow under the sanitizer, and not ours to mend."""
    source = "".join(path.read_text("utf-8") for path in (ROOT / "kernels").rglob("*.cu*"))
    names = re.findall(
        r"__global__\s+void\s+(?:__launch_bounds__\(.*?\)\s+(?://[^\n]*\s+)?)?(\w+)\(", source, re.DOTALL
    )
    return sorted({f"_Z{len(name)}{name}" for name in names})


# Each step's seconds. The first five show that the main job is right, and how fast it is, in under 10 minutes.
LIMITS = {
    packages: 0,
    doctor: 120,
    fine_tune: 150,
    adapters: 150,
    updates: 150,
    fingerprints: 120,
    offload: 120,
    generation: 120,
    graphs: 90,
    benchmarks: 150,
    cuda_tests: 570,
    sanitizer: 300,
}
STEPS = {step.__name__: step for step in LIMITS}


def check(runner, out, steps):
    """The file is written after every step, so that it survives whatever ends the machine's time."""
    report = {"emulated": runner.emulated, "steps": {}}
    for step in steps:
        print(f"Running {step.__name__}", file=sys.stderr, flush=True)
        began = time.monotonic()
        runner.allow(LIMITS[step])
        report["steps"][step.__name__] = step(runner) | {"seconds": round(time.monotonic() - began, 1)}
        out.write_text(json.dumps(report, indent=2) + "\n", "utf-8")
    return report


def table(report):
    steps = report["steps"]
    if report["emulated"]:
        yield "EMULATED: no GPU ran this, and its figures say nothing about one."
    for name, fact in steps.get("doctor", {}).get("result", {}).get("facts", {}).items():
        yield f"{name:14}{fact}"
    yield ""
    for name, step in steps.items():
        yield f"{name:14}{step['status']:9}{step['seconds']:6.0f} s  {step['note']}".rstrip()
        yield from (f"{'':14}{NOT_RUN:19}{part}" for part in step.get("not_run", []))
    for name, step in steps.items():
        if rows := step.get("result", {}).get("rows"):
            line = kernel_line if name == "benchmarks" else update_line
            yield f"\n{name}: medians, with the 10th and 90th percentiles"
            yield from (line(row) + "  (emulated)" * report["emulated"] for row in rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    parser.add_argument(
        "--emulated", action="store_true", help="try the script on the emulated GPU, at toy sizes"
    )
    parser.add_argument(
        "--steps", nargs="+", choices=STEPS, default=list(STEPS), metavar="STEP", help="default: %(choices)s"
    )
    parser.add_argument(
        "--patience",
        type=float,
        metavar="FACTOR",
        help=f"multiplies each step's time limit; default: 1, and {EMULATED_PATIENCE} if emulated",
    )
    options = parser.parse_args(arguments)
    if options.patience is None:
        options.patience = EMULATED_PATIENCE if options.emulated else 1
    if not 0 < options.patience <= 1000:
        parser.error("--patience must be above 0, and at most 1000")
    steps = [STEPS[name] for name in dict.fromkeys(options.steps)]
    seconds = options.patience * sum(LIMITS[step] for step in steps)
    print(f"The steps' limits add up to {seconds:,.0f} s", file=sys.stderr, flush=True)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    report = check(Runner(emulated=options.emulated, patience=options.patience), options.out, steps)
    print("\n".join(table(report)))
    sys.exit(any(step["status"] == FAILED for step in report["steps"].values()))


if __name__ == "__main__":
    main()
