"""Runs the manual's examples as they are written, among files of the names that they use. Only the runs are shorter."""

import gzip
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path

import pytest

import gpudrop as gd
from gpudrop import cli
from gpudrop.runs import loop
from gpudrop.runs.setup import job
from tests.formats.tools import write_base
from tests.manual.pages import PAGES, ROOT, blocks, commands
from tests.parallel.team import MPIEXEC

STEPS = 3
BOOK = "".join(f"{n:03} is one more line\n" for n in range(60))
CHAT = {"messages": [{"role": "user", "content": "the"}, {"role": "assistant", "content": "them"}]}


def of_each_page(find):
    found = {path.stem: find(text) for path, text in PAGES.items()}
    return [pytest.param(one, id=f"{stem}-{n}") for stem in found for n, one in enumerate(found[stem])]


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("manual")):
        for name in ("book.txt", "other.txt", "tinyshakespeare.txt", "notes/a.md", "src/a/b.py"):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(BOOK)
        records = "".join(f"{json.dumps({'text': line})}\n" for line in BOOK.splitlines())
        Path("more").mkdir()
        for name in ("held-out.jsonl", "more/a.jsonl"):
            Path(name).write_text(records)
        Path("chats.jsonl").write_text(f"{json.dumps(CHAT)}\n" * 20)
        Path("dialogues.jsonl.gz").write_bytes(gzip.compress(Path("chats.jsonl").read_bytes()))
        write_base(Path("HuggingFaceTB/SmolLM2-135M-Instruct"), context=128)  # a folder wins over the Hub
        write_base(Path("Qwen/Qwen3-4B"), context=128, width=64, ffn_width=64, heads=4, head_size=16)
        shutil.copytree(ROOT / "examples", "examples")
        for name, dropout in {"book": 0, "book-again": 0, "book-dropout": 0.1}.items():
            gd.train(
                "book.txt", out=f"runs/{name}", model="bridge", steps=STEPS, dropout=dropout, device="cpu"
            )
        return Path.cwd()


@pytest.fixture(autouse=True)
def _among_the_files(furnished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(furnished, tmp_path / "home"))
    monkeypatch.setattr(job, "DEFAULT_STEPS", STEPS)
    monkeypatch.setattr(loop, "report", lambda run: None)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"the\n"))))  # for `chat`


@pytest.fixture
def _no_gpu(monkeypatch):
    """The emulated one would take minutes."""
    monkeypatch.setattr("gpudrop.backend.select.why_no_cuda", lambda: "there is none")


def follow(line, capsys):
    """Runs a line, and returns what it printed."""
    line = re.sub(r"(--steps?|--warmup) \d+", rf"\1 {STEPS + ('--from' in line)}", line)
    program, *words = shlex.split(re.sub(r"--stop-after \d+", "--stop-after 1", line), comments=True)
    if "train" in words and "--out" in words:
        shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
    if program == "mpiexec":
        _, ranks, program, *words = words
        command = [MPIEXEC, "-n", ranks, sys.executable, "-m", program, *words, f"--steps={STEPS}"]
        ended = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
            start_new_session=True,
        )
        assert ended.returncode == 0, ended.stderr
        return ended.stdout
    with pytest.raises(SystemExit) as ending:
        cli.main(words)
    out, err = capsys.readouterr()
    assert ending.value.code == 0, err
    return out


@pytest.mark.usefixtures("_no_gpu")
@pytest.mark.parametrize("code", of_each_page(lambda text: blocks(text, "python")))
def test_a_python_sample_runs_and_shows_or_checks_its_result(code, capsys):
    exec(code, {})
    assert "assert" in code or capsys.readouterr().out


@pytest.mark.usefixtures("_no_gpu")
@pytest.mark.parametrize(
    "block", of_each_page(lambda text: commands(text, "gpudrop", r"mpiexec -n \d gpudrop"))
)
def test_the_commands_of_a_block_succeed_in_their_order(block, capsys):
    assert all(follow(line, capsys) for line in block)


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_the_example_in_a_command_s_help_is_one_of_the_manual_s(name):
    assert any(cli.COMMANDS[name].EXAMPLE in text for text in PAGES.values())


@pytest.mark.parametrize("settings", of_each_page(lambda text: blocks(text, "toml")))
def test_a_settings_file_can_be_planned(settings):
    Path("run.toml").write_text(settings)
    assert gd.plan(config="run.toml").parameters != gd.plan(model="laptop").parameters


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_the_scripts_and_tests_that_a_page_names_exist_and_have_its_flags(page):
    """They take minutes or a real GPU as they are written, so each has a test of its own at a toy size."""
    for module, words in re.findall(
        r"python -m ((?:tests|profiling)[\w.]+)((?: --[\w-]+(?: [\w.]+)?)*)", PAGES[page]
    ):
        spec = find_spec(module)
        source = Path(spec.origin or find_spec(f"{module}.__main__").origin)
        text = "".join(path.read_text() for path in (source, *source.parent.glob("__main__.py")))
        assert [flag for flag in re.findall(r"--[\w-]+", words) if f'"{flag}"' not in text] == []
    paths = re.findall(r"(?<![\w/])(?:tests|profiling|kernels|gpudrop)/[\w/]+\.(?:py|cuh?|toml)", PAGES[page])
    assert [path for path in paths if not (ROOT / path).exists()] == []
