from functools import partial

import pytest

import gpudrop as gd
from gpudrop.backend.dry import DryBackend
from gpudrop.model.architecture import Architecture
from gpudrop.training.spec import JobSpec

CONFIG = gd.DecoderConfig.preset("reference")
BATCH = gd.Batch([[1, 2, 3]], [[2, 3, 4]])


@pytest.mark.parametrize(
    ("kind", "rates"),
    [
        (gd.LinearSchedule, [0, 2.5, 5, 4.6, 3, 1.8, 1.4, 1, 1]),
        (gd.WSDSchedule, [0, 2.5, 5, 5, 5, 5, 3, 1, 1]),
        (gd.ConstantSchedule, [0, 2.5, 5, 5, 5, 5, 5, 5, 5]),
    ],
)
def test_each_shape_has_its_rates(kind, rates):
    assert [kind(2, 12, 5, 1)(step) for step in (0, 1, 2, 3, 7, 10, 11, 12, 99)] == pytest.approx(rates)
    assert [kind(3, 3, 5, 1)(step) for step in (3, 4)] == [5, rates[-1]]
    with pytest.raises(gd.InputError, match="warmup"):
        kind(4, 3, 1)


def with_rates(rates, schedule, own=None):
    model = gd.Decoder(CONFIG, device="cpu")
    rest = model.parameters()
    first = gd.SGD({"embedding": rest.pop("embedding")}, rates[0])
    return gd.Trainer(model, [first, gd.Part(gd.SGD(rest, rates[1]), schedule=own)], schedule=schedule)


def test_a_schedule_replaces_the_rates_and_says_so_if_they_differ(caplog):
    schedule = gd.LinearSchedule(1, 4, 0.1)
    alike = with_rates((0.3, 0.3), schedule)
    with_rates((0.3, 0.5), None), with_rates((0.3, 0.5), schedule, own=schedule)
    assert not caplog.text
    unlike = with_rates((0.3, 0.5), schedule)
    assert "in place of their own (0.3, 0.5)" in caplog.text
    assert alike.epoch([BATCH] * 3) == unlike.epoch([BATCH] * 3)
    assert alike.fingerprint() == unlike.fingerprint()


def test_it_says_so_of_the_two_sides_of_a_cut(caplog):
    JobSpec(
        model=Architecture(CONFIG),
        card=None,
        dtype="float32",
        optimizer=partial(gd.SGD, lr=0.3),
        dropout=gd.Dropout(0, seed=0).policy,
        schedule=gd.LinearSchedule(1, 4, 0.1),
        cut=gd.Cut(range(1), partial(gd.SGD, lr=0.5)),
    ).trainer(DryBackend(None))
    assert "(0.3, 0.5)" in caplog.text


def test_a_scaling_schedule_multiplies_each_rate(caplog):
    factor = gd.WSDSchedule(2, 4, 1, 0.5)
    scaled = with_rates((0.3, 0.5), gd.ScalingSchedule(factor))
    by_hand = with_rates((1, 1), lambda step: 0.3 * factor(step), own=lambda step: 0.5 * factor(step))
    assert scaled.epoch([BATCH] * 3) == by_hand.epoch([BATCH] * 3)
    assert scaled.fingerprint() == by_hand.fingerprint()
    assert scaled.snapshot().updates_remaining == 1
    assert not caplog.text
    with pytest.raises(gd.InputError, match="a function of the update's number"):
        gd.ScalingSchedule(0.5)


def test_a_snapshot_is_refused_under_another_schedule():
    kinds = gd.CosineSchedule, gd.LinearSchedule, gd.WSDSchedule, gd.ConstantSchedule
    plain = [kind(1, 4, 1) for kind in kinds]
    trainers = [with_rates((1, 1), one) for one in (*plain, *map(gd.ScalingSchedule, plain))]
    assert len({trainer.run for trainer in trainers}) == 8
    with pytest.raises(gd.SnapshotError, match="schedules"):
        trainers[1].restore(trainers[2].snapshot())
