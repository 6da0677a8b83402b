"""gpudrop, installed in an environment with only what it asks for, and used from a folder far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

from tests.manual import tutorial
from tests.peers.ollama import serving

pytestmark = pytest.mark.wheel

ROOT = Path(__file__).parents[1]
TRAIN = [
    "train",
    "book.txt",
    "--model=bridge",
    "--steps=8",
    "--lr=0.02",
    "--dropout=0.1",
    "--val-fraction=0.01",
]
LIBRARIES = """
import pathlib, re
from gpudrop.backend.cuda import compiler, libraries
from gpudrop.backend.cuda.device import Kernel

log = compiler.build(Kernel("transpose", "transpose<float>"), 61).compiled.log
print(libraries.nvrtc().getVersion()[0], pathlib.Path(libraries.cublas_path()).name, re.search(r"sm_\\d+", log)[0])
"""


@pytest.fixture
def run(tmp_path):
    """Runs a program, with the new environment on the path. Its cache is new, so every kernel comes from the wheel."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    (tmp_path / "book.txt").write_text("".join(f"{n} is one more line\n" for n in range(200)))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{tmp_path / 'venv' / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment["HF_HOME"] = HF_HOME

    def run(program, *words):
        cache = {} if program == "pip" else {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        ended = subprocess.run(
            [program, *words], cwd=tmp_path, env=environment | cache, input="", capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stderr
        return ended

    return run


def journal(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_the_wheel_trains_on_numpy_and_the_emulated_gpu_and_each_extra_gets_its_own_cuda(run, tmp_path):
    run("pip", "wheel", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("gpudrop-*.whl")
    run("pip", "install", "--no-compile", wheel)
    assert "Device: CPU" in run("gpudrop", *TRAIN, "--out=cpu", "--stop-after=3").stderr
    for line in ("resume cpu", "eval cpu", "sample cpu", "replay cpu --step=5", "export cpu model", "plan"):
        assert run("gpudrop", *line.split()).stdout
    cpu = journal(tmp_path / "cpu")
    assert cpu[-1]["loss"] < cpu[0]["loss"] - 1

    # The emulator needs its own CuPy, and CUDA's headers.
    emulators = f"cupy-cuda13x=={version('cupy-cuda13x')}", "cuda-toolkit[crt]"
    run("pip", "install", "--no-compile", f"{wheel}[cuda13]", *emulators)
    shutil.copytree(ROOT / "tests" / "emulator", tmp_path / "tests" / "emulator")
    emulated = run("python", "-m", "tests.emulator", "gpudrop", *TRAIN, "--out=cuda", "--dtype=float32")
    assert "Device: Emulated" in emulated.stderr
    assert [line["loss"] for line in journal(tmp_path / "cuda")] == pytest.approx(
        [line["loss"] for line in cpu], rel=1e-4
    )

    # The advice for an older driver leaves CUDA 13's libraries behind, as any PyTorch may.
    run("pip", "uninstall", "-y", "cupy-cuda13x")
    run("pip", "install", "--no-compile", f"{wheel}[cuda12]")
    assert list((tmp_path / "venv").glob("lib/*/site-packages/nvidia/cu13/lib/libcublas.so.13"))
    assert run("python", "-c", LIBRARIES).stdout.split() == ["12", "libcublas.so.12", "sm_61"]
    shutil.rmtree(tmp_path / "venv")  # over a gigabyte, which pytest would keep


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_the_tutorial_runs_as_written(run, tmp_path, source):
    """From git, that is the last commit."""
    if source == "wheel":
        run("pip", "wheel", "--no-deps", ROOT)
    run("pip", "install", "--no-compile", next(tmp_path.glob("gpudrop-*.whl"), f"git+{ROOT.as_uri()}"))
    assert run("python", "-c", "import gpudrop; print(gpudrop.__file__)").stdout.startswith(str(tmp_path))
    (tmp_path / "ollama").mkdir()
    with serving(tmp_path / "ollama") as ollama, chdir(tmp_path):

        def typed(line):
            if line.startswith("ollama"):
                return ollama.run(line)
            return run("sh", "-c", line).stdout

        *_, answered = tutorial.follow(tmp_path, typed).values()
        likeliest = ollama.chat("shop", [{"role": "user", "content": tutorial.QUESTION}], tokens=40)
    assert answered.strip()
    assert (likeliest["message"]["content"], likeliest["done_reason"]) == (tutorial.ANSWER, "stop")
    shutil.rmtree(tmp_path / "venv")
