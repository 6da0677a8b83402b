import itertools

import pytest

import gpudrop as gd
from gpudrop.runs import loop
from tests.runs.tools import BOOK, GROUPED

SMALL = {"model": "bridge", "device": "cpu", "batch": 4, "steps": 6, "eval_every": 250}


@pytest.fixture
def book(tmp_path):
    """1,000 bytes of text."""
    path = tmp_path / "book.txt"
    path.write_bytes(BOOK)
    return path


@pytest.fixture
def train(book, tmp_path):
    """Trains a small model on the book, in a new folder each time."""
    folders = (tmp_path / f"run-{number}" for number in itertools.count())
    return lambda data=book, **changes: gd.train(data, **{"out": next(folders)} | SMALL | changes)


@pytest.fixture
def grouped(train):
    """Trains the smallest model, with dropout on and two microbatches an update."""
    return lambda *data, **changes: train(*data, **GROUPED | changes)


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    """Drawing takes longer than these runs do. The tests of the commands leave it on."""
    monkeypatch.setattr(loop, "report", lambda run: None)
