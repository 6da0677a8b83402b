import pytest

from gpudrop.backend.select import select
from profiling import updates

pytestmark = pytest.mark.peers


def test_pytorch_makes_the_same_updates_and_every_side_is_timed():
    rows = {row["name"]: row for row in updates.compare("toy", select("cpu"), mode=None, rounds=2)}
    assert [row["repeats"] for row in rows.values()] == [2] * 4
    assert rows["toy: torch eager"]["difference"] < 1e-5


def test_a_rival_that_computes_something_else_ends_the_benchmark(monkeypatch):
    monkeypatch.setattr("profiling.torch_decoder.rotate", lambda x, turns: x)
    with pytest.raises(SystemExit, match="torch eager computes"):
        list(updates.compare("toy", select("cpu"), mode=None, rounds=1))
