"""A run prepares each microbatch while the device works on what came before."""

import pickle

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.data.order import Shuffled
from gpudrop.model import batch
from tests import emulator
from tests.runs.tools import column
from tests.support import random_batch


@pytest.mark.emulated
@pytest.mark.parametrize("every", [1, 2])
def test_each_microbatch_is_cut_and_packed_once_before_the_wait_for_the_device(grouped, monkeypatch, every):
    events = []

    def note(name):
        events.append((name, emulator.stats.graph_launches, emulator.stats.waits))

    def noting(name, function):
        return lambda *arguments: (note(name), function(*arguments))[1]

    class Marker(gd.Callback):
        def on_update(self, metrics):
            note(metrics.step)

    monkeypatch.setattr(Shuffled, "microbatch", noting("cut", Shuffled.microbatch))
    monkeypatch.setattr(batch, "buckets", noting("packed", batch.buckets))
    grouped(device="cuda", every=every, steps=5, eval_every=0, save_every=0, callbacks=[Marker()])

    third, fourth = (next(i for i, event in enumerate(events) if event[0] == step) for step in (3, 4))
    _, graphs, waits = events[third]
    within = [
        (name, launched - graphs, waited - waits) for name, launched, waited in events[third + 1 : fourth + 1]
    ]
    second = [("cut", 1, 0), ("packed", 1, 0)] * (every - 1)
    assert within == [*second, ("cut", every + 1, 0), ("packed", every + 1, 0), (4, every + 1, 1)]


def test_a_microbatch_that_cannot_be_read_does_not_cost_the_update_before_it(grouped, monkeypatch):
    unbroken, microbatch, seen = grouped(every=1, steps=4), Shuffled.microbatch, []

    def unreadable(batches, index):
        if index == 2:
            raise gd.InputError("the disk is gone")
        return microbatch(batches, index)

    class Marker(gd.Callback):
        def on_update(self, metrics):
            seen.append(metrics.fingerprint)

    monkeypatch.setattr(Shuffled, "microbatch", unreadable)
    with pytest.raises(gd.InputError, match="the disk is gone"):
        grouped(every=1, steps=4, callbacks=[Marker()])
    assert seen == column(unbroken, "fingerprint")[:2]


def test_a_prepared_batch_is_sent_to_other_ranks_at_its_own_size():
    plain, prepared = random_batch(0), batch.prepacked(random_batch(0))
    expected, sent = batch.pack(plain), pickle.dumps(prepared)
    assert len(sent) == len(pickle.dumps(plain))
    assert np.array_equal(batch.pack(pickle.loads(sent)), expected)
    assert np.array_equal(batch.pack(prepared), expected)
