"""The last release's examples and its manual's samples are programs that users have. Today's code runs them."""

import re

import pytest

from tests.formats.tools import write_base
from tests.manual import samples
from tests.parallel.team import MPIEXEC
from tests.released import history
from tests.released.tools import ON, python

pytestmark = pytest.mark.released

COMMIT = history.RELEASES[history.LAST]
EXAMPLES, PAGES = {}, {}
if history.has_releases():
    EXAMPLES = history.files(COMMIT, "examples", ".py")
    PAGES = history.files(COMMIT, ".", ".md") | history.files(COMMIT, "docs", ".md")
    # Its samples use the tests' own emulator, which promises nothing to programs.
    PAGES = {path: text for path, text in PAGES.items() if path.stem != "emulator"}
SHORTENING = {"overfitting": ["book.txt", "runs/overfitting", 2], "train_on_gpu": [2]}


@pytest.fixture
def furnished(once):
    def make(folder):
        samples.furnish(folder)
        history.extract(COMMIT, folder, "examples")

    return once("manual", make)


@pytest.fixture
def _among_the_files(furnished, tmp_path, monkeypatch):
    samples.enter(furnished, tmp_path, monkeypatch)


def run_example(folder, name, device="cpu"):
    history.extract(COMMIT, folder, "examples")
    path = folder / "examples" / f"{name}.py"
    launcher = [MPIEXEC, "-n", "2"] if "mpiexec" in path.read_text("utf-8") else []
    return python(history.ROOT, folder, *ON[device], path, *SHORTENING.get(name, []), launcher=launcher)


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_the_releases_are_in_git_and_the_last_has_examples_and_samples():
    """Without them the other tests here would have no cases."""
    assert history.has_releases(), "these tests need a clone with its history"
    assert len(EXAMPLES) >= 10
    assert len(samples.python_samples(PAGES)) >= 15
    assert len(samples.command_blocks(PAGES)) >= 15


@pytest.mark.parametrize("name", [path.stem for path in EXAMPLES if path.stem != "train_on_gpu"])
def test_an_example_runs_on_the_cpu(name, tmp_path):
    (tmp_path / "book.txt").write_text(samples.BOOK)
    write_base(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")  # a folder wins over the Hub
    output = run_example(tmp_path, name)
    assert output
    assert not re.search(r"\b(nan|inf)\b|: False$", output, re.MULTILINE)


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["own_kernel", "train_on_gpu"])
def test_an_example_learns_on_the_gpu(name, tmp_path):
    first, last = losses(run_example(tmp_path, name, "cuda"))
    assert last < first


@pytest.mark.thorough
def test_the_fine_tune_still_learns_its_facts(tmp_path):
    """On the real SmolLM2, which it downloads."""
    output = run_example(tmp_path, "fine_tune")
    before, after = losses(output)
    assert after < before / 4
    assert "Vell? Orla Finch keeps it.\n" in output


@pytest.mark.usefixtures("_among_the_files")
@pytest.mark.parametrize("code", samples.python_samples(PAGES))
def test_a_python_sample_runs(code, capsys):
    samples.assert_python_runs(code, capsys)


@pytest.mark.usefixtures("_among_the_files")
@pytest.mark.parametrize("block", samples.command_blocks(PAGES))
def test_the_commands_of_a_block_succeed(block, capsys):
    samples.assert_commands_succeed(block, capsys)


@pytest.mark.usefixtures("_among_the_files")
@pytest.mark.parametrize("settings", samples.settings_files(PAGES))
def test_a_settings_file_can_be_planned(settings):
    samples.assert_is_planned(settings)
