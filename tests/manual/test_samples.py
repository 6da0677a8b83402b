"""Today's manual: its samples run, and what it names exists."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from gpudrop import cli
from tests.manual import samples
from tests.manual.pages import PAGES, ROOT


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    samples.furnish(folder)
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


@pytest.fixture
def _among_the_files(furnished, tmp_path, monkeypatch):
    samples.enter(furnished, tmp_path, monkeypatch)


@pytest.mark.usefixtures("_among_the_files")
@pytest.mark.parametrize("code", samples.python_samples(PAGES))
def test_a_python_sample_runs_and_shows_or_checks_its_result(code, capsys):
    samples.assert_python_runs(code, capsys)


@pytest.mark.usefixtures("_among_the_files")
@pytest.mark.parametrize("block", samples.command_blocks(PAGES))
def test_the_commands_of_a_block_succeed_in_their_order(block, capsys):
    samples.assert_commands_succeed(block, capsys)


@pytest.mark.usefixtures("_among_the_files")
@pytest.mark.parametrize("settings", samples.settings_files(PAGES))
def test_a_settings_file_can_be_planned(settings):
    samples.assert_is_planned(settings)


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_the_example_in_a_command_s_help_is_one_of_the_manual_s(name):
    _, example = cli.COMMANDS[name]
    assert any(example in text for text in PAGES.values())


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
