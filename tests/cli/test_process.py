"""What only a real process shows."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gpudrop as gd

GPUDROP = [sys.executable, "-m", "gpudrop"]


def fingerprints(run):
    return [json.loads(line)["fingerprint"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def test_runs_have_the_same_fingerprints_at_any_thread_count():
    settings = "train book.txt --device cpu --steps 2 --every 2 --dropout 0.1 --eval-every 0"
    for threads in "12":
        subprocess.run(
            [*GPUDROP, *settings.split(), "--out", threads],
            env=os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads},
            check=True,
        )
    assert len(set(fingerprints("1"))) == 2
    assert fingerprints("1") == fingerprints("2")


@pytest.mark.skipif(os.name != "posix", reason="Ctrl-C cannot be sent to one process on Windows")
def test_ctrl_c_saves_the_model_trained_so_far():
    settings = "train book.txt --model bridge --device cpu --steps 1000000 --eval-every 2 --out run"
    with subprocess.Popen(
        [*GPUDROP, *settings.split()],
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            next(line for line in process.stderr if line.startswith("Validation"))
            process.send_signal(signal.SIGINT)
            err = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert f"Interrupted. Saved run after update {len(fingerprints('run')):,}" in err
    assert "Traceback" not in err
    assert gd.fingerprint(gd.load("run", device="cpu").parameters()) == fingerprints("run")[-1]


def test_help_imports_no_numerical_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gpudrop", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Usage: gpudrop" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "ml_dtypes", "cupy"}
