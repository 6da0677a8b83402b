"""Real MPI processes for the tests. A team stays up between tests, and its rank 0 runs whatever it is sent."""

import atexit
import functools
import importlib
import os
import pickle
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from multiprocessing.connection import Client, Listener
from pathlib import Path

import gpudrop as gd
from gpudrop.data import store
from gpudrop.parallel.launch import world
from gpudrop.runs import loop
from tests import emulator

ROOT = Path(__file__).parents[2]
MPIEXEC = str(Path(sysconfig.get_path("scripts"), "mpiexec"))
_STUCK = 200  # seconds


def python(device="cpu", *options):
    """The words that start a module of Python, on the emulated GPU if that is the device."""
    emulated = device == "cuda" and emulator.installed()
    return [sys.executable, "-m", *(["tests.emulator", *options] if emulated else [])]


def run(*words, **environment):
    options = {"cwd": ROOT, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 200}
    # The launcher signals whole process groups, and ours is not to be among them.
    return subprocess.run(
        list(map(str, words)), env=os.environ | environment, start_new_session=True, **options
    )


class Team:
    def __init__(self, size, device):
        self._folder = tempfile.TemporaryDirectory()
        socket = os.path.join(self._folder.name, "socket")
        program = [*python(device, "--cards", str(size)), "tests.parallel.team", socket]
        with Listener(socket) as listener:
            listener._listener._socket.settimeout(_STUCK)
            self._process = subprocess.Popen(
                [MPIEXEC, "-n", str(size), *program],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._leader = listener.accept()
        atexit.register(self._close)

    def run(self, function, *arguments, **keywords):
        self._leader.send((function.__module__, function.__name__, arguments, keywords))
        if not self._leader.poll(_STUCK):
            self._process.terminate()
            team.cache_clear()
            raise AssertionError("the ranks are stuck")
        failure, result = self._leader.recv()
        assert failure is None, failure
        return result

    def _close(self):
        self._leader.close()
        self._process.wait(_STUCK)
        self._folder.cleanup()


@functools.cache
def team(size, device="cpu"):
    return Team(size, device)


def on_ranks(test):
    """Runs a test on rank 0 of a team: of its `ranks`, or else two, and on its `device`, or else the CPU."""

    @functools.wraps(test)
    def sent(**arguments):
        team(arguments.get("ranks", 2), arguments.get("device", "cpu")).run(test, **arguments)

    return sent


def elsewhere(function, *arguments):
    """From rank 0: has each other rank call `function(its trainer, *arguments)`. Returns their results."""
    ranks = world()
    return ranks.call(functools.partial(_answer, function, arguments), lambda: ranks.meet("a test", None))[1:]


def _answer(function, arguments, ranks):
    ranks.meet("a test", function(ranks.held, *arguments))


def _obey(socket):
    loop.report = lambda run: None  # drawing would take most of the time
    store.home = lambda: Path(socket).parent
    with Client(socket) as tests:
        while True:
            try:
                module, name, arguments, keywords = tests.recv()
            except EOFError:
                return
            try:
                function = getattr(importlib.import_module(module), name)
                answer = pickle.dumps(
                    (None, getattr(function, "__wrapped__", function)(*arguments, **keywords))
                )
            except BaseException:
                answer = pickle.dumps((traceback.format_exc(), None))
            tests.send_bytes(answer)


if __name__ == "__main__":
    if emulator.installed():
        importlib.import_module("tests.strictness").forget_reused_memory()
    gd.lead(functools.partial(_obey, sys.argv[1]))
