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


@pytest.mark.posix("they send signals")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.slow
def test_a_signal_finishes_the_update_saves_and_prints_the_command_to_go_on(number, status):
    settings = "train book.txt --model bridge --device cpu --steps 1000000 --every 2 --eval-every 2 --val-fraction 0.01"
    with subprocess.Popen(
        [*GPUDROP, *settings.split(), "--out", "my run"],
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            next(line for line in process.stderr if line.startswith("Validation"))
            with pytest.raises(gd.InputError, match="another process is training"):
                gd.resume("my run")
            process.send_signal(number)
            err = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == status
    assert f"Interrupted. Saved my run after update {len(fingerprints('my run')):,}" in err
    assert err.endswith("To go on: gpudrop resume 'my run'\n")
    assert "Traceback" not in err
    assert gd.fingerprint(gd.load("my run", device="cpu").parameters()) == fingerprints("my run")[-1]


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
    assert not imported & {"numpy", "ml_dtypes", "cupy", "matplotlib", "tensorboard"}


def test_the_library_loads_matplotlib_and_tensorboard_only_when_they_are_used():
    program = "import sys, gpudrop; gpudrop.report; print({'matplotlib', 'tensorboard'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
