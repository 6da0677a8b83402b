"""python -m tests.parallel.faulty FOLDER RANK HOW WHERE ARGS...: `gpudrop ARGS`, with a fault on one rank.

Every rank leaves its process id in the folder, and its exit status if it lives to have one.
"""

import os
import signal
import sys
import time
from pathlib import Path

from gpudrop.checkpoints import snapshots
from gpudrop.cli import main
from gpudrop.parallel import world
from gpudrop.parallel.launch import launched
from gpudrop.parallel.member import Member
from gpudrop.runs import environment as team
from gpudrop.runs import loop
from gpudrop.training.passes import DecoderPasses
from gpudrop.training.trainer import Trainer

# The owner and the name of a function, and the call of it at whose end the fault comes.
PLACES = {
    "start": (Member, "__init__", 1),
    "step": (DecoderPasses, "begin_microbatch", 9),
    "gathering": (Trainer, "state", 4),  # the resume makes the first call
    "writing": (snapshots, "write_snapshot", 3),
}


def fail():
    raise OSError("a planted fault")


FAULTS = {
    "raise": fail,
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "terminate": lambda: signal.raise_signal(signal.SIGTERM),
    "hang-up": lambda: signal.raise_signal(signal.SIGHUP),
    "ctrl-c": lambda: os.kill(int(os.environ["LAUNCHER"]), signal.SIGINT) or time.sleep(1),
    "stall": lambda: time.sleep(600),
}


def plant(folder, how, where):
    owner, name, calls = PLACES[where]
    original = getattr(owner, name)

    def faulty(*arguments):
        nonlocal calls
        result, calls = original(*arguments), calls - 1
        if not calls:
            (folder / "fault").touch()
            FAULTS[how]()
        return result

    def surveyed(*arguments, survey=team._survey):
        setattr(owner, name, faulty)  # no sooner, or the planner's dry runs would count
        return survey(*arguments)

    team._survey = surveyed


if __name__ == "__main__":
    folder, rank, how, where, *arguments = sys.argv[1:]
    folder, me = Path(folder), launched().rank
    (folder / f"pid-{me}").write_text(str(os.getpid()))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    loop.report = lambda run: None
    if how == "stall":
        world.PATIENCE = 1
        plant(folder, "stall" if me == int(rank) else "raise", where)
    elif me == int(rank):
        plant(folder, how, where)
    try:
        main(arguments)
    except SystemExit as ending:
        (folder / f"status-{me}").write_text(str(ending.code))
        raise
