import pytest

import gpudrop as gd
from gpudrop.runs.job import reopen
from tests.runs.tools import column, outcome, saved_fingerprint, snapshot


def test_a_run_equals_the_same_loop_written_by_hand(train):
    run = train(optimizer="muon", lr=0.02, momentum=0.8, beta1=0.7, weight_decay=0.3, warmup=2, min_lr=0)
    model = gd.Decoder(gd.DecoderConfig.preset("bridge", vocab_size=256), device="cpu")
    gains = [name for name in model.parameters() if name.endswith("gain")]
    optimizer = gd.Muon(model.parameters(), momentum=0.8, betas=(0.7, 0.99), weight_decay=0.3, no_decay=gains)
    trainer = gd.Trainer(model, optimizer, schedule=gd.LinearSchedule(2, 6, 0.02), clip=1)
    updates = trainer.epoch(map(reopen(run, 0).batches.microbatch, range(6)))
    assert column(run, "loss") == [update.loss for update in updates]
    assert column(run, "loss")[-1] < column(run, "loss")[0] - 0.5
    assert saved_fingerprint(run) == trainer.fingerprint()


def test_it_resumes_and_replays(train, device):
    settings = {"optimizer": "muon", "device": device, "dropout": 0.2, "batch": 1, "context": 8, "steps": 3}
    run = gd.resume(train(**settings, stop_after=1), recompute="block")
    assert outcome(run) == outcome(train(**settings))
    assert gd.replay(run, 2).mismatch is None


def test_an_unchanged_branch_has_its_parent_s_bits(train, tmp_path):
    parent = train(optimizer="muon", momentum=0.8, dropout=0.1, save_every=2, keep=9)
    assert outcome(gd.train(from_run=snapshot(parent, 2), out=tmp_path / "branch")) == outcome(parent)


@pytest.mark.parametrize(("old", "new"), [("adamw", "muon"), ("muon", "adamw")])
def test_a_branch_with_the_other_optimizer_takes_its_defaults_and_keeps_the_schedule(
    train, old, new, caplog, tmp_path
):
    parent, fresh = (
        train(optimizer=old, schedule="wsd", steps=2),
        train(optimizer=new, schedule="wsd", steps=4),
    )
    branch = gd.train(from_run=parent, optimizer=new, steps=4, out=tmp_path / "branch")
    assert branch.record.settings == fresh.record.settings
    assert "starts with no state" in caplog.text
    assert gd.replay(branch, 4).mismatch is None


def test_a_run_stores_the_defaults_that_it_chose(train):
    stored = train(optimizer="muon", steps=500, stop_after=1, shape={"width": 32}).record.settings
    assert (stored.schedule, stored.momentum, stored.warmup) == ("linear", 0.9, 10)
    assert (stored.lr, stored.min_lr) == pytest.approx((0.012, 0.012 / 491))


def test_a_matrix_saves_four_bytes_a_parameter():
    adamw, muon = (gd.plan(model="laptop", optimizer=name).parts["moments"] for name in ("adamw", "muon"))
    assert adamw - muon == 4 * 8 * 512 * (2 * 512 + 2 * 128 + 3 * 1536)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"momentum": 0.9}, "--momentum is Muon's"),
        ({"optimizer": "muon", "momentum": 1}, "--momentum must be"),
        ({"optimizer": "lion"}, "--optimizer must be one of 'adamw', 'muon'"),
        ({"schedule": "step"}, "--schedule must be one of"),
    ],
)
def test_bad_settings_are_refused(train, settings, cause):
    with pytest.raises(gd.InputError, match=cause):
        train(**settings)
