"""The Colab notebook, cell by cell, in an environment that has gpudrop's dependencies and not gpudrop."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import gguf
import pytest

from profiling import gpu_check
from tests.formats.tools import write_random
from tests.formats.vocabularies import LIBRARIES, as_ours
from tests.support import EXAMPLES

CELLS = json.loads((EXAMPLES / "colab.ipynb").read_text("utf-8"))["cells"]
PARAMETERS, *CODE = ("".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "code")


def test_its_check_is_the_short_one():
    names = {}
    exec(PARAMETERS, names)
    _, *steps = names["CHECK"].split()
    assert steps == list(gpu_check.STEPS)[:5]
    assert sum(gpu_check.LIMITS[gpu_check.STEPS[step]] for step in steps) <= 600


def test_with_no_repository_it_stops_before_it_runs_anything(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(ValueError, match="REPOSITORY is empty: put gpudrop's git address"):
        exec("\n".join([PARAMETERS, *CODE]), {})


@pytest.mark.wheel
def test_it_goes_from_the_last_commit_to_a_gguf_file_and_a_result_to_send(tmp_path):
    venv, content = tmp_path / "venv", tmp_path / "content"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "colab.pth").write_text(sysconfig.get_path("purelib"))  # whose own .pth files are not read
    model = write_random(content / "base", as_ours(LIBRARIES["smollm2"]()), layers=1, context=256)
    small = {"REPOSITORY": EXAMPLES.parent.as_uri(), "MODEL": str(model), "DEVICE": "cpu"}
    small["CHECK"] = "--steps packages"  # tests/profiling has the others, on the emulated GPU
    cells = [PARAMETERS, f"globals().update({small!r})", *CODE]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ended = subprocess.run(
        [venv / "bin" / "python", "-c", "\n".join(cells)],
        cwd=content,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert (packages / "gpudrop" / "_kernels").is_dir()
    losses = [
        json.loads(line)["loss"]
        for line in Path(content, "runs/tuned/metrics.jsonl").read_text().splitlines()
    ]
    assert losses[-1] < losses[0] - 0.5
    assert "Q8_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(content / "tuned.gguf").tensors}
    assert "ollama create tuned -f tuned.Modelfile" in ended.stdout
    assert json.loads((content / "gpu-check.json").read_text())["steps"]["packages"]["status"] == "passed"
