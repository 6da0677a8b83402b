from pathlib import Path
from typing import NamedTuple

import pytest

from gpudrop.cli import main
from tests.support import words_of


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _folder_with_a_book(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    Path("book.txt").write_bytes(b"".join(b"%03d is one more line\n" % n for n in range(200)))


@pytest.fixture
def gpudrop(capsys):
    """Runs a command line in this process."""

    def run(line: str) -> Result:
        with pytest.raises(SystemExit) as stop:
            main(words_of(line))
        return Result(stop.value.code, *capsys.readouterr())

    return run
