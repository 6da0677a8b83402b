import numpy as np
import pytest

import gpudrop as gd
from tests.support import GROUPED, backward, bits, ctrl_c, gradients, random_batch, state, weights


def decoder(device, dtype="float64"):
    return gd.Decoder(GROUPED, device=device, dtype=dtype)


def plain_descent(model, **options):
    """At rate 1 the change of the weights is the raw gradient, where Adam would hide a constant factor."""
    return gd.Trainer(model, gd.SGD(model.parameters(), 1), **options)


def joined(batches):
    return gd.Batch(np.vstack([b.inputs for b in batches]), np.vstack([b.targets for b in batches]))


def uneven_rows(counts):
    rows = [random_batch(seed, 1, 32) for seed in range(len(counts))]
    return [
        gd.Batch(row.inputs, np.where(np.arange(32) < n, row.targets, -100))
        for row, n in zip(rows, counts, strict=True)
    ]


class Linear:
    """A model whose gradient is its batch: a pair of a vector and a count of targets."""

    def __init__(self, device, dtype="float64"):
        self.a, self.b = (gd.tensor([0.0], dtype=dtype, device=device, requires_grad=True) for _ in range(2))

    def parameters(self):
        return {"a": self.a, "b": self.b}

    def forward(self, batch, *, mode, dropout):
        (slope_a, slope_b), count = batch
        return gd.Output((self.a * slope_a + self.b * slope_b).sum(), count)


