"""Runs whose rows are several tiles."""

import pytest

import gpudrop as gd
from gpudrop.autograd import tiles
from tests.parallel.team import team
from tests.runs.tools import GROUPED, outcome

LONG = GROUPED | {"steps": 3, "eval_every": 3}


def with_tiles_of_3(command, *arguments, **settings):
    """Every rank runs this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "LONGEST", 3)
        return getattr(gd, command)(*arguments, **settings)


def test_the_bits_are_the_same_resumed_and_recomputed(book, tmp_path):
    unbroken = with_tiles_of_3("train", book, out=tmp_path / "unbroken", **LONG)
    run = with_tiles_of_3("train", book, out=tmp_path / "broken", stop_after=1, recompute="block", **LONG)
    assert outcome(with_tiles_of_3("resume", run, recompute="cheap")) == outcome(unbroken)
    assert outcome(gd.train(book, out=tmp_path / "whole", **LONG)) != outcome(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("cut", ["none", "1:2"])
def test_the_bits_are_the_same_on_two_ranks(book, tmp_path, cut):
    settings = LONG | {"shape": {"layers": 2}}
    alone = with_tiles_of_3("train", book, out=tmp_path / "alone", **settings)
    run = team(2).run(with_tiles_of_3, "train", book, out=tmp_path / "ranks", cut=cut, **settings)
    assert outcome(run) == outcome(alone)
