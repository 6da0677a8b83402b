"""Command lines in processes of their own, which may be killed.

Each is forked from a server that has imported gpudrop and run none of it, which saves a second a time.
"""

import multiprocessing
import os
import pkgutil
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from gpudrop.backend import cpu
from gpudrop.base.disk import write_whole
from gpudrop.checkpoints.folder import JOURNAL, REPORT
from gpudrop.checkpoints.journal import read_journal
from gpudrop.cli import main
from gpudrop.data import store
from gpudrop.runs import loop

_KILLED = (-9,) if os.name == "posix" else (-15, 15)
_CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir"}

if "forkserver" in multiprocessing.get_all_start_methods():
    _context = multiprocessing.get_context("forkserver")
    _ops = [module.name for module in pkgutil.iter_modules(cpu.__path__, f"{cpu.__name__}.")]
    _lazy = ["gpudrop._api", "gpudrop.cli.display", "gpudrop.formats.gguf.export", *_ops]
    _context.set_forkserver_preload([*_lazy, "numpy.random", "pydantic.type_adapter", "pytest", __name__])
else:
    _context = multiprocessing.get_context("spawn")


class AtTime(NamedTuple):
    """SIGKILL comes from outside, wherever the process is."""

    seconds: float


class AtChange(NamedTuple):
    """SIGKILL comes as the process is about to change the disk for this time, or so many calls later."""

    number: int
    calls_later: int


class Ending(NamedTuple):
    status: int
    output: str
    seconds: float  # until its last change to the disk
    changes: int

    @property
    def killed(self):
        return self.status in _KILLED


def gpudrop(*arguments, home, dying=None, place=None):
    """The folder `home` gets its output and its store of tokens.

    With a `place`, its time and its changes count from the first change to something there.
    """
    output, ready = Path(home, "output.txt"), _context.Semaphore(0)
    changes, seconds = _context.RawValue("i"), _context.RawValue("d")
    at_change = dying if isinstance(dying, AtChange) else None
    process = _context.Process(
        target=_run, args=([*map(str, arguments)], output, place, ready, changes, seconds, at_change)
    )
    process.start()
    while not ready.acquire(timeout=0.02) and process.is_alive():
        pass
    if isinstance(dying, AtTime):
        process.join(dying.seconds)
        process.kill()
    process.join()
    return Ending(process.exitcode, output.read_text(), seconds.value, changes.value)


def _run(arguments, output, place, ready, changes, seconds, dying):
    start = None

    def begin():
        nonlocal start
        start = time.monotonic()
        ready.release()

    def count(event, details):
        if event in _CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
            if start is None:
                if not str(details[0]).startswith(str(place)):
                    return
                begin()
            changes.value += 1
            seconds.value = time.monotonic() - start
            if dying and changes.value == dying.number:
                _die_after(dying.calls_later)

    sys.stdout = sys.stderr = output.open("w")
    store.home = lambda: output.with_name("tokens")
    loop.report = _report
    if place is None:
        begin()
    sys.addaudithook(count)
    main(arguments)


def _report(run):
    """Drawing would take most of the time, so this writes what it would draw."""
    losses = [line.loss for line in read_journal(run.folder / JOURNAL).values()]
    write_whole(run.folder / REPORT, str(losses).encode())


def _die_after(calls):
    def watch(frame, event, called):
        nonlocal calls
        calls -= event == "c_call"
        if calls <= 0:
            psutil.Process().kill()

    sys.setprofile(watch)
