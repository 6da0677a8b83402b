import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend import ops
from gpudrop.base import rng
from tests.support import (
    BRIDGE,
    BRIDGE_BATCH,
    TENSOR_CORE,
    backward,
    bits,
    bridge_trainer,
    ctrl_c,
    gradients,
    random_batch,
    state,
    weights,
)


def test_the_bridge_updates_are_the_published_ones(device):
    trainer = bridge_trainer(device)
    for expected in BRIDGE["updates"]:
        result = trainer.step(BRIDGE_BATCH)
        assert float(result.loss) == pytest.approx(expected["loss"], rel=0, abs=BRIDGE["tolerance"])
        assert result.grad_norm == pytest.approx(expected["grad_norm"], rel=0, abs=BRIDGE["tolerance"])
        assert trainer.dropout.cursor == expected["cursor"]
        assert f"{rng.word(trainer.dropout.policy.key, trainer.dropout.cursor):016x}" == expected["next_word"]


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_the_trainer_equals_the_hand_written_loop_bit_for_bit(device, dtype):
    model, by_hand = (gd.Decoder(TENSOR_CORE, device=device, dtype=dtype) for _ in range(2))
    schedule = gd.CosineSchedule(2, 4, 0.01)
    trainer = gd.Trainer(
        model, gd.AdamW(model.parameters()), dropout=gd.Dropout(0.2, seed=1), clip=1, schedule=schedule
    )
    optimizer, dropout = gd.AdamW(by_hand.parameters()), gd.Dropout(0.2, seed=1)
    for step in (1, 2, 3):
        batch = random_batch(step, rows=step)
        result, out = trainer.step(batch), backward(by_hand, batch, dropout)
        norm = gd.clip_grad_norm(by_hand.parameters(), 1)
        optimizer.lr = schedule(step)
        optimizer.step()
        optimizer.zero_grad()
        assert (bits(result.loss), result.grad_norm, result.update.lr) == (bits(out.loss), norm, optimizer.lr)
        assert bits(weights(model)) == bits(weights(by_hand))
        assert norm > 1


def test_each_step_s_loss_outlives_the_steps_after_it(device):
    trainer = bridge_trainer(device)
    results = [trainer.step(BRIDGE_BATCH) for _ in BRIDGE["updates"]]
    assert [float(r.loss) for r in results] == pytest.approx([update["loss"] for update in BRIDGE["updates"]])


def test_evaluating_and_sampling_change_no_bit_of_a_run(device):
    plain, watched = bridge_trainer(device, every=2), bridge_trainer(device, every=2)
    for step in range(4):
        for trainer in (plain, watched):
            trainer.step(random_batch(step))
        watched.evaluate([random_batch(9, rows=3 + step, length=16)])
        list(watched.model.generate([1], max_tokens=2))
    assert state(watched) == state(plain)


def test_evaluation_is_the_mean_over_all_targets(device):
    trainer, batches = bridge_trainer(device), [random_batch(0, 1, 3), gd.Batch([[1]]), random_batch(1, 3, 5)]
    losses = [float(trainer.model.forward(batch, mode="eval").loss) for batch in batches]
    result = trainer.evaluate(iter(batches))
    assert result == gd.Evaluation(pytest.approx((3 * losses[0] + 15 * losses[2]) / 18), 18)
    assert result == gd.evaluate(trainer.model, batches)
    with pytest.raises(gd.InputError, match="no targets"):
        trainer.evaluate(batches[1:2])


def test_a_failed_forward_leaves_the_open_group_as_it_was(device):
    plain, disturbed = bridge_trainer(device, every=2), bridge_trainer(device, every=2)
    for step in range(2):
        with pytest.raises(gd.InputError, match="ids are 0 to 265"):
            disturbed.step(gd.Batch([[1, 266, 1]], BRIDGE["targets"]))
        for trainer in (plain, disturbed):
            trainer.step(random_batch(step, 1, 3))
    assert state(disturbed) == state(plain)


