import numpy as np
import pytest

from profiling import sampling


def test_each_kind_of_logits_is_timed_both_ways():
    assert [line.endswith("same tokens") for line in sampling.lines(3_000, 5)] == [True] * 4


def test_another_order_of_ties_ends_the_benchmark(monkeypatch):
    def highest_id_first(logits, count):
        return np.argsort(logits, kind="stable")[::-1][:count]

    monkeypatch.setattr("gpudrop.model.decoding._likeliest", highest_id_first)
    with pytest.raises(SystemExit, match="but a whole sort"):
        list(sampling.lines(3_000, 100))
