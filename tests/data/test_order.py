import itertools

import numpy as np
import pytest

from gpudrop.base.rng import Purpose, key, word
from gpudrop.data.corpus import Corpus, Stretches
from gpudrop.data.order import Shuffled, in_order
from gpudrop.data.packing import windows_of

CORPORA = [(100, [0]), (96, [0]), (97, [0]), (9, [0]), (100, [0, 1, 2, 40, 99])]


def counting(size, starts=(0,)):
    """A corpus in which each token is its own position."""
    return Corpus(np.arange(size), np.array(starts))


def targets_of(batches):
    for batch in batches:
        predicted = batch.targets != -100
        assert (batch.targets[predicted] == batch.inputs[predicted] + 1).all()
        yield from batch.targets[predicted].tolist()


@pytest.mark.parametrize(("size", "starts"), CORPORA)
def test_each_epoch_holds_every_target_once(size, starts):
    batches = Shuffled(counting(size, starts), rows=5, context=8, every=1, seed=3)
    count = batches.pace.microbatches()
    for epoch in range(4):
        taken = [batches.microbatch(epoch * count + place) for place in range(count)]
        assert sorted(targets_of(taken)) == sorted(set(range(size)) - set(starts))
        assert {batch.shape for batch in taken} == {batches.shape}


@pytest.mark.parametrize(("size", "starts"), CORPORA)
def test_evaluation_takes_every_target_once_and_in_order(size, starts):
    batches = in_order(counting(size, starts), rows=5, context=8)
    assert list(targets_of(batches)) == sorted(set(range(size)) - set(starts))


def test_attention_stops_at_the_end_of_a_document_and_of_the_corpus():
    corpus = counting(6, [0, 4])
    batch = corpus.batch(windows_of(corpus, 8).places([0], 1, shift=2))
    assert batch.inputs.tolist() == [[2, 3, 4, 5, 0, 1, 0, 0]]
    assert batch.targets.tolist() == [[3, -100, 5, -100, 1, 2, -100, -100]]
    assert [len(list(run)) for _, run in itertools.groupby(batch.documents[0])] == [2, 2, 2, 2]
    assert (batch.documents[0, 6:] < 0).all()


def test_a_microbatch_depends_on_its_index_and_not_on_what_came_before():
    first, second = (Shuffled(counting(100), rows=2, context=8, every=1, seed=3) for _ in range(2))
    forward = [first.microbatch(index).identity for index in range(20)]
    assert [second.microbatch(index).identity for index in reversed(range(20))] == forward[::-1]


@pytest.mark.parametrize(("seed", "epoch"), [(0, 0), (0, 2), (2**64 - 1, 1)])
def test_the_order_and_the_shift_come_from_their_own_streams(seed, epoch):
    order = sorted(range(10), key=lambda window: word(key(seed, Purpose.CORPUS_ORDER), 10 * epoch + window))
    shift = word(key(seed, Purpose.PACKING), epoch) % 8
    batch = Shuffled(counting(80), rows=10, context=8, every=1, seed=seed).microbatch(epoch)
    assert batch.inputs[:, 0].tolist() == [8 * window + shift for window in order]


def test_a_large_corpus_is_shuffled_a_pile_at_a_time_and_still_gives_every_target_once(monkeypatch):
    monkeypatch.setattr("gpudrop.data.order.PILE", 10)
    batches = Shuffled(counting(8 * 32), rows=5, context=8, every=1, seed=3)
    for epoch in range(2):
        taken = [batches.microbatch(7 * epoch + place) for place in range(7)]
        assert sorted(targets_of(taken)) == list(range(1, 8 * 32))
        assert np.ptp(taken[0].inputs) > 8 * 16


def test_microbatches_left_over_in_an_epoch_make_a_shorter_update():
    batches = Shuffled(counting(56), rows=1, context=8, every=4, seed=0)
    assert [batches.group(step) for step in (1, 2, 3, 4)] == [
        range(4),
        range(4, 7),
        range(7, 11),
        range(11, 14),
    ]
    assert [batches.epoch(step) for step in (1, 2, 3, 4)] == [1, 1, 2, 2]


@pytest.mark.parametrize(("at", "head", "tail"), [(3, [0], [0, 1, 5]), (4, [0], [0, 4]), (9, [0, 4, 8], [0])])
def test_a_split_keeps_the_bounds_of_documents(at, head, tail):
    whole = counting(12, [0, 4, 8])
    before, after = (
        Stretches(np.array([first]), np.array([end])).of(whole) for first, end in ((0, at), (at, 12))
    )
    assert (before.starts.tolist(), after.starts.tolist()) == (head, tail)
    assert [*before.tokens, *after.tokens] == list(range(12))


def test_the_identity_covers_tokens_and_bounds():
    corpora = [counting(12), counting(13), counting(12, [0, 4]), Corpus(np.arange(12) + 1, np.array([0]))]
    assert len({corpus.identity for corpus in corpora}) == 4
    assert counting(12).identity == corpora[0].identity
