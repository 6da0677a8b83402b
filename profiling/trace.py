"""python -m profiling.trace [--under nsys|ncu]: where the time of warm updates goes.

By itself it prints the tables of `train --profile`, on either backend. Under Nsight Systems or Nsight Compute, only the
updates after the warm-up are recorded: they lie in the NVTX range `measured`.
"""

import argparse
import shutil
import subprocess
import sys
from functools import partial

from gpudrop.backend.select import select
from gpudrop.backend.watch import DOMAIN, marked, setting, timer
from gpudrop.runs.callbacks import tables
from profiling.timing import is_emulated
from profiling.workload import WARM_UP, WORKLOADS

MEASURED = "measured"
NSIGHT = {
    "nsys": [
        *("profile", "--trace=cuda,nvtx,cublas", "--cuda-graph-trace=node", "--force-overwrite=true"),
        *("--capture-range=nvtx", f"--nvtx-capture={MEASURED}@{DOMAIN}", "--capture-range-end=stop"),
    ],
    "ncu": ["--set", "full", "--force-overwrite", "--nvtx", "--nvtx-include", f"{DOMAIN}@{MEASURED}/"],
}


def warm_updates(workload, device, updates, *, capture):
    """A call that makes the updates, once the kernels are loaded and the graphs captured."""
    trainer = workload.trainer(device, capture=capture)
    for number in range(WARM_UP):
        trainer.epoch(workload.group(number))
    batches = [batch for number in range(updates) for batch in workload.group(WARM_UP + number)]
    return partial(trainer.epoch, batches)


def timed_calls(work):
    calls = []
    with setting(timer, calls.append):
        work()
    return calls


def start_nsight(options):
    if not shutil.which(options.under):
        sys.exit(f"`{options.under}` is not on the PATH; without --under, this prints a table of time by op")
    eager = (
        options.eager or options.under == "ncu"
    )  # which tells a kernel's op by the range around its launch
    again = [sys.executable, "-m", "profiling.trace", "--ranges-only", *["--eager"] * eager]
    again += [f"--{name}={getattr(options, name)}" for name in ("device", "shape", "updates")]
    sys.exit(subprocess.call([options.under, *NSIGHT[options.under], "-o", options.out, *again]))


def main():
    parser = argparse.ArgumentParser("python -m profiling.trace", description=__doc__.partition(": ")[2])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shape", choices=WORKLOADS, default="laptop-1")
    parser.add_argument("--updates", type=int, default=3, help="after the warm-up (default: %(default)s)")
    parser.add_argument("--under", choices=NSIGHT, help="record with Nsight Systems or Nsight Compute")
    parser.add_argument("--out", default="gpudrop-profile", help="Nsight's report (default: %(default)s)")
    parser.add_argument("--eager", action="store_true", help="use no graphs, so that every op has its range")
    parser.add_argument("--ranges-only", action="store_true", help="time nothing: a profiler is attached")
    options = parser.parse_args()
    if options.under:
        start_nsight(options)
    backend, capture = select(options.device), options.ranges_only and not options.eager
    work = warm_updates(WORKLOADS[options.shape], options.device, options.updates, capture=capture)
    if options.ranges_only:
        with marked(MEASURED):
            work()
        return
    print(backend.description + ": these times say nothing about a GPU" * is_emulated(backend))
    print(tables(timed_calls(work), options.updates))


if __name__ == "__main__":
    main()
