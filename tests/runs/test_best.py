"""`RUN@best`, the validation before a fine-tune, and the warnings of a run that gets worse."""

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.runs.loop import Divergence
from tests.runs.tools import column, edit_journal, journal, saved_fingerprint, snapshot, snapshots


@pytest.fixture
def overfitted(train, tmp_path):
    """It learns the book, and is validated on capitals, which the book lacks."""
    (tmp_path / "val.txt").write_text("is a LINE " * 9)
    return train(val=tmp_path / "val.txt", steps=24, lr=0.03, eval_every=2, keep=1)


def test_best_names_the_snapshot_with_the_least_validation_loss(overfitted, train, caplog):
    losses, best = column(overfitted, "val_loss")[1::2], f"{overfitted.folder}@best"
    step = 2 * (int(np.argmin(losses)) + 1)
    assert snapshots(overfitted) == [step, 24]
    assert gd.score(best, device="cpu").loss == min(losses)
    assert caplog.text == ""
    assert train(model=best, steps=1).record.base.address == str(snapshot(overfitted, step))


def test_sample_and_export_say_when_the_last_is_clearly_worse(overfitted, tmp_path, caplog):
    best, losses = snapshots(overfitted)[0], column(overfitted, "val_loss")
    gd.sample(overfitted, device="cpu")
    gd.export(overfitted, tmp_path / "model")
    said = (
        f"the validation loss was {losses[best - 1]:.4f} after update {best}, and {losses[-1]:.4f} after update 24; "
        f"{overfitted.folder}@best names the better model"
    )
    assert caplog.messages == [said] * 2
    edit_journal(overfitted, 24, val_loss=losses[best - 1] + 0.02)
    gd.sample(overfitted, device="cpu")
    assert len(caplog.messages) == 2


def test_best_is_the_newest_where_none_is_validated_and_a_folder_of_that_name_wins(train, tmp_path):
    run = train(eval_every=0, steps=1)
    assert saved_fingerprint(f"{run.folder}@best") == column(run, "fingerprint")[-1]
    with pytest.raises(gd.InputError, match="is not a run, so leave @best out"):
        gd.load(f"{snapshot(run, 1)}@best")
    assert gd.load(run.folder.rename(tmp_path / "my@best"), device="cpu").config == run.record.config


def test_a_fine_tune_validates_first_at_no_cost_in_bits_and_its_start_is_never_its_best(train):
    base = train(steps=20, lr=0.01)
    spoiled = train(model=base, lr=3, steps=4, eval_every=2, keep=1)
    first = journal(spoiled)[0]["val_loss_before"]
    assert first == pytest.approx(column(base, "val_loss")[-1], rel=1e-6)
    assert ["val_loss_before" in line for line in journal(base)[:1] + journal(spoiled)[1:]] == [False] * 4
    assert (
        gd.score(f"{spoiled.folder}@best", device="cpu").loss
        == min(filter(None, column(spoiled, "val_loss")))
        > first
    )
    assert column(train(model=base, lr=3, steps=4, eval_every=0), "fingerprint") == column(
        spoiled, "fingerprint"
    )
    assert gd.replay(spoiled, 1).mismatch is None


def test_a_run_that_diverges_says_so_once_also_across_a_resume(train, caplog):
    parent = train(steps=20, lr=0.01)
    assert caplog.text == ""
    gd.resume(train(from_run=parent, steps=40, lr=30, schedule="constant", stop_after=25))
    assert len(caplog.messages) == 1
    assert caplog.messages[0].startswith("the loss is diverging")


def warned(losses):
    watch = Divergence(50_000)
    return [step for step, loss in enumerate(losses, 1) if watch.warning(step, loss)]


def test_noise_and_spikes_are_no_divergence_and_each_lasting_rise_is():
    for seed in range(20):  # as noisy as single chats are
        assert warned(np.abs(np.random.default_rng(seed).normal(2, 0.6, 1000)).tolist()) == []
    assert warned([2.0] * 20 + [50.0] * 9 + [2.0, None]) == []
    assert warned(([2.0] * 20 + [3.5] * 20) * 2) == [30, 70]
    assert warned([10.8] + [40.0] * 15) == [11]