@pytest.mark.parametrize("op", ["embedding_backward", "fold", "clip_factor"])
@pytest.mark.parametrize("failure", [gd.OutOfMemoryError, KeyboardInterrupt])
def test_after_a_later_failure_the_group_is_redone_with_the_same_bits(op, failure, device, monkeypatch):
    def fail(*arguments):
        raise failure

    batches = [random_batch(step) for step in range(6)]
    plain, disturbed = (bridge_trainer(device, every=3, capture=False) for _ in range(2))
    plain.epoch(batches)
    for batch in batches[:4]:
        disturbed.step(batch)
    with monkeypatch.context() as patch:
        patch.setattr(ops, op, fail)
        with pytest.raises(failure):
            disturbed.epoch(batches[4:])
    assert (disturbed.batches, disturbed.dropout.cursor, gradients(disturbed.model).any()) == (
        3,
        3 * 896,
        False,
    )
    disturbed.epoch(batches[3:])
    assert state(disturbed) == state(plain)


def test_ctrl_c_inside_an_update_waits_for_its_end(device, monkeypatch):
    plain, disturbed, launch = bridge_trainer(device), bridge_trainer(device), gd.AdamW.launch
    plain.step(BRIDGE_BATCH)
    with ctrl_c() as press:
        monkeypatch.setattr(gd.AdamW, "launch", lambda *arguments: (launch(*arguments), press()))
        with pytest.raises(KeyboardInterrupt):
            disturbed.step(BRIDGE_BATCH)
    assert state(disturbed) == state(plain)


def test_half_changed_weights_are_never_trained_on_or_saved(device, monkeypatch):
    trainer = bridge_trainer(device)
    snapshot = trainer.snapshot()
    with monkeypatch.context() as patch:
        patch.delattr("gpudrop.optim.optimizers.Optimizer.advance")
        with pytest.raises(AttributeError):
            trainer.step(BRIDGE_BATCH)
    for call in (trainer.snapshot, lambda: trainer.step(BRIDGE_BATCH)):
        with pytest.raises(gd.StateError, match="restore a snapshot"):
            call()
    trainer.restore(snapshot)
    assert float(trainer.step(BRIDGE_BATCH).loss) == pytest.approx(BRIDGE["updates"][0]["loss"])


def test_dropping_a_trainer_frees_its_memory_with_no_garbage_collector():
    gc.disable()
    try:
        trainer = bridge_trainer("cpu")
        result = trainer.step(BRIDGE_BATCH)
        held = [
            weakref.ref(trainer.model.network.arena()._memory),
            weakref.ref(trainer.model.parameters()["embedding"].store),
        ]
        del trainer
        assert [reference() for reference in held] == [None, None]
        assert np.isfinite(float(result.loss))
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *[
            ({"every": every}, "every must be a whole number of at least 1")
            for every in (0, -1, 1.5, 2.0, True)
        ],
        ({"lanes": 0}, "lanes"),
        ({"dropout": 0.1}, "gpudrop.Dropout"),
        ({"schedule": 0.1}, "schedule is a function"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(gd.InputError, match=cause):
        bridge_trainer("cpu", **options)


def test_gradients_that_a_trainer_did_not_make_never_enter_its_update(device):
    plain, disturbed = bridge_trainer(device, every=2), bridge_trainer(device, every=2)
    model = disturbed.model
    gd.Trainer(model, gd.SGD([model.parameters()["final_gain"]], 0)).epoch([BRIDGE_BATCH] * 3)
    assert not gradients(model).any()
    backward(model, BRIDGE_BATCH)
    disturbed.step(BRIDGE_BATCH)
    with pytest.raises(gd.StateError, match="a trainer is summing"):
        backward(model, BRIDGE_BATCH)
    disturbed.step(BRIDGE_BATCH)
    plain.epoch([BRIDGE_BATCH] * 2)
    assert state(disturbed) == state(plain)


def test_threads_that_share_a_model_take_turns():
    model = bridge_trainer("cpu").model

    def text(seed):
        return list(model.generate([seed], max_tokens=40, seed=seed))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, range(4))) == list(map(text, range(4)))


def test_a_float16_model_has_a_loss_scale_even_if_only_its_gains_train():
    model = gd.Decoder(TENSOR_CORE, device="cpu", dtype="float16")
    assert gd.Trainer(model, gd.SGD([model.parameters()["final_gain"]])).loss_scale > 1


def test_a_clip_of_zero_is_none_as_on_the_command_line():
    def trained(clip):
        model = gd.Decoder(gd.DecoderConfig.preset("bridge"), device="cpu")
        trainer = gd.Trainer(model, gd.SGD(model.parameters()), clip=clip)
        trainer.step(random_batch(0, 1, 3))
        return trainer.run, trainer.fingerprint()

    assert trained(0) == trained(None) != trained(0.01)
