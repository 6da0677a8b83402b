"""Runs with dropout at every kind of site, and on schedules."""

import pytest

import gpudrop as gd
from tests.parallel.team import team
from tests.runs.tools import column, outcome, snapshot

EVERYWHERE = {
    "dropout": "1:0,4:0.3",
    "attention_dropout": "2:0.4,3:0.1",
    "embedding_dropout": 0.2,
    "every": 2,
    "steps": 4,
    "eval_every": 4,
    "batch": 2,
}


def train_on_ranks(data, **settings):
    return gd.train(data, **settings)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)], indirect=True)
def test_the_bits_are_the_same_resumed_recomputed_and_branched(train, device):
    unbroken = train(**EVERYWHERE, device=device, save_every=2, keep=9)
    run = train(**EVERYWHERE, device=device, stop_after=1, recompute="block")
    gd.resume(run, stop_after=3, recompute="cheap")
    assert outcome(gd.resume(run, recompute="none")) == outcome(unbroken)
    assert outcome(gd.train(from_run=snapshot(unbroken, 2))) == outcome(unbroken)


@pytest.mark.parametrize("cut", ["none", "1:2"])
@pytest.mark.posix("they start ranks with MPICH")
def test_so_they_are_on_two_ranks_and_cut(train, book, tmp_path, cut):
    settings = EVERYWHERE | {"model": "bridge", "device": "cpu", "out": tmp_path / "ranks", "cut": cut}
    assert outcome(team(2).run(train_on_ranks, book, **settings)) == outcome(train(**EVERYWHERE))


@pytest.mark.parametrize("name", ["dropout", "attention_dropout", "embedding_dropout"])
def test_a_branch_may_put_each_on_a_schedule_that_counts_its_parent_s_updates(train, name):
    plain = train(steps=4, save_every=2, keep=9)
    branch = gd.train(from_run=snapshot(plain, 2), **{name: {3: 0, 4: 0.5}})
    assert getattr(branch.record.settings, name) == "3:0.0,4:0.5"
    same = [a == b for a, b in zip(column(branch, "fingerprint"), column(plain, "fingerprint"), strict=True)]
    assert same == [True, True, True, False]
    again = gd.replay(branch, 4)
    assert again.mismatch is None
    assert {(ticket.p, ticket.update) for ticket in again.tickets[0]} == {(0.5, 4)}


def test_each_is_part_of_the_run_s_identity_unless_it_is_off(train):
    changes = [
        {"attention_dropout": 0.1},
        {"embedding_dropout": 0.1},
        {"dropout": 0.1},
        {"dropout": "1:0.1,2:0"},
    ]
    identities = [train(steps=1, **change).record.identity for change in ({}, *changes)]
    assert len(set(identities)) == 5
    assert train(steps=1, attention_dropout="1:0,9:0").record.identity == identities[0]
