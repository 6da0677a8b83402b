"""Runs a manual's samples as they are written, among files of the names that they use. Only the runs are shorter.

It serves today's manual and the last release's, so it keeps the files that either names.
"""

import gzip
import io
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from functools import wraps
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import gpudrop as gd
from gpudrop.cli import main
from tests.formats.tools import write_base
from tests.manual import tutorial
from tests.manual.pages import blocks, saved_files
from tests.parallel.team import MPIEXEC

STEPS = 3
COMMAND = re.compile(r"^(?:mpiexec -n \d )?gpudrop .*", re.MULTILINE)
BOOK = "".join(f"{n:03} is one more line\n" for n in range(60))
CHAT = {"messages": [{"role": "user", "content": "the"}, {"role": "assistant", "content": "them"}]}


def python_samples(pages):
    """But for those that are saved as files, which the page's commands use."""
    found = {}
    for path, text in pages.items():
        found[path] = [code for code in blocks(text, "python") if code not in saved_files(text).values()]
    return _parameters(found)


def settings_files(pages):
    return _parameters({path: blocks(text, "toml") for path, text in pages.items()})


def command_blocks(pages):
    """The lines of each shell block that start gpudrop. The tutorial's blocks are one."""
    found = {}
    for path, text in pages.items():
        shell = blocks(text.replace("\\\n", ""), "sh")
        if path.stem == "tutorial":
            shell = ["".join(shell)]
        found[path] = [COMMAND.findall(block) for block in shell if COMMAND.search(block)]
    return _parameters(found)


def _parameters(samples_by_page):
    parameters = []
    for path, samples in samples_by_page.items():
        marks = [pytest.mark.slow] if path.stem == "ranks" else []
        for number, sample in enumerate(samples):
            parameters.append(pytest.param(sample, id=f"{path.stem}-{number}", marks=marks))
    return parameters


def furnish(folder):
    """Writes all that the samples name, but for `examples/`."""
    with chdir(folder):
        for name in ("book.txt", "other.txt", "tinyshakespeare.txt", "notes/a.md", "src/a/b.py"):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(BOOK)
        records = "".join(f"{json.dumps({'text': line})}\n" for line in BOOK.splitlines())
        Path("more").mkdir()
        for name in ("held-out.jsonl", "more/a.jsonl"):
            Path(name).write_text(records)
        Path("chats.jsonl").write_text(f"{json.dumps(CHAT)}\n" * 20)
        Path("dialogues.jsonl.gz").write_bytes(gzip.compress(Path("chats.jsonl").read_bytes()))
        tutorial.save_files(Path())
        runpy.run_path("make_data.py")
        write_base(Path("HuggingFaceTB/SmolLM2-135M-Instruct"), context=256)  # a folder wins over the Hub
        write_base(Path("Qwen/Qwen3-4B"), context=128, width=64, ffn_width=64, heads=4, head_size=16)
        write_base(
            Path("google/gemma-4-E4B-it"),
            context=2048,
            family={"name": "gemma4", "full_head_size": 8, "layer_width": 4},
        )
        qwen = {"name": "qwen3_5", "key_heads": 1, "value_heads": 1, "key_size": 8, "value_size": 8}
        write_base(Path("Qwen/Qwen3.5-4B"), context=2048, family=qwen)
        for name, dropout in {"book": 0, "book-again": 0, "book-dropout": 0.1}.items():
            gd.train(
                "book.txt", out=f"runs/{name}", model="bridge", steps=STEPS, dropout=dropout, device="cpu"
            )


def enter(furnished, folder, monkeypatch):
    """Moves a test into its own copy of the files, on a machine with no GPU: the emulated one would take minutes."""
    train = gd.train

    @wraps(train)
    def short_train(*data, **settings):
        if "epochs" not in settings:
            settings.setdefault("steps", STEPS)
        return train(*data, **settings)

    monkeypatch.chdir(shutil.copytree(furnished, folder / "home"))
    monkeypatch.setattr(gd, "train", short_train)
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)  # it takes longer than the runs
    monkeypatch.setattr("gpudrop.backend.select.why_no_cuda", lambda: "there is none")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"the\n"))))  # for `chat`


def assert_python_runs(code, capsys):
    exec(code, {})
    assert "assert" in code or capsys.readouterr().out


def assert_commands_succeed(block, capsys):
    for line in block:
        assert _follow(line, capsys), line


def assert_is_planned(settings):
    Path("run.toml").write_text(settings)
    assert gd.plan(config="run.toml").parameters != gd.plan(model="laptop").parameters


def _follow(line, capsys):
    """Runs a line, and returns what it printed."""
    line = re.sub(r"(--steps?|--warmup) \d+", rf"\1 {STEPS + ('--from' in line)}", line)
    program, *words = shlex.split(re.sub(r"--stop-after \d+", "--stop-after 1", line), comments=True)
    if "train" in words and "--out" in words:
        shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
    if "train" in words and "--steps" not in words and "--epochs" not in words:
        words.append(f"--steps={STEPS}")
    if program == "mpiexec":
        _, ranks, program, *words = words
        ended = subprocess.run(
            [MPIEXEC, "-n", ranks, sys.executable, "-m", program, *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
            start_new_session=True,
        )
        assert ended.returncode == 0, ended.stderr
        return ended.stdout
    with pytest.raises(SystemExit) as ending:
        main(words)
    out, err = capsys.readouterr()
    assert ending.value.code == 0, err
    return out
