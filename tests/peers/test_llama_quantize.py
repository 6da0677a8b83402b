"""The kinds that llama.cpp's own program makes."""

import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.checkpoints.export import Export
from gpudrop.data.tokenize.tokenizer import ByteTokenizer
from gpudrop.formats.gguf import quantizer
from gpudrop.formats.hugging_face.export import write_model
from gpudrop.runs import loop
from tests.data.tools import PROSE, write
from tests.formats.test_exporting import contents, losses
from tests.formats.tools import write_random
from tests.formats.vocabularies import as_ours
from tests.peers import llama_cpp
from tests.peers.test_hybrids import SMALL_QWEN, qwens_tokenizer
from tests.peers.test_llama_cpp import gap, random_model
from tests.runs import power_cuts

pytestmark = pytest.mark.peers


@pytest.fixture(autouse=True)
def _with_the_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(llama_cpp.PROGRAMS), prepend=os.pathsep)
    monkeypatch.setattr(loop, "report", lambda run: None)


@pytest.fixture
def base(tmp_path):
    """Its rows are whole blocks of 256."""
    return write_random(tmp_path / "base", ByteTokenizer(), width=256, ffn_width=256, layers=1)


def as_read_back(model, kind):
    """The file, and a folder of the weights whose loss is reported."""
    job = Export(model, Path("out/model.gguf"), "float32", None, kind)
    job.write()
    stored = job.stored
    write_model(Path("read"), stored.config, job.read_back()[0], stored.tokenizer(), FLOAT32, stored.family)
    return job.target, Path("read")


@pytest.mark.parametrize("kind", quantizer.THEIRS)
def test_each_kind_is_named_by_its_file_and_read_back(base, kind):
    file, read = as_read_back(base, kind)
    named = gguf.LlamaFileType(gguf.GGUFReader(file).fields["general.file_type"].contents())
    assert named.name.removesuffix("_M") == f"MOSTLY_{kind.upper()}".removesuffix("_M")
    ours, theirs = (gd.load(model, device="cpu").parameters() for model in (base, read))
    for name in ("embedding", "blocks.0.query", "blocks.0.down"):
        likeness = np.corrcoef(ours[name].numpy().ravel(), theirs[name].numpy().ravel())[0, 1]
        assert (0.6 if kind.startswith("tq") else 0.94) < likeness < 0.99999


def test_every_kind_of_the_program_is_made_or_refused_for_a_reason():
    usage = subprocess.run([quantizer.PROGRAM, "--help"], capture_output=True, text=True).stdout.lower()
    known = {*quantizer.OURS, *quantizer.THEIRS, *quantizer._CALIBRATED}
    assert {*re.findall(r"\d +or +([it]?q[2-8]\w+)", usage)} <= known <= {*usage.split()}


def test_llama_cpp_computes_with_the_weights_whose_loss_is_reported(base):
    file, read = as_read_back(base, "Q4_K_M")
    assert gap(read, file) < gap(base, file) / 3


@pytest.mark.parametrize("name", ["gemma4_text", "gpt2", "phi3 longrope"])
def test_so_it_does_where_rows_are_too_short_and_a_warning_says_so(name, tmp_path, caplog):
    model = random_model(tmp_path, name)
    file, read = as_read_back(model, "q2_k")
    assert gap(read, file) < gap(model, file) / 3
    assert "tensors take more bits than q2_k gives" in caplog.text


def test_a_hybrid_s_small_tensors_come_through_too(tmp_path):
    options = {"family": SMALL_QWEN, "layers": 4, "head_size": 32, "rope_size": 8}
    model = write_random(tmp_path / "base", as_ours(qwens_tokenizer()), **options)
    file, read = as_read_back(model, "q2_k")
    assert gap(read, file) < gap(model, file) / 3


def test_a_run_s_loss_is_measured_and_no_large_file_is_left(base):
    settings = {"context": 32, "steps": 2, "lora": 2, "val_fraction": 0.05, "device": "cpu"}
    run = gd.train(write(Path("a.txt"), PROSE), model=base, out="run", **settings)
    written, own = losses(run, "out/-日本 1.gguf", quantize="q4_k_m")
    assert 1e-4 < abs(written - own) < 0.5
    assert sum(map(len, contents("out").values())) < (base / "model.safetensors").stat().st_size / 5


def test_a_program_that_outlives_a_killed_export_does_not_touch_the_retry(base, tmp_path):
    """Its stand-in kills the export, and writes where it was told to once the retry has ended."""
    os.mkfifo("go")
    os.mkfifo("done")
    script = f'echo usage Q4_K_M\n[ $2 ] || exit\nexec >&- 2>&-\nkill -9 $PPID\nread _ <"{tmp_path}/go"\n'
    script += f'echo late >$2\necho >"{tmp_path}/done"\n'
    write(Path("bin", quantizer.PROGRAM), f"#!/bin/sh\n{script}").chmod(0o755)
    command = [sys.executable, "-m", "gpudrop", "export", base, "out/a.gguf", "--quantize=q4_k_m"]
    assert subprocess.run(command, env=os.environ | {"PATH": "bin"}).returncode == -signal.SIGKILL
    try:
        assert os.listdir("out") == ["a.gguf.partial"]
        gd.export(base, "out/a.gguf", quantize="q4_k_m")
    finally:
        Path("go").write_text("\n")
        Path("done").read_text()
    gd.export(base, "whole/a.gguf", quantize="q4_k_m")
    assert contents("out") == contents("whole")


def test_no_power_cut_loses_it_or_blocks_a_retry(tmp_path, monkeypatch):
    model = write_random(tmp_path / "base", ByteTokenizer(), layers=1)
    (root := tmp_path / "disk").mkdir()
    monkeypatch.chdir(root)
    trial = power_cuts.Trial("q4_k_m", power_cuts.Export(model, "new/out.gguf", quantize="q4_k_m"), root)
    chance = random.Random(0)
    for count in range(1, len(trial.recording.calls) + 1):
        trial.check(count, trial.recording.random_cut(count, chance))
    for left in trial.recording.torn_cuts():
        trial.check(len(trial.recording.calls), left)
