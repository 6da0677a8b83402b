"""python -m profiling.ranks --device cpu: `gpudrop train` on several ranks against one, each with one thread.

The two take turns, so that a busy spell falls on both. Their journals must have the same fingerprints.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

import gpudrop as gd

WARM_UP = 1  # update, in which the step is captured


def updates(ranks, words, out):
    """The journal of a fresh run."""
    launcher = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
    command = [launcher, "-n", str(ranks), sys.executable, "-m", "gpudrop", "train", *words, "--out", out]
    ended = subprocess.run(
        command,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if ended.returncode:
        raise SystemExit(ended.stderr)
    lines = (out / "metrics.jsonl").read_text().splitlines()
    shutil.rmtree(out)
    return [json.loads(line) for line in lines]


def compare(*, device, ranks, model, every, steps, rounds):
    config, seconds, fingerprints = gd.DecoderConfig.preset(model), {1: [], ranks: []}, set()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "ids.npy")
        ids = gd.Generator(0).words((WARM_UP + steps) * every * config.context) % config.vocab_size
        np.save(data, np.append(ids[1:], config.vocab_size - 1).astype(np.int32))
        settings = {"device": device, "model": model, "batch": 1, "every": every, "steps": WARM_UP + steps}
        words = [data, *(f"--{name}={value}" for name, value in settings.items()), "--val-fraction=0"]
        for count in [1, ranks] * rounds:
            journal = updates(count, words, Path(folder, "run"))
            seconds[count] += [line["seconds"] for line in journal[WARM_UP:]]
            fingerprints.add(tuple(line["fingerprint"] for line in journal))
    if len(fingerprints) > 1:
        raise SystemExit(f"the runs have different bits: {fingerprints}")
    return seconds


def main():
    parser = argparse.ArgumentParser("python -m profiling.ranks", description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    for flag, default in {"ranks": 2, "model": "laptop", "every": 16, "steps": 2, "rounds": 2}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default, help="default: %(default)s")
    seconds = compare(**vars(parser.parse_args()))
    for ranks, times in seconds.items():
        median = statistics.median(times)
        print(
            f"ranks {ranks}: {median:.3f} s an update ({min(times):.3f} to {max(times):.3f}), "
            f"speed x{statistics.median(seconds[1]) / median:.2f}"
        )


if __name__ == "__main__":
    main()
