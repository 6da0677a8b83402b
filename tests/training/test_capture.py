import dataclasses
from collections import Counter

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend.watch import watching
from tests import emulator
from tests.support import TENSOR_CORE, bits, random_batch, state


def trainer_of(config=TENSOR_CORE, dtype=None, device="cuda", **options):
    model = gd.Decoder(config, device=device, dtype=dtype)
    settings = {"dropout": gd.Dropout(0.1, seed=1), "schedule": gd.CosineSchedule(2, 8, 0.01), "clip": 1}
    return gd.Trainer(model, gd.AdamW(model.parameters()), **settings | options)


@pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        "bfloat16",
        pytest.param("float64", marks=pytest.mark.thorough),
        pytest.param("float16", marks=pytest.mark.thorough),
    ],
    indirect=True,
)
@pytest.mark.parametrize("every", [1, 3])
def test_graphs_have_the_bits_of_eager_steps_with_a_changing_rate_and_evaluations_between(
    every, device, dtype
):
    def run(capture):
        trainer, seen = trainer_of(dtype=dtype, device=device, every=every, lanes=2, capture=capture), []
        for step in range(4 * every):
            seen.append(bits(trainer.step(random_batch(step)).loss))
            if step % 2:  # the last is large enough to move the arena under the graphs
                seen.append(trainer.evaluate([random_batch(0, rows=1 if step < 3 * every else 30)] * 2))
        trainer.epoch([random_batch(0)] * (every + 1))
        return seen, state(trainer)

    assert run(capture=True) == run(capture=False)


def test_each_replay_of_a_graph_draws_new_masks():
    trainer = trainer_of(schedule=lambda step: 0)
    assert len({float(trainer.step(random_batch(0)).loss) for _ in range(5)}) == 5


def test_a_failure_during_capture_leaves_a_usable_trainer(device, monkeypatch):
    plain, disturbed = trainer_of(device=device), trainer_of(device=device)
    disturbed.step(random_batch(0))
    with monkeypatch.context() as patch:
        patch.delattr("gpudrop.backend.ops.swiglu_backward")
        with pytest.raises(AttributeError):
            disturbed.step(random_batch(1))
    disturbed.step(random_batch(1))
    plain.epoch([random_batch(0), random_batch(1)])
    assert state(disturbed) == state(plain)


def test_a_watched_step_runs_eagerly():
    trainer, seen = trainer_of(), []
    trainer.epoch([random_batch(0)] * 3)
    with watching(lambda op, arguments, place: seen.append(op.name)):
        trainer.step(random_batch(0))
    assert {"embedding", "adamw"} <= {*seen}


@pytest.mark.emulated
def test_a_microbatch_is_one_graph_with_no_allocation_and_an_update_waits_once():
    ids = np.zeros((1, 512), int)
    with emulator.skipping_kernels():
        trainer = trainer_of(gd.DecoderConfig.preset("laptop", layers=2), every=4, lanes=2)
        trainer.epoch([gd.Batch(ids, ids)] * 12)
        emulator.stats.reset()
        for steps in (1, 2, 3):
            trainer.step(gd.Batch(ids, ids))
            assert (emulator.stats.graph_launches, emulator.stats.waits) == (steps, 0)
        trainer.step(gd.Batch(ids, ids))
        assert (emulator.stats.graph_launches, emulator.stats.allocations) == (5, 0)
        launches = emulator.stats.launches.total()
        trainer.fingerprint()
        assert (emulator.stats.waits, emulator.stats.launches.total()) == (1, launches)


@pytest.mark.emulated
def test_a_block_takes_at_most_28_launches_and_the_optimizer_one():
    def launches(layers):
        ids, config = np.zeros((1, 512), int), gd.DecoderConfig.preset("laptop", layers=layers)
        with emulator.skipping_kernels():
            trainer = trainer_of(dataclasses.replace(config, vocab_size=256))
            emulator.stats.reset()
            trainer.step(gd.Batch(ids, ids))
        return Counter(emulator.stats.launches) + Counter(gemm=emulator.stats.gemms)

    assert 0 < (launches(2) - launches(1)).total() <= 28
    assert sum(count for name, count in launches(2).items() if "adamw" in name) == 1


def test_a_failure_while_the_update_is_captured_tears_no_weights(monkeypatch):
    trainer = trainer_of()
    trainer.step(random_batch(0))
    before = state(trainer)
    with monkeypatch.context() as patch:
        patch.delattr(gd.AdamW, "_op")
        with pytest.raises(AttributeError):
            trainer.step(random_batch(1))
    assert state(trainer) == before


def test_a_failure_inside_the_update_s_graph_counts_as_half_changed_weights(monkeypatch):
    trainer = trainer_of(device="cpu")
    trainer.epoch([random_batch(0)] * 2)
    monkeypatch.delattr("gpudrop.backend.cpu.optimizers.checksums")
    with pytest.raises(NameError):
        trainer.step(random_batch(0))
    with pytest.raises(gd.StateError, match="half changed"):
        trainer.snapshot()
