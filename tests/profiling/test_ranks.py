import itertools

import pytest

from profiling import ranks

pytestmark = pytest.mark.thorough

TOY = {"device": "cpu", "ranks": 2, "model": "bridge", "every": 4, "steps": 2, "rounds": 1}


def test_both_sides_are_timed_after_their_warm_up():
    assert {count: len(times) for count, times in ranks.compare(**TOY).items()} == {1: 2, 2: 2}


def test_other_bits_end_the_benchmark(monkeypatch):
    bits = itertools.count()
    monkeypatch.setattr(ranks, "updates", lambda *_: [{"seconds": 1, "fingerprint": next(bits)}])
    with pytest.raises(SystemExit, match="different bits"):
        ranks.compare(**TOY)
