"""python -m profiling.fingerprints [--toy]: the same run made in several ways, as JSON lists of fingerprints."""

import argparse
import json

from profiling.workload import WORKLOADS


def straight(workload, trainer, update):
    return trainer


def restored(workload, trainer, update):
    fresh = workload.trainer("cuda")
    fresh.restore(trainer.snapshot())
    return fresh


def evaluated(workload, trainer, update):
    trainer.evaluate(workload.group(update))
    return trainer


def fingerprints(workload, updates, halfway):
    """One after each update. `halfway` gives the trainer that makes the later half of them."""
    trainer, found = workload.trainer("cuda"), []
    for update in range(updates):
        if update == updates // 2:
            trainer = halfway(workload, trainer, update)
        trainer.epoch(workload.group(update))
        found.append(trainer.fingerprint())
    return found


def main():
    parser = argparse.ArgumentParser("python -m profiling.fingerprints")
    parser.add_argument("--toy", action="store_true")
    toy = parser.parse_args().toy
    workload, ways = WORKLOADS["toy" if toy else "laptop-2"], (straight, restored, evaluated)
    print(json.dumps({way.__name__: fingerprints(workload, 4 if toy else 8, way) for way in ways}))


if __name__ == "__main__":
    main()
