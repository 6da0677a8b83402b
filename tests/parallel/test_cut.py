import dataclasses
from functools import partial

import pytest

import gpudrop as gd
from gpudrop.backend.watch import watching
from gpudrop.model.architecture import Architecture
from gpudrop.parallel import leader
from gpudrop.parallel.member import Member
from tests.parallel.team import elsewhere, on_ranks
from tests.parallel.tools import DEEP, everything, uneven_batches
from tests.support import bits, weights

ADAMW = partial(gd.AdamW, lr=0.01)
MIDDLE = gd.Cut(range(1, 2))


def uncut(device="cpu", dtype="float32", parts=lambda parameters: ADAMW(parameters), **options):
    model = gd.Decoder(DEEP, seed=4, device=device, dtype=dtype)
    return gd.Trainer(model, parts(model.parameters()), dropout=gd.Dropout(0.3, seed=2), clip=0.1, **options)


def cut(where=MIDDLE, device="cpu", dtype="float32", **options):
    dropout = gd.Dropout(0.3, seed=2)
    return gd.CutTrainer(
        DEEP, where, ADAMW, seed=4, device=device, dtype=dtype, dropout=dropout, clip=0.1, **options
    )


def history(trainer, steps=8):
    """Eight steps leave a short last group of two, when `every` is 3."""
    results = [trainer.step(batch) for batch in uneven_batches(steps)]
    closed = trainer.close_group(), trainer.close_group(), repr(trainer.last_update)
    told = [(bits(result.loss.numpy()), repr(result.updates), len(result.tickets)) for result in results]
    return told, closed, trainer.evaluate(uneven_batches(2)), everything(trainer)


def check_three_steps_an_update(spoil=lambda trainer: None):
    trainer = cut(every=3)
    spoil(trainer)
    found = history(trainer)
    assert found == history(uncut(every=3))
    assert found[1][:2] == (True, False)
    assert found[-1][0] != history(uncut(every=1))[-1][0]


@on_ranks
def test_every_three_has_the_bits_of_the_uncut_run_and_not_those_of_every_one():
    check_three_steps_an_update()
    assert history(cut(every=1)) == history(uncut(every=1))


def updates_after_each_step(far):
    updater = far.trainer.updater
    updater.team._losses[1] = updater.team._losses[updater.groups[0].every]
    updater.groups[0].every = 1


def loses_its_count(far):
    group = far.trainer.updater.groups[0]
    count = group.count_microbatch
    group.count_microbatch = lambda targets: (count(targets), setattr(group, "microbatches", 1))


def never_applies_every(far):
    far.trainer.updater.summed = False  # so it does not divide by the group's targets


def never_receives_every(far):
    def forgetful(ranks, spec, *rest):
        leader.Member = Member
        return Member(ranks, dataclasses.replace(spec, every=1), *rest)

    leader.Member = forgetful


@pytest.mark.parametrize(
    "fault", [updates_after_each_step, loses_its_count, never_applies_every, never_receives_every]
)
@on_ranks
def test_that_check_fails_when_the_far_side(fault):
    if fault is never_receives_every:
        elsewhere(fault)
    with pytest.raises((AssertionError, gd.StateError)) as caught:
        check_three_steps_an_update(lambda trainer: fault is never_receives_every or elsewhere(fault))
    assert caught.type is AssertionError or "out of step" in str(caught.value), caught.value


@pytest.mark.parametrize(
    ("blocks", "device", "dtype", "recompute"),
    [
        (range(1), "cpu", "float64", "block"),
        (range(2, 3), "cpu", "bfloat16", "cheap"),
        (range(3), "cpu", "float16", "none"),
        pytest.param(range(1, 3), "cuda", "float16", "block", marks=pytest.mark.thorough),
    ],
)
@on_ranks
def test_any_run_of_blocks_may_be_cut_off(blocks, device, dtype, recompute):
    found = history(cut(gd.Cut(blocks), device, dtype, every=2, recompute=recompute), steps=3)
    assert found == history(uncut(device, dtype, every=2), steps=3)


