"""What Windows does in its own way: consoles, code pages, quoting, and files that cannot move while they are open."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import threadpoolctl

import gpudrop as gd
from gpudrop.backend.cpu import threads
from gpudrop.base import disk
from gpudrop.base.shell import quoted
from gpudrop.runs import loop
from tests.data.tools import chat, jsonl, write
from tests.manual import tutorial
from tests.runs.tools import BOOK, GROUPED, After, column, flags, outcome, saved_fingerprint, snapshots

PRESSING = """
import ctypes, sys
console = ctypes.windll.kernel32
console.FreeConsole()
assert console.AttachConsole(int(sys.argv[1]))
console.SetConsoleCtrlHandler(None, True)
assert console.GenerateConsoleCtrlEvent(0, 0)
"""
RENDERING = """
import os, signal, time
from gpudrop.base.interrupts import stopping_gently
from gpudrop.data.chat.messages import Chat
from gpudrop.data.tokenize import template
from gpudrop.data.tokenize.tokenizer import ByteTokenizer

def chats(stop):
    yield 1, Chat([{"role": "user", "content": "before"}])
    os.kill(0, signal.CTRL_C_EVENT)
    while not stop.signal:
        time.sleep(0.01)
    time.sleep(1)
    yield 2, Chat([{"role": "user", "content": "after"}])

template._TASK_CHARACTERS = 1
with stopping_gently() as stop:
    print(len(template.ChatTemplate(ByteTokenizer()).prompts(chats(stop))))
"""
IN_ITS_OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW, "stdin": subprocess.DEVNULL}


@pytest.fixture(autouse=True)
def _in_a_folder_such_as_a_user_has(tmp_path, monkeypatch):
    """Its name has a space, a letter of the code page, and two that are not."""
    monkeypatch.chdir(write(tmp_path / "Zoë 日本" / "book.txt", BOOK).parent)
    monkeypatch.setattr(loop, "report", lambda run: None)


def typed(line):
    """Into cmd."""
    ended = subprocess.run(line, shell=True, input="", capture_output=True, encoding="utf-8")
    assert ended.returncode == 0, f"{line}\n{ended.stderr}"
    return ended.stdout


def test_the_tutorial_runs_as_written_up_to_ollama():
    tutorial.follow(Path(), lambda line: "" if line.startswith("ollama") else typed(line))
    assert "FROM ./shop.gguf\n" in Path("shop.Modelfile").read_text("utf-8")


def test_ctrl_c_saves_a_run_that_had_one_writer_and_the_advised_command_goes_on():
    settings = flags(GROUPED | {"steps": 1_000_000, "eval_every": 2, "out": "my rün"})
    line = [sys.executable, "-m", "gpudrop", "train", "book.txt", *settings]
    with subprocess.Popen(line, stderr=subprocess.PIPE, encoding="utf-8", **IN_ITS_OWN_CONSOLE) as process:
        try:
            next(line for line in process.stderr if line.startswith("Validation"))
            with pytest.raises(gd.InputError, match="another process is training"):
                gd.resume("my rün")
            subprocess.run([sys.executable, "-c", PRESSING, str(process.pid)], check=True)
            said = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 130, said
    fingerprints = column("my rün", "fingerprint")
    assert (snapshots("my rün")[-1], saved_fingerprint("my rün")) == (len(fingerprints), fingerprints[-1])
    typed(f"{said.rpartition('To go on: ')[2].strip()} --stop-after {len(fingerprints) + 1}")
    assert snapshots("my rün")[-1] == len(fingerprints) + 1


def test_blas_has_one_thread_while_an_op_runs():
    """Or a run's result would depend on the number of cores."""
    with threads.owning_blas():
        assert [library["num_threads"] for library in threadpoolctl.threadpool_info()] == [1]


def test_ctrl_break_saves_too():
    """Wine cannot press it."""
    pressing = After(2, lambda: signal.raise_signal(signal.SIGBREAK))
    with pytest.raises(SystemExit, match="149"):
        gd.train("book.txt", out="run", callbacks=[pressing], **GROUPED)
    assert snapshots("run")[-1] == len(column("run", "step")) == 2


def test_ctrl_c_does_not_reach_the_process_of_a_chat_template():
    line = [sys.executable, "-c", RENDERING]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=120, **IN_ITS_OWN_CONSOLE)
    assert ended.stdout == "2\n", ended.stderr


def test_a_file_of_results_has_every_character():
    write(Path("chats.jsonl"), jsonl(chat(f"{n}?", "日本 café") for n in range(12)))
    typed("gpudrop data chats.jsonl --context 64 > shown.txt")
    assert "«日本 café" in Path("shown.txt").read_text("utf-8")


def test_a_reader_that_leaves_ends_the_command_quietly():
    gd.train("book.txt", out="run", **GROUPED)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as unread:
        ended = subprocess.run("gpudrop sample run --device cpu", stdout=unread, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr.splitlines()[1:]) == (141, [])


def test_cmd_hands_on_a_quoted_word_as_it_was():
    words = ["runs/a@best", "my run", "my run\\", "", "a&b", "a,b", "it's", 'say "x"', '\\"', "@日本", "(1)^"]
    write(Path("words.py"), "import json, sys; print(json.dumps(sys.argv[1:]))")
    assert json.loads(typed(f"python words.py {' '.join(map(quoted, words))}")) == words


def test_a_file_is_replaced_once_a_virus_scanner_has_closed_it():
    path = write(Path("run.json"), "old")
    threading.Timer(0.5, path.open().close).start()
    disk.write_whole(path, b"new")
    assert path.read_bytes() == b"new"


def test_a_run_goes_on_while_an_old_snapshot_is_open_and_removes_it_later():
    settings = GROUPED | {"save_every": 1, "keep": 1, "eval_every": 0}
    gd.train("book.txt", out="run", stop_after=1, **settings)
    with open("run/snapshots/00000001/model.safetensors", "rb") as file:
        run = gd.resume("run", callbacks=[After(5, file.close)])
    assert outcome(run) == outcome(gd.train("book.txt", out="alone", **settings))
    assert os.listdir("run/snapshots") == ["00000006"]
