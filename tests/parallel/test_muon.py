"""Muon's matrices stay whole, and have the bits of one process wherever they are."""

import dataclasses
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudrop as gd
from gpudrop.backend.dry import DryBackend
from gpudrop.memory.footprint import footprint
from gpudrop.model.architecture import Architecture
from gpudrop.parallel.links import DryRanks
from gpudrop.parallel.member import Member
from gpudrop.parallel.shares import shares
from tests.memory.test_footprint import LAPTOP, planned
from tests.parallel.team import on_ranks
from tests.parallel.test_cut import history, uncut
from tests.parallel.test_sharding import both
from tests.parallel.tools import DEEP, WIDE, everything, uneven_batches

MUON = {"optimizer": gd.Muon, "uses_muon": True}
# Its feed-forward's matrices are two chunks each.
BROAD = dataclasses.replace(DEEP, ffn_width=2_900)


@pytest.mark.parametrize(
    ("ranks", "config", "device", "dtype"),
    [
        (3, WIDE, "cpu", "float16"),
        (2, BROAD, "cpu", "float32"),
        pytest.param(2, DEEP, "cuda", "bfloat16", marks=pytest.mark.thorough),
    ],
)
@on_ranks
def test_ranks_have_the_bits_of_one_process_and_pass_snapshots_to_it(ranks, config, device, dtype):
    alone, spread = both(config, device, dtype, every=2, **MUON)
    assert repr(spread.epoch(uneven_batches(3))) == repr(alone.epoch(uneven_batches(3)))
    assert everything(spread) == everything(alone)
    alone.epoch(uneven_batches(1))
    spread.restore(alone.snapshot())
    assert repr(spread.epoch(uneven_batches(1))) == repr(alone.epoch(uneven_batches(1)))
    assert everything(spread) == everything(alone)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks
def test_a_cut_has_them_too(device):
    options = {
        "seed": 4,
        "device": device,
        "dtype": "float32",
        "dropout": gd.Dropout(0.3, seed=2),
        "clip": 0.1,
    }
    trainer = gd.CutTrainer(DEEP, gd.Cut(range(1, 2)), partial(gd.Muon, lr=0.01), **options)
    assert history(trainer, 2) == history(uncut(device, parts=partial(gd.Muon, lr=0.01)), 2)


@given(st.integers(1, 200_000), st.integers(1, 20_000), st.integers(1, 20))
def test_no_share_parts_a_matrix(vocab, width, ranks):
    spec = planned(dataclasses.replace(WIDE, vocab_size=vocab, ffn_width=width), **MUON)
    dealt = shares(spec.model, ranks, None, spec.kept_whole)
    assert len(dealt) == ranks
    assert min(share.size for share in dealt) > 0
    assert sum(share.size for share in dealt) == spec.model.parameter_count
    for name in Architecture(WIDE).weights.keys() - {"embedding", "head"}:
        assert sum(name in share.pieces for share in dealt) == 1


def test_a_part_of_a_matrix_is_refused():
    spec = planned(LAPTOP, optimizer=gd.Muon, ranks=3)
    with pytest.raises(gd.InputError, match=r"Muon needs the whole of 'blocks\."):
        Member(DryRanks(1, 3), spec, DryBackend(spec.card), spec.new_dropout())


def test_the_plan_is_that_of_the_fullest_rank_though_its_share_is_not_the_largest():
    config = dataclasses.replace(LAPTOP, layers=2, vocab_size=8192, tied=False)
    spec = planned(config, ranks=4, batch=4, every=4, freeze=("embedding",), **MUON)
    sizes = [share.size for share in shares(spec.model, 4, None, spec.kept_whole)]
    assert sizes[-1] < max(sizes)
    assert footprint(spec).of("moments") >= 8 * sizes[-1]  # the last has only the head, with two moments
