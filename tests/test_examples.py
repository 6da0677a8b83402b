import re
import runpy

import numpy as np
import pytest

import gpudrop as gd
from tests.data.tools import jsonl, write
from tests.parallel.team import MPIEXEC, python, run
from tests.peers.tools import assert_same_in_transformers
from tests.support import BRIDGE, EXAMPLES, bits


@pytest.fixture
def output_of(capsys, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_every_example_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in EXAMPLES.glob("*.py"))


def test_tour(output_of):
    trainer, by_hand = (line.split(": ")[1] for line in output_of("tour").splitlines()[:2])
    assert trainer == by_hand
    assert float(trainer.split()[0]) == pytest.approx(BRIDGE["updates"][0]["loss"], rel=1e-12)


def test_dropout_and_replay(output_of):
    output = output_of("dropout_and_replay")
    assert output.count("[ 0. -8.  0.  0.]") == output.count(": True") == 2
    assert "refused: the tickets were issued for another batch" in output


def test_toolkit(output_of):
    first, last = losses(output_of("toolkit"))
    assert last < first / 10


def test_custom_model(output_of):
    before, after = losses(output_of("custom_model"))
    assert after < before / 10


def test_own_block(output_of):
    first, last = losses(output := output_of("own_block"))
    assert last < first / 4
    assert "['attention_dropout', 'hidden_dropout', 'ffn_dropout']" in output


def test_own_recurrence(device):
    code, ids = EXAMPLES / "own_recurrence.py", np.arange(1, 12)[None]
    assert len(code.read_text().splitlines()) <= 40
    model = gd.Decoder(gd.DecoderConfig.preset("bridge"), code=code, device=device, dtype="float64")
    packed = model.forward(gd.Batch(ids, documents=[[0] * 4 + [1] * 7]), mode="eval").logits.numpy()
    np.testing.assert_allclose(packed[:, 4:], model.logits(ids[:, 4:]).numpy(), atol=1e-12)
    cache, text = model.cache(), ids[:, 4:]
    for end in (3, 4, 5, 7):
        found = model.decode(text[:, cache.length : end], cache).numpy()
        np.testing.assert_allclose(found, packed[:, 3 + end], atol=1e-12)
    assert cache.nbytes == 2 * 16 * 8


@pytest.mark.slow
def test_a_run_of_the_recurrent_example_resumes_with_the_same_bits(tmp_path, monkeypatch):
    code = EXAMPLES / "own_recurrence.py"
    monkeypatch.setattr("gpudrop.runs.loop.report", lambda run: None)
    data = write(tmp_path / "a.jsonl", jsonl({"text": f"line {n}"} for n in range(20)))
    settings = {"model": "bridge", "steps": 2, "batch": 1, "dropout": 0.1, "code": code, "device": "cpu"}
    whole = gd.train(data, out=tmp_path / "whole", **settings)
    broken = gd.resume(gd.train(data, out=tmp_path / "broken", stop_after=1, **settings), code=code)
    weights = [gd.load(run, code=code, device="cpu").parameters() for run in (whole, broken)]
    assert all(bits(weights[0][name]) == bits(weights[1][name]) for name in weights[0])


def test_own_objective(output_of, tmp_path, monkeypatch):
    monkeypatch.setattr("gpudrop.backend.select.why_no_cuda", lambda: "the emulated GPU is slower")
    monkeypatch.setattr("gpudrop.runs.loop.report", lambda run: None)
    monkeypatch.chdir(tmp_path)
    assert output_of("own_objective").startswith("Score(loss=")
    assert len((EXAMPLES / "own_objective.py").read_text().splitlines()) < 25


def test_own_kernel(output_of):
    first, last = losses(output := output_of("own_kernel"))
    assert last < first / 4
    assert output.startswith("on cuda")


@pytest.mark.thorough
@pytest.mark.peers
def test_fine_tune(output_of, tmp_path):
    output = output_of("fine_tune", str(tmp_path), "cpu")
    before, after = losses(output)
    assert after < before / 4
    assert "Vell? Orla Finch keeps it.\n" in output
    assert_same_in_transformers(tmp_path / "run", tmp_path / "model", atol=1e-3)


@pytest.mark.peers
def test_lora(output_of, tmp_path):
    before, after = output_of("lora", str(tmp_path), "cpu").split("after:")
    assert ("Tessaly Cross" in before, "Tessaly Cross" in after) == (False, True)
    assert (tmp_path / "adapter" / "adapter_config.json").exists()


@pytest.mark.thorough
@pytest.mark.peers
def test_dpo(output_of, tmp_path):
    before, after = map(int, re.findall(r"(\d+)%", output_of("dpo", str(tmp_path), "0", "cpu")))
    assert after > before + 25


@pytest.mark.thorough
@pytest.mark.peers
def test_grpo(output_of, tmp_path):
    before, after = map(int, re.findall(r"(\d+)%", output_of("grpo", str(tmp_path), "0", "cpu")))
    assert after > before + 25


def test_cut():
    ended = run(MPIEXEC, "-n", 2, *python(), "examples.cut")
    cut, uncut = (line.split(": ")[1] for line in ended.stdout.splitlines())
    assert (cut, ended.returncode) == (uncut, 0)
    assert cut.startswith("3 updates")


def test_train_on_gpu(output_of):
    first, *_, last = losses(output_of("train_on_gpu", "3"))
    assert last < first


def test_overfitting(output_of, tmp_path, monkeypatch):
    monkeypatch.setattr("gpudrop.backend.select.why_no_cuda", lambda: "the emulated GPU would take minutes")
    monkeypatch.setattr("gpudrop.runs.loop.report", lambda run: None)
    (text := tmp_path / "text.txt").write_text("".join(f"{n} is one more line\n" for n in range(100)))
    last = losses(output_of("overfitting", str(text), str(tmp_path), "4"))[1::2]
    assert len(set(last)) == 4
    assert (tmp_path / "overfitting.png").read_bytes().startswith(b"\x89PNG")
