"""Real processes whose output goes away: a reader that leaves, a terminal that closes, a disk that is full."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import gpudrop as gd
from gpudrop.runs import loop
from tests.runs.tools import column, flags, saved_fingerprint, snapshots

pytestmark = [
    pytest.mark.posix("they send signals"),
    pytest.mark.skipif(sys.platform == "darwin", reason="these are Linux's devices"),
]

# Each update is validated, and so writes a line. A rate this low finds no better snapshot to save on the way.
SETTINGS = {"model": "reference", "device": "cpu", "eval_every": 1, "val_fraction": 0.01, "lr": 1e-30}
ENDLESS = 1_000_000
PROGRAM = """
import signal
from gpudrop.cli import main
from gpudrop.runs import loop
loop.report = lambda run: None
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""
GPUDROP = [sys.executable, "-c", PROGRAM]


@pytest.fixture(autouse=True)
def _as_in_a_terminal(monkeypatch):
    monkeypatch.setattr(loop, "report", lambda run: None)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def words(command, steps):
    if command == "train":
        return [*GPUDROP, "train", "book.txt", "--out", "run", *flags(SETTINGS | {"steps": steps})]
    gd.train("book.txt", out="run", steps=steps, stop_after=1, **SETTINGS)
    return [*GPUDROP, "resume", "run"]


@contextmanager
def running(line, output, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | options
    # A test run under `nohup` would hand down an ignored SIGHUP.
    default = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(line, preexec_fn=default, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def in_a_terminal(line):
    """Gives the process, and a call that closes its terminal once it has drawn the live bar."""
    ours, theirs = os.openpty()

    def close():
        shown = b""
        while b" left" not in shown or updates() < 3:
            shown += os.read(ours, 4096)
        assert b"\x1b[?25l" in shown
        os.close(ours)

    with running(["setsid", "--ctty", *line], theirs, stdin=theirs) as process:
        os.close(theirs)
        yield process, close


def updates():
    journal = Path("run/metrics.jsonl")
    return journal.read_text().count("\n") if journal.exists() else 0


def goes_on(process, count=3):
    enough, deadline = updates() + count, time.monotonic() + 60
    while updates() < enough and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    return updates() >= enough


def all_is_saved():
    last = column("run", "fingerprint")[-1]
    return snapshots("run")[-1] == updates() > 1 and saved_fingerprint("run") == last


def unread():
    """A pipe whose reader has left."""
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


def full():
    return open("/dev/full", "w")


@pytest.mark.parametrize("command", ["train", pytest.param("resume", marks=pytest.mark.thorough)])
def test_ctrl_c_saves_though_it_also_ends_the_tee_that_reads_the_output(command):
    with (
        running(["tee", "log"], subprocess.DEVNULL, stdin=subprocess.PIPE) as tee,
        running(words(command, ENDLESS), tee.stdin) as process,
    ):
        assert goes_on(process)
        process.send_signal(signal.SIGSTOP)  # so that both end at one moment of the run
        tee.kill()
        tee.wait()
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        assert process.wait(60) == 130
    assert all_is_saved()


@pytest.mark.parametrize("command", ["train", pytest.param("resume", marks=pytest.mark.thorough)])
def test_closing_the_terminal_saves_and_stops(command):
    with in_a_terminal(words(command, ENDLESS)) as (process, close):
        close()
        assert process.wait(60) == 129
    assert all_is_saved()


def test_a_run_that_ignores_the_hangup_goes_on_without_its_terminal():
    """`nohup` alone would send the output to a file."""
    line = [
        "sh",
        "-c",
        'exec nohup sh -c \'exec "$@" >&3 2>&3\' sh "$@" 3>&1',
        "sh",
        *words("train", ENDLESS),
    ]
    with in_a_terminal(line) as (process, close):
        close()
        assert goes_on(process, 10)
        process.terminate()
        assert process.wait(60) == 143
    assert all_is_saved()


@pytest.mark.parametrize(
    ("command", "output"),
    [("train", unread), pytest.param("resume", unread, marks=pytest.mark.thorough), ("train", full)],
)
def test_a_run_whose_output_cannot_be_written_finishes_and_succeeds(command, output):
    with output() as file, running(words(command, 12), file) as process:
        assert process.wait(60) == 0
    assert (updates(), all_is_saved()) == (12, True)


def test_the_demo_succeeds_with_its_output_closed_or_unread():
    line = [*GPUDROP, "train", "--out", "run", *flags(SETTINGS | {"steps": 2})]
    with unread() as file, running(["sh", "-c", 'exec "$@" 2>&-', "sh", *line], file) as process:
        assert process.wait(60) == 0
    assert all_is_saved()


@pytest.mark.parametrize(
    ("output", "status", "last_words"),
    [(unread, 141, []), (full, 2, ["Error: standard output cannot be written: No space left on device"])],
)
def test_a_result_that_is_lost_is_a_failure_and_a_quiet_one_if_its_reader_left(output, status, last_words):
    gd.train("book.txt", out="run", steps=1, **SETTINGS)
    line = [*GPUDROP, "sample", "run", "--device", "cpu", "--max-tokens", str(ENDLESS)]
    with output() as file, running(line, file, stderr=subprocess.PIPE, text=True) as process:
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, said.splitlines()[1:]) == (status, last_words)


def test_a_refusal_that_cannot_be_told_keeps_its_status():
    with full() as file, running([*GPUDROP, "train", "--evry", "2"], file) as process:
        assert process.wait(60) == 2


def test_a_callback_that_cannot_print_loses_no_update():
    class Printer(gd.Callback):
        def on_update(self, metrics):
            if metrics.step == 3:
                with unread() as file:
                    print(metrics.loss, file=file)

    with pytest.raises(BrokenPipeError):
        gd.train("book.txt", out="run", steps=9, callbacks=[Printer()], **SETTINGS)
    assert (updates(), all_is_saved()) == (3, True)
