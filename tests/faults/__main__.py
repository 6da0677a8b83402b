"""python -m tests.faults [--kind KIND] [--file FILE]: plants each fault in turn, and counts those that are caught."""

import argparse
import multiprocessing
import os
import sys
import tomllib
from collections import Counter
from pathlib import Path

from tests import emulator

EQUIVALENT = Path(__file__).with_name("equivalent.toml")


def arguments_by_fault(path=EQUIVALENT):
    """Why each fault that no test can catch changes nothing, by its name."""
    entries = tomllib.loads(path.read_text("utf-8"))["equivalent"]
    return {name: entry["why"] for entry in entries for name in entry["faults"]}


def main():
    emulator.install()
    from gpudrop.backend.cuda import compiler
    from tests.faults import patterns, trial

    parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__.partition(": ")[2])
    parser.add_argument("--kind", choices=patterns.KINDS, action="append")
    parser.add_argument(
        "--file", choices=compiler.sources(), action="append", metavar="FILE", help="as in kernels/"
    )
    parser.add_argument("--arguments", type=Path, default=EQUIVALENT, help="the arguments of equivalence")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    faults = [
        fault
        for fault in patterns.faults(compiler.sources())
        if fault.kind in (options.kind or patterns.KINDS)
        and fault.file in (options.file or compiler.sources())
    ]
    if not faults:
        parser.error("there is no such fault to plant")

    arguments, counts = arguments_by_fault(options.arguments), Counter()
    # A fresh fork for each trial: nothing that one loads or breaks reaches the next.
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        files = sorted({trial.files_for(fault.kind) for fault in faults})
        families = set().union(*(trial.families_using(fault.file) for fault in faults))
        if failure := pool.apply(trial.first_failure, (files, families)):
            sys.exit(f"With no fault planted, a test fails: {failure}")
        for fault, failure in zip(faults, pool.imap(trial.catch, faults), strict=True):
            verdict = "caught" if failure else "equivalent" if fault.name in arguments else "SURVIVED"
            counts[fault.kind, verdict] += 1
            print(f"{verdict:10} {fault.name}  (line {fault.line})", flush=True)
            if failure:
                print(f"{'':10} {failure[:200]}")

    print(f"\n{'kind':10}{'planted':>10}{'caught':>10}{'equivalent':>12}{'survived':>10}")
    for kind in patterns.KINDS:
        caught, equivalent, survived = (counts[kind, v] for v in ("caught", "equivalent", "SURVIVED"))
        print(f"{kind:10}{caught + equivalent + survived:10}{caught:10}{equivalent:12}{survived:10}")
    sys.exit(any(verdict == "SURVIVED" for _, verdict in counts))


if __name__ == "__main__":
    main()
