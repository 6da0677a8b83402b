"""python -m profiling.fingerprints [--toy]: the same runs made in several ways, as JSON lists of fingerprints.

The ways of a `trainer` must all agree, and so must those of a `run` on disk.
"""

import argparse
import json
import tempfile
from pathlib import Path

import gpudrop as gd
from gpudrop.checkpoints.folder import JOURNAL
from profiling.workload import DROPOUT, WORKLOADS


def restored(workload, trainer):
    fresh = workload.trainer("cuda")
    fresh.restore(trainer.snapshot())
    return fresh


def evaluated(workload, trainer):
    trainer.evaluate(workload.group(0))
    return trainer


WAYS = {
    "straight": {},
    "restored": {"halfway": restored},
    "evaluated": {"halfway": evaluated},
    "without graphs": {"capture": False},
    "recomputing the cheap ops": {"recompute": "cheap"},
    "recomputing one block": {"recompute": 1},
    "recomputing blocks": {"recompute": "block"},
}


def of_trainer(workload, updates, halfway=None, **options):
    """One after each update. `halfway` gives the trainer that makes the later half of them."""
    trainer, found = workload.trainer("cuda", **options), []
    for update in range(updates):
        if halfway and update == updates // 2:
            trainer = halfway(workload, trainer)
        trainer.epoch(workload.group(update))
        found.append(trainer.fingerprint())
    return found


def of_run(model, updates, stop_after):
    """From the journal of a run that stops after that update, if any, and resumes from its files."""
    with tempfile.TemporaryDirectory() as scratch:
        text, folder = Path(scratch, "squares.txt"), Path(scratch, "run")
        text.write_text(" ".join(str(n * n) for n in range(20_000)))
        settings = {"model": model, "tokenizer": "bytes", "batch": 1, "every": 2, "dropout": DROPOUT}
        gd.train(
            text, out=folder, device="cuda", steps=updates, stop_after=stop_after, val_fraction=0, **settings
        )
        if stop_after:
            gd.resume(folder)
        return [json.loads(line)["fingerprint"] for line in (folder / JOURNAL).read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser("python -m profiling.fingerprints")
    parser.add_argument("--toy", action="store_true")
    shape, model, updates = (
        ("toy", "reference", 4) if parser.parse_args().toy else ("laptop-2x4", "laptop", 8)
    )
    stops = {"unbroken": None, "stopped and resumed": updates // 2}
    trainer = {way: of_trainer(WORKLOADS[shape], updates, **options) for way, options in WAYS.items()}
    run = {way: of_run(model, updates, stop_after) for way, stop_after in stops.items()}
    print(json.dumps({"trainer": trainer, "run": run}))


if __name__ == "__main__":
    main()