@pytest.mark.parametrize("every", [1, 2, 4])
def test_a_group_divides_once_by_its_targets(every, device):
    rows, model, whole = uneven_rows([1, 3, 17, 32]), decoder(device), decoder(device)
    expected = backward(whole, joined(rows))
    (update,) = plain_descent(model, every=every).epoch(
        joined(rows[i : i + 4 // every]) for i in range(0, 4, 4 // every)
    )
    np.testing.assert_allclose(weights(whole) - weights(model), gradients(whole), rtol=0, atol=1e-10)
    assert (update.loss, update.count) == (pytest.approx(float(expected.loss), abs=1e-10), 53)
    assert update.grad_norm == pytest.approx(np.linalg.norm(gradients(whole)), abs=1e-10)


def test_seven_microbatches_in_fours_make_two_rightly_scaled_updates(device):
    batches, grouped, whole = uneven_rows([5, 9, 1, 20, 2, 7, 3]), decoder(device), decoder(device)
    updates = plain_descent(grouped, every=4).epoch(batches)
    plain_descent(whole).epoch([joined(batches[:4]), joined(batches[4:])])
    assert [(update.step, update.count) for update in updates] == [(1, 35), (2, 12)]
    np.testing.assert_allclose(weights(grouped), weights(whole), rtol=0, atol=1e-10)


def test_the_optimizer_and_the_schedule_move_once_a_group(device):
    model = Linear(device)
    optimizer = gd.SGD(model.parameters())
    trainer, seen = gd.Trainer(model, optimizer, every=3, schedule=lambda step: 10.0**step), []
    for _ in range(7):
        result = trainer.step(((1, 0), 1))
        seen.append((float(result.loss), result.grad_norm, float(model.a)))
    assert seen == [(0, None, 0)] * 2 + [(0, 1, -10)] + [(-10, None, -10)] * 2 + [
        (-10, 1, -110),
        (-110, None, -110),
    ]
    assert (trainer.close_group(), trainer.close_group()) == (True, False)
    assert (float(model.a), optimizer.steps, trainer.updates, trainer.last_update.lr) == (-1110, 3, 3, 1000)


def test_a_microbatch_with_no_targets_adds_nothing_and_such_a_group_is_skipped_and_counted(device):
    full, empty = uneven_rows([9, 0])
    model, alone = decoder(device), decoder(device)
    trainer = gd.Trainer(model, gd.AdamW(model.parameters()), every=2)
    updates = trainer.epoch([empty, empty, empty, full])
    gd.Trainer(alone, gd.AdamW(alone.parameters()), every=2).epoch([full])
    assert [(u.step, u.count, u.skipped) for u in updates] == [(1, 0, True), (2, 9, False)]
    assert bits(weights(model)) == bits(weights(alone))
    assert float(trainer.step(empty).loss) == 0


@pytest.mark.parametrize(
    ("every", "lanes", "steps", "cuts"),
    [
        (7, 1, 7, []),
        (7, 3, 7, [2, 4]),
        (7, 3, 3, [2]),
        (7, 3, 4, [2]),
        (3, 8, 3, [1, 2]),
        (16, None, 16, range(2, 16, 2)),
    ],
)
def test_a_lane_accumulates_from_zero_and_lanes_are_added_in_order(every, lanes, steps, cuts, device):
    for slopes in np.random.default_rng(0).normal(size=(5, steps)).astype(np.float32):
        model = Linear(device, "float32")
        plain_descent(model, every=every, lanes=lanes).epoch(((slope, 0), 1) for slope in slopes)
        total = np.cumsum([np.cumsum(lane)[-1] for lane in np.split(slopes, cuts)])[-1]
        assert bits(model.a) == bits([-total / np.float32(steps)])


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_group_that_is_not_finite_raises_at_its_close_and_rewinds(dtype, device):
    class Dropped(Linear):
        def forward(self, batch, *, mode, dropout):
            dropout.apply(self.a + batch, mode=mode)  # the loss never sees it
            return super().forward(((1, 2), 1), mode=mode, dropout=dropout)

    model = Dropped(device, dtype)
    trainer = gd.Trainer(model, gd.AdamW(model.parameters()), dropout=gd.Dropout(0.5, seed=0), every=3)
    trainer.epoch([1, 2, 3])
    before = state(trainer)
    trainer.step(np.nan)
    trainer.step(1)
    with pytest.raises(gd.NonFiniteError, match="update 2"):
        trainer.step(1)
    assert state(trainer) == before
    assert not trainer.epoch([1, 2, 3])[0].skipped


def test_a_gradient_that_is_not_finite_moves_no_part(device):
    model = Linear(device)
    trainer = gd.Trainer(model, [gd.AdamW([model.a]), gd.Part(gd.AdamW([model.b]), every=2)])
    trainer.step(((1, 1), 1))
    before = bits(weights(model))
    with pytest.raises(gd.NonFiniteError):
        trainer.step(((1, np.inf), 1))
    assert (bits(weights(model)), trainer.batches, trainer.close_group()) == (before, 1, False)


def test_parts_with_the_same_every_clip_together(device):
    split, whole = decoder(device), decoder(device)
    named = list(split.parameters().items())
    parts = [gd.AdamW(dict(named[:3])), gd.Part(gd.AdamW(dict(named[3:])), every=2)]
    batches = [random_batch(seed) for seed in range(4)]
    gd.Trainer(split, parts, every=2, clip=0.1).epoch(batches)
    gd.Trainer(whole, gd.AdamW(whole.parameters()), every=2, clip=0.1).epoch(batches)
    assert bits(weights(split)) == bits(weights(whole))


def test_a_part_with_its_own_every_has_its_own_count_and_clips_apart(device):
    model = Linear(device)
    slow = gd.Part(gd.SGD([model.b]), every=2, schedule=lambda step: 1)
    trainer = gd.Trainer(model, [gd.SGD([model.a], 1), slow], clip=5)
    first = trainer.step(((4, 1), 1))
    assert (float(model.a), float(model.b), [update.every for update in first.updates]) == (-4, 0, [1])
    with pytest.raises(gd.SnapshotError, match="a group is open"):
        trainer.snapshot()
    second = trainer.step(((10, 5), 3))
    assert [(u.step, u.count, u.grad_norm) for u in second.updates] == [(2, 3, 10), (1, 4, 4)]
    assert (float(model.a), float(model.b), trainer.snapshot().updates) == (-9, -4, (2, 1))


def test_optimizers_must_divide_the_model_s_parameters():
    model = Linear("cpu")
    for optimizers, cause in [
        ([gd.SGD(model.parameters()), gd.SGD([model.b])], "share a parameter"),
        (gd.SGD(Linear("cpu").parameters()), "not one of this model's"),
        ([], "at least one optimizer"),
    ]:
        with pytest.raises(gd.InputError, match=cause):
            gd.Trainer(model, optimizers)


def test_float16_skips_an_overflow_and_halves_its_scale(device):
    model = Linear(device, "float16")
    trainer = gd.Trainer(model, gd.AdamW(model.parameters()), schedule=lambda step: step / 100)
    trainer.step(((1, 1), 1))
    before, scale = state(trainer)[:3], trainer.loss_scale
    overflow = trainer.step(((3, 1), 1)).update
    assert (overflow.skipped, state(trainer)[:3], trainer.loss_scale, trainer.batches) == (
        True,
        before,
        scale / 2,
        2,
    )
    after = trainer.step(((3, 4 / 2**12), 1)).update
    assert (after.step, after.lr, after.skipped, after.grad_norm) == (3, 0.03, False, pytest.approx(3))


def test_float16_raises_once_the_scale_is_1(device):
    model = Linear(device, "float16")
    trainer = plain_descent(model)
    assert all(trainer.step(((1e5, 1), 1)).update.skipped for _ in range(15))
    with pytest.raises(gd.NonFiniteError):
        trainer.step(((1e5, 1), 1))
    assert (trainer.loss_scale, float(model.b)) == (1, 0)


def test_the_loss_scale_saves_small_gradients_and_grows_after_clean_updates(device, monkeypatch):
    monkeypatch.setattr("gpudrop.training.updater.GROWTH_INTERVAL", 2)
    model = Linear(device, "float16")
    trainer, scales = plain_descent(model), []
    trainer.step(((3, 0), 1))  # overflows
    for _ in range(3):
        assert trainer.step(((2.0**-28, 0), 1)).grad_norm == 2.0**-28
        scales.append(trainer.loss_scale)
    assert scales == [2**14, 2**15, 2**15]


def test_the_loss_scale_waits_for_every_open_group(device):
    model = Linear(device, "float16")
    trainer = gd.Trainer(model, [gd.SGD([model.a], 1), gd.Part(gd.SGD([model.b], 1), every=2)])
    scale = trainer.loss_scale
    assert trainer.step(((6e4, 1), 1)).update.skipped
    assert trainer.loss_scale == scale
    trainer.step(((1, 3), 1))
    assert (float(model.a), float(model.b), trainer.loss_scale) == (-1, -2, scale / 2)


def test_a_held_interrupt_keeps_a_slower_part_s_sum_and_a_failure_says_that_it_is_lost(device, monkeypatch):
    def trainer():
        named = list((model := decoder(device)).parameters().values())
        parts = [gd.SGD(named[:3]), gd.Part(gd.SGD(named[3:]), every=3)]
        return gd.Trainer(model, parts, dropout=gd.Dropout(0.1, seed=0))

    plain, disturbed, batches = trainer(), trainer(), [random_batch(seed) for seed in range(3)]
    plain.epoch(batches)
    advance = gd.SGD.advance
    with monkeypatch.context() as patch, ctrl_c() as press:
        patch.setattr(gd.SGD, "advance", lambda self: (press(), advance(self)))
        with pytest.raises(KeyboardInterrupt):
            disturbed.step(batches[0])
    disturbed.epoch(batches[1:])
    assert state(disturbed) == state(plain)

    disturbed.step(batches[0])
    monkeypatch.delattr("gpudrop.training.updater.Group.rates")
    with pytest.raises(AttributeError, match="lost the steps that it had summed"):
        disturbed.step(batches[1])
