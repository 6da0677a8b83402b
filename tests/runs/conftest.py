import itertools

import pytest

import gpudrop as gd

SMALL = {"model": "bridge", "device": "cpu", "batch": 4, "steps": 6}


@pytest.fixture
def book(tmp_path):
    """1,000 bytes of text."""
    path = tmp_path / "book.txt"
    path.write_bytes("".join(f"{n:03} is a café's line\n" for n in range(50)).encode()[:1000])
    return path


@pytest.fixture
def train(book, tmp_path):
    """Trains a small model on the book, in a new folder each time."""
    folders = (tmp_path / f"run-{number}" for number in itertools.count())
    return lambda data=book, **changes: gd.train(data, **{"out": next(folders)} | SMALL | changes)
