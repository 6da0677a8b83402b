import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend.watch import watching
from tests.support import GROUPED, random_batch


def passes_for_a_true_fingerprint(trainer):
    """How many separate passes over weights the trainer's fingerprint takes."""
    seen = []
    with watching(lambda op, arguments, place: seen.append(op.name)):
        found = trainer.fingerprint()
    assert found == gd.fingerprint(trainer.model.parameters())
    return seen.count("fingerprint")


@pytest.mark.parametrize("kind", [gd.AdamW, gd.SGD])
def test_an_update_brings_its_fingerprint_along(device, dtype, kind):
    model = gd.Decoder(GROUPED, device=device, dtype=dtype)
    trainer = gd.Trainer(model, kind(model.parameters()))
    assert passes_for_a_true_fingerprint(trainer) == 1
    for step in range(3):
        trainer.step(random_batch(step))
        assert passes_for_a_true_fingerprint(trainer) == 0


def test_weights_that_change_behind_the_trainer_are_read_again(device):
    model = gd.Decoder(GROUPED, device=device)
    optimizer = gd.AdamW(model.parameters())
    trainer = gd.Trainer(model, optimizer)
    start, gain = trainer.snapshot(), model.parameters()["final_gain"]
    for change in (
        lambda: gain.assign(np.full(gain.shape, 2)),
        optimizer.step,
        lambda: trainer.restore(start),
    ):
        trainer.step(random_batch(0))
        change()
        assert [passes_for_a_true_fingerprint(trainer) for _ in range(2)] == [1, 0]


def test_parts_in_another_order_and_frozen_weights_keep_the_fingerprint_of_the_model(device):
    model = gd.Decoder(GROUPED, device=device)
    frozen, *others = model.parameters().values()
    trainer = gd.Trainer(model, [gd.AdamW(others[:4:-1]), gd.Part(gd.SGD(others[:5], lr=0.1), every=2)])
    passes = []
    for step in range(5):
        if step == 3:
            frozen.assign(frozen.numpy() / 2)
        trainer.step(random_batch(step))
        passes.append(passes_for_a_true_fingerprint(trainer))
    assert passes == [2, 0, 0, 1, 0]