@pytest.mark.parametrize(
    ("near", "far", "dtype"), [(2, 3, "float32"), (3, 1, "float16"), (3, None, "float32")]
)
@on_ranks
def test_the_far_side_may_have_its_own_optimizer_and_every(near, far, dtype):
    sgd, schedule = partial(gd.SGD, momentum=0.5), gd.CosineSchedule(1, 9, 0.3)

    def parts(parameters):
        theirs = {name: parameters.pop(name) for name in list(parameters) if name.startswith("blocks.1.")}
        return [ADAMW(parameters), gd.Part(sgd(theirs), far, schedule)]

    trainer = cut(gd.Cut(range(1, 2), sgd, far, schedule), dtype=dtype, every=near)
    plain = uncut(dtype=dtype, parts=parts, every=near)
    assert history(trainer) == history(plain)
    plain.epoch(uneven_batches(2))
    trainer.restore(plain.snapshot())
    assert history(trainer) == history(plain)


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", "bfloat16"), pytest.param("cuda", "float16", marks=pytest.mark.thorough)]
)
@on_ranks
def test_a_step_of_an_open_group_replays_across_the_cut_and_changes_nothing(device, dtype):
    trainer, plain = cut(MIDDLE, device, dtype, every=2), uncut(device, dtype, every=2)
    first, second = uneven_batches(2)
    result, expected = trainer.step(first), plain.replay(first, plain.step(first).tickets)
    with pytest.raises(gd.ReplayError, match="another batch"):
        trainer.replay(second, result.tickets)
    again = trainer.replay(first, result.tickets)
    assert bits(again.logits.numpy()) == bits(expected.logits.numpy())
    assert (float(again.loss), again.tickets) == (float(result.loss), result.tickets)
    assert trainer.epoch([second]) == plain.epoch([second])
    assert trainer.fingerprint() == plain.fingerprint()


@on_ranks
def test_an_update_of_the_far_side_alone_ends_a_replay():
    trainer, batch = cut(gd.Cut(range(1, 2), every=1), every=3), next(uneven_batches(1))
    with pytest.raises(gd.ReplayError, match="a group has closed"):
        trainer.replay(batch, trainer.step(batch).tickets)


def names(far):
    return list(far.trainer.passes.parameters)


@on_ranks
def test_each_side_holds_only_its_own_weights_and_an_early_close_costs_no_forward():
    trainer = cut(every=3)
    (theirs,) = elsewhere(names)
    assert {name.rpartition(".")[0] for name in theirs} == {"blocks.1"}
    assert sorted([*theirs, *names(trainer.member)]) == sorted(Architecture(DEEP).shapes)
    trainer.step(next(uneven_batches(1)))
    with pytest.raises(gd.SnapshotError, match="a group is open"):
        trainer.snapshot()
    sent, places = trainer.member.link.sent, set()
    with watching(lambda op, arguments, place: places.update(place)):
        assert trainer.close_group()
    assert (trainer.member.link.sent, places) == (sent, {"optimizer"})


@on_ranks
def test_weights_go_in_and_out_whole_and_a_refusal_changes_nothing():
    trainer, plain = cut(), uncut()
    plain.epoch(uneven_batches(1))
    trainer.assign(plain.model.parameters())
    with pytest.raises(gd.InputError, match="no parameter 'embedding' of shape"):
        trainer.assign({"final_gain": [0] * 12, "embedding": [1]})
    with pytest.raises(gd.InputError, match="by name, not a list"):
        trainer.assign([1])
    with pytest.raises(gd.InputError, match="inputs"):
        trainer.step(gd.Batch([[37]]))
    assert bits(weights(trainer.model)) == bits(weights(plain.model))
    with pytest.raises(gd.InputError, match="give a function of the parameters"):
        gd.CutTrainer(DEEP, MIDDLE, ADAMW(plain.model.parameters()), device="cpu")
    with pytest.raises(gd.InputError, match="cannot be sent to another process"):
        gd.CutTrainer(DEEP, MIDDLE, lambda parameters: gd.AdamW(parameters), device="cpu")


def test_a_cut_says_what_it_needs():
    with pytest.raises(gd.InputError, match="mpiexec -n 2"):
        cut()
    with pytest.raises(gd.InputError, match="such as range"):
        gd.Cut(range(2, 2))
