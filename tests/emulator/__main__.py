"""python -m tests.emulator [OPTIONS] MODULE_OR_SCRIPT ARGS...: runs a Python program on the emulated GPU."""

import argparse
import contextlib
import json
import runpy
import sys
from pathlib import Path

from . import (
    copy_order,
    graph_memory,
    install,
    memory_limit,
    pinned_limit,
    skipping_kernels,
    stats,
    thread_order,
)
from .cards import CARDS


def order(text):
    return text if text in ("forward", "reverse") else int(text)


def timing(text):
    return text if text in ("early", "late") else int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m tests.emulator", description="Run a program on the emulated GPU."
    )
    parser.add_argument("--card", choices=CARDS, default="sm_86")
    parser.add_argument("--cards", type=int, default=1, metavar="N", help="how many are visible (default: 1)")
    parser.add_argument("--order", type=order, default="forward", help="forward, reverse or an integer seed")
    parser.add_argument("--copies", type=timing, default="late", help="early, late or an integer seed")
    parser.add_argument(
        "--pinned", type=int, metavar="BYTES", help="how much can be pinned (default: any amount)"
    )
    parser.add_argument("--memory", type=int, metavar="BYTES", help="the card's memory (default: 8 GiB)")
    parser.add_argument(
        "--graph-memory", type=int, default=0, metavar="BYTES", help="for each kernel in a graph"
    )
    parser.add_argument("--skip-kernels", action="store_true", help="check launches, but run none")
    parser.add_argument("--stats", type=Path, metavar="FILE", help="write the statistics here, as JSON")
    parser.add_argument("program", metavar="MODULE_OR_SCRIPT")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER)
    return parser.parse_args()


def run(program, arguments):
    sys.argv = [program, *arguments]
    if program.endswith(".py") or Path(program).is_file():
        sys.path.insert(0, str(Path(program).resolve().parent))
        runpy.run_path(program, run_name="__main__")
    else:
        runpy.run_module(program, run_name="__main__", alter_sys=True)


def main():
    options = parse_arguments()
    install(options.card, options.cards)
    # Leaving a setting runs the work still queued, so a fault that the program never waited for fails it too.
    with contextlib.ExitStack() as settings:
        if options.stats:
            path = options.stats.resolve()
            settings.callback(lambda: path.write_text(json.dumps(stats.as_dict(), indent=2) + "\n"))
        settings.enter_context(thread_order(options.order))
        settings.enter_context(copy_order(options.copies))
        settings.enter_context(graph_memory(options.graph_memory))
        if options.pinned is not None:
            settings.enter_context(pinned_limit(options.pinned))
        if options.memory is not None:
            settings.enter_context(memory_limit(options.memory))
        if options.skip_kernels:
            settings.enter_context(skipping_kernels())
        run(options.program, options.arguments)


if __name__ == "__main__":
    main()
