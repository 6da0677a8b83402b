import dataclasses
import itertools
import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudrop as gd
from gpudrop.backend.ops import CHUNK
from gpudrop.backend.select import select
from gpudrop.backend.watch import watching
from gpudrop.dropout.policy import Policy
from gpudrop.model.architecture import Architecture
from gpudrop.model.weight import first_values
from gpudrop.parallel.launch import world
from gpudrop.parallel.leader import Leader
from gpudrop.parallel.shares import shares
from gpudrop.training.spec import JobSpec
from tests.parallel.team import elsewhere, on_ranks
from tests.parallel.tools import DEEP, WIDE, everything, uneven_batches


def both(config=WIDE, device="cpu", dtype="float32", **options):
    """The same trainer in one process and on all the ranks."""
    backend, model = select(device), Architecture(config)
    spec = JobSpec(
        model=model, card=backend.card, dtype=dtype, optimizer=gd.AdamW, dropout=Policy(0.2, 3), clip=0.5
    )
    spec, values = dataclasses.replace(spec, **options), list(first_values(model.weights, 1))
    return spec.trainer(backend, values), Leader(world(), spec, backend, values)


@pytest.mark.parametrize(
    ("ranks", "every", "lanes", "dtype"),
    [
        (2, 1, None, "float32"),
        (2, 5, 1, "float64"),
        (2, 11, None, "bfloat16"),
        (3, 2, None, "float16"),
        (3, 10, 7, "float64"),
        pytest.param(4, 9, None, "float32", marks=pytest.mark.thorough),
        pytest.param(4, 6, 3, "float32", marks=pytest.mark.thorough),
    ],
)
@on_ranks
def test_updates_and_evaluations_have_the_bits_of_one_process(ranks, every, lanes, dtype):
    alone, spread = both(dtype=dtype, every=every, lanes=lanes)
    for count in (2 * every + 1, every + every // 2):  # each ends in a short group
        batches = list(uneven_batches(count, seed=count))
        assert repr(spread.epoch(batches)) == repr(alone.epoch(batches))
        assert spread.evaluate(batches) == alone.evaluate(batches)
    assert everything(spread) == everything(alone)


@pytest.mark.parametrize(("device", "dtype"), [("cuda", "float64"), ("cuda", "float16")])
@on_ranks
def test_two_gpus_have_the_bits_of_one(device, dtype):
    alone, spread = both(dataclasses.replace(DEEP, width=13, layers=1), device, dtype, every=5)
    batches = list(uneven_batches(7))
    assert repr(spread.epoch(batches)) == repr(alone.epoch(batches))
    assert everything(spread) == everything(alone)


@pytest.mark.parametrize("ranks", [3])
@on_ranks
def test_snapshots_pass_both_ways_and_a_foreign_one_changes_nothing(ranks):
    alone, spread = both(every=2, optimizer=partial(gd.SGD, lr=0.1, momentum=0.9))
    start = spread.snapshot()
    alone.epoch(uneven_batches(4))
    spread.restore(alone.snapshot())
    with pytest.raises(gd.SnapshotError, match="another run"):
        spread.restore(dataclasses.replace(start, run="other"))
    assert spread.epoch(uneven_batches(2)) == alone.epoch(uneven_batches(2))
    assert everything(spread) == everything(alone)
    for trainer in (alone, spread):
        trainer.restore(start)
    assert everything(spread) == everything(alone)


def poison(member):
    """The last element belongs to the last rank, so no other sees it in its own share."""
    if world().rank == 1:
        member.model.parameters()["final_gain"].slot.add(
            member.link.backend.upload(np.full(13, np.inf, "f4"))
        )


def raise_the_flag(member):
    """As a loss or a dropout value does that is not finite, though the gradient is."""
    if world().rank == 1:
        member.trainer.updater.flag.write(np.ones(1))


def whole_weights(member):
    trainer = member.trainer
    return (
        gd.fingerprint(member.model.parameters()),
        trainer.dropout.cursor,
        trainer.loss_scale,
        trainer.updates,
    )


@pytest.mark.parametrize(
    ("ranks", "dtype", "fault"),
    [(3, "float32", poison), (3, "float16", poison), (3, "float16", raise_the_flag)],
)
@on_ranks
def test_all_ranks_act_alike_on_a_gradient_that_is_not_finite_on_one(ranks, dtype, fault):
    alone, spread = both(dtype=dtype, every=3)
    batches, before = list(uneven_batches(3)), whole_weights(spread.member)
    elsewhere(fault)
    if dtype == "float16":
        assert spread.epoch(batches)[0].skipped
        assert (spread.fingerprint(), spread.loss_scale) == (before[0], before[2] / 2)
    else:
        with pytest.raises(gd.NonFiniteError, match=r"^update 1 has"):
            spread.epoch(batches)
        assert whole_weights(spread.member) == before
        assert spread.epoch(batches) == alone.epoch(batches)
    assert elsewhere(whole_weights) == [whole_weights(spread.member)] * 2


def break_evaluation(member):
    member.trainer.passes.summed_loss = lambda batches, objective: 1 / 0


@on_ranks
def test_a_failure_elsewhere_is_raised_with_its_rank_and_a_snapshot_mends_the_trainer():
    alone, spread = both(every=2)
    start, batches = spread.snapshot(), list(uneven_batches(2))
    elsewhere(break_evaluation)
    with pytest.raises(gd.StateError, match=r"(?s)rank 1 failed: .*ZeroDivisionError"):
        spread.evaluate(batches)
    with pytest.raises(gd.StateError, match="restore a snapshot"):
        spread.epoch(batches)
    spread.restore(start)
    assert spread.epoch(batches) == alone.epoch(batches)


@on_ranks
def test_a_round_of_lanes_travels_while_the_next_one_computes():
    _, spread = both(DEEP, every=4)
    events, start = [], spread.member.link.start

    def noted(sends, receives):
        finish = start(sends, receives)
        events.append("start")
        return lambda: (events.append("wait"), finish())

    spread.member.link.start = noted
    with watching(lambda op, arguments, place: op.name == "tally" and events.append("step")):
        spread.epoch(uneven_batches(4))
    assert events == ["step", "start", "step", "wait", "start", "wait", "start", "wait"]


@on_ranks
def test_only_the_newest_trainer_is_served():
    (_, old), (_, new) = both(DEEP), both(DEEP)
    with pytest.raises(gd.StateError, match="only the newest trainer"):
        old.fingerprint()
    assert new.epoch(uneven_batches(1))


@given(st.integers(1, 200_000), st.integers(1, 3), st.integers(1, 12))
def test_shares_cover_every_element_once_and_part_between_chunks(vocab, layers, ranks):
    config = dataclasses.replace(WIDE, vocab_size=vocab, layers=layers)
    dealt = shares(Architecture(config), ranks, None)
    assert len(dealt) == ranks
    assert all(0 < share.size <= config.parameter_count / ranks + 2 * CHUNK for share in dealt)
    for name, shape in Architecture(config).shapes.items():
        pieces = [share.pieces[name] for share in dealt if name in share.pieces]
        assert (pieces[0].start, pieces[-1].stop) == (0, math.prod(shape))
        assert all(a.stop == b.start and b.start % CHUNK == 0 for a, b in itertools.pairwise(pieces))


def test_more_ranks_than_chunks_are_refused():
    with pytest.raises(gd.InputError, match="too small for 12 processes; it can be shared by at most 11"):
        gd.plan(model="reference", ranks=12)
