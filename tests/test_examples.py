import re
import runpy

import pytest

from tests.parallel.team import MPIEXEC, python, run
from tests.peers.tools import assert_same_in_transformers
from tests.support import BRIDGE, EXAMPLES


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
