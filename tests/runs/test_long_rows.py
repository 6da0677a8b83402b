"""Runs whose rows are several tiles."""

import pytest

import gpudrop as gd
from gpudrop.autograd import tiles
from tests.data.tools import write
from tests.parallel.team import team
from tests.runs.tools import BOOK, GROUPED, outcome


def test_the_bits_are_the_same_resumed_and_recomputed(grouped, monkeypatch):
    whole = grouped(steps=3)
    monkeypatch.setattr(tiles, "LONGEST", 3)
    unbroken, run = grouped(steps=3), grouped(steps=3, stop_after=1, recompute="block")
    assert outcome(gd.resume(run, recompute="cheap")) == outcome(unbroken) != outcome(whole)


def train_on_ranks(data, **settings):
    return gd.train(data, **settings)


@pytest.mark.slow
@pytest.mark.posix("they start ranks with MPICH")
def test_the_bits_are_the_same_on_two_ranks_and_cut(train, tmp_path):
    """With the real size of a tile, which the other rank has too."""
    data = write(tmp_path / "long.txt", BOOK.decode(errors="ignore") * 9)
    settings = GROUPED | {"shape": {"layers": 2, "window": 16}, "context": 4100, "batch": 1, "steps": 2}
    settings["eval_every"] = 2
    alone = outcome(train(data, **settings))
    for cut in ("none", "1:2"):
        run = team(2).run(train_on_ranks, data, out=tmp_path / cut[0], cut=cut, **settings)
        assert outcome(run) == alone
