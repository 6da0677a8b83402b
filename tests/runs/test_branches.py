"""`train --from`."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import gpudrop as gd
from gpudrop.data.order import Pace
from gpudrop.flags import Settings
from tests.data.tools import chat, jsonl, write
from tests.runs.test_report import drawn
from tests.runs.tools import BOOK, column, contents, journal, outcome, snapshot, snapshots


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def parent(grouped):
    return grouped(save_every=2, keep=9, eval_every=3)


def rows(run, steps):
    """As text, with the line that each comes from."""
    pieces = (piece for step in steps for piece in gd.replay(run, step).passages)
    return [(piece.line, piece.text) for piece in pieces]


@pytest.mark.parametrize("step", [0, 4])
def test_an_unchanged_branch_has_its_parent_s_bits(parent, step, caplog):
    before = contents(parent)
    branch = gd.train(from_run=snapshot(parent, step))
    assert outcome(branch) == outcome(parent)
    assert branch.folder == Path("runs", f"{parent.folder.name}-1")
    assert branch.record.parent.address == str(parent.folder)
    assert (contents(parent), caplog.text) == (before, "")


def test_a_branch_in_float16_keeps_the_loss_scale_and_the_bits(grouped, device):
    parent = grouped(device=device, dtype="float16", steps=4, save_every=2, keep=9, eval_every=0)
    assert outcome(gd.train(from_run=snapshot(parent, 2))) == outcome(parent)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_branch_of_an_adapter_has_its_bits_and_may_change_their_dropout(train, quantize):
    base = train(steps=1, model="tiny", shape={"width": 64, "layers": 1, "ffn_width": 64}, context=8)
    parent = train(model=base, lora=2, lora_dropout=0.2, quantize=quantize, steps=4, save_every=2, keep=9)
    assert outcome(gd.train(from_run=snapshot(parent, 2))) == outcome(parent)
    changed = gd.train(from_run=snapshot(parent, 2), lora_dropout=0)
    assert len(set(column(changed, "dropout_cursor")[1:])) == 1
    assert gd.replay(changed, 4).mismatch is None


def test_an_extended_run_is_the_longer_run_and_sees_its_rows(train):
    settings = {"every": 4, "dropout": 0.1, "warmup": 1, "schedule": "constant"}  # 4 updates an epoch
    longer, parent = train(steps=10, **settings), train(steps=3, **settings)
    branch = gd.train(from_run=parent, steps=7)
    further = gd.train(from_run=branch, steps=10)
    assert outcome(further, ["val_loss"]) == outcome(longer, ["val_loss"])
    assert rows(further, [2, 4, 5, 9]) == rows(longer, [2, 4, 5, 9])


def test_a_branch_with_other_updates_takes_up_the_same_rows_and_ends_the_epoch(train):
    longer, parent = train(steps=None, epochs=2), train(steps=3)  # 57 rows an epoch, 4 at a time
    branch = gd.train(from_run=parent, epochs=2, batch=5, every=4)
    assert column(branch, "epoch") == [1] * (3 + 3) + [2] * 3
    assert column(branch, "tokens")[-1] == 2 * 899
    assert rows(branch, [4]) == rows(longer, range(4, 9))
    assert rows(branch, [7]) == rows(longer, range(16, 21))


@given(st.integers(1, 30), st.lists(st.tuples(*[st.integers(1, 7)] * 3), min_size=1, max_size=4))
def test_any_line_of_branches_takes_each_row_of_each_epoch_once_and_in_order(windows, line):
    place, taken = Pace(windows, 1, 1).start, []
    for batch, every, updates in line:
        pace = Pace(windows, batch, every, place)
        for step in range(place.updates, place.updates + updates):
            group = [
                pace.rows_of(n)
                for n in range(pace.after(step).microbatches, pace.after(step + 1).microbatches)
            ]
            assert len({epoch for epoch, _ in group}) == 1
            assert len(group) == every or group[-1][1][-1] == windows - 1
            taken += [epoch * windows + row for epoch, some in group for row in some]
        place = pace.after(place.updates + updates)
        assert pace.after(pace.last_update_of(place.epoch + 1)).window == 0
    assert taken == list(range(len(taken)))


CHANGES = [
    {"lr": 1e-5},
    {"dropout": 0.0},
    {"schedule": "linear"},
    {"beta1": 0.5, "weight_decay": 0.0, "clip": 0.01},
    {"tokens_per_update": 64},
    {"context": 4},
    {"seed": 5},
    {"dtype": "float16"},
    {"dtype": "float64"},
]


@pytest.mark.parametrize("changes", CHANGES, ids=lambda changes: ",".join(changes))
def test_a_flag_changes_things_from_the_fork_on_and_the_branch_resumes_and_replays(parent, changes):
    branch = gd.train(from_run=snapshot(parent, 2), **changes)
    assert column(branch, "fingerprint")[:2] == column(parent, "fingerprint")[:2]
    found = gd.diff(parent, branch)
    assert (found.fork, found.step) == (2, 3)
    assert outcome(gd.resume(gd.train(from_run=snapshot(parent, 2), stop_after=4, **changes))) == outcome(
        branch
    )
    assert gd.replay(branch, 4).mismatch is None


def test_the_update_after_the_fork_is_adamw_s_with_the_parent_s_moments_and_the_new_settings(train):
    def state(run, step):
        return [load_file(snapshot(run, step) / f"{name}.safetensors") for name in ("model", "optimizer")]

    parent = train(steps=3, dtype="float64")
    branch = gd.train(from_run=parent, steps=4, lr=0.01, schedule="constant", beta2=0.5, weight_decay=0)
    (old, before), (new, after) = state(parent, 3), state(branch, 4)
    name = "blocks.0.query"
    mean, square = (after[f"0/{kind}/{name}"] for kind in ("mean", "square"))
    gradient = (mean - 0.9 * before[f"0/mean/{name}"]) / 0.1
    assert square == pytest.approx(0.5 * before[f"0/square/{name}"] + 0.5 * gradient**2, rel=1e-9)
    step = mean / (1 - 0.9**4) / (np.sqrt(square / (1 - 0.99**3 * 0.5)) + 1e-8)
    assert new[name] == pytest.approx(old[name] - 0.01 * step, rel=1e-9)


def test_the_last_rate_follows_a_new_peak_and_a_new_schedule(parent):
    def last_rate(**changes):
        return column(gd.train(from_run=snapshot(parent, 4), **changes), "lr")[-1]

    assert [last_rate(lr=1e-5), last_rate(schedule="linear"), last_rate(min_lr=2e-4)] == pytest.approx(
        [1e-6, 1e-3 / 7, 2e-4]
    )


def test_other_data_begins_at_its_first_epoch_and_is_validated_before_and_apart(parent, train, caplog):
    other = write(Path("other.txt"), BOOK.decode(errors="ignore").upper()[:300])
    branch = gd.train(other, from_run=parent, epochs=1)
    assert "begins at epoch 1" in caplog.text
    assert column(branch, "tokens")[-1] - column(parent, "tokens")[-1] == branch.record.training.tokens - 1
    assert column(branch, "val_loss")[:6] == [None] * 6
    assert journal(branch)[6]["val_loss_before"] == gd.score(snapshot(branch, 6), device="cpu").loss


def test_data_that_has_moved_is_still_the_parent_s(parent, book):
    moved = book.rename("moved.txt")
    with pytest.raises(gd.InputError, match=r"is not at .*book.txt; name it as DATA"):
        gd.train(from_run=snapshot(parent, 2))
    assert outcome(gd.train(moved, from_run=snapshot(parent, 2))) == outcome(parent)


def test_a_branch_keeps_its_first_snapshot_and_needs_its_parent_only_for_earlier_updates(parent, caplog):
    branch = gd.train(from_run=snapshot(parent, 2), save_every=1, keep=1, eval_every=0, lr=0.01)
    assert snapshots(branch) == [2, 6]
    assert gd.replay(branch, 2).metrics.fingerprint == column(parent, "fingerprint")[1]
    assert f"is replayed in {parent.folder}" in caplog.text
    shutil.rmtree(parent.folder)
    assert gd.replay(branch, 3).mismatch is None
    with pytest.raises(
        gd.InputError,
        match=r"update 2 of .* was made by the run that it started from, and that run is not at",
    ):
        gd.replay(branch, 2)


def test_a_branch_with_no_snapshot_begins_again_from_its_parent_s_if_that_is_the_same(parent):
    branch = gd.train(from_run=snapshot(parent, 2), stop_after=3)
    shutil.rmtree(branch.folder / "snapshots")
    aside = snapshot(parent, 2).rename("aside")
    shutil.copytree(snapshot(parent, 4), snapshot(parent, 2))
    with pytest.raises(gd.InputError, match="is gone or has changed"):
        gd.resume(branch)
    shutil.rmtree(snapshot(parent, 2))
    aside.rename(snapshot(parent, 2))
    assert outcome(gd.resume(branch)) == outcome(parent)


def test_diff_and_report_show_the_fork(parent):
    same, other = gd.train(from_run=snapshot(parent, 4)), gd.train(from_run=snapshot(parent, 2), lr=0.01)
    assert (gd.diff(same, parent).same, gd.diff(same, parent).fork, gd.diff(parent, parent).fork) == (
        True,
        4,
        None,
    )
    found = gd.diff(same, other)
    assert (found.fork, found.step, found.tensor.name) == (2, 3, "embedding")
    assert [one.name for one in found.settings] == ["--lr", "--min-lr"]

    def first_points(*runs):
        lines = drawn(*runs).axes[0].lines
        return [(line.get_gid(), line.get_xdata()[0]) for line in lines]

    assert first_points(parent, same) == [("loss", 1), ("loss", 4), ("fork", 4)]
    assert first_points(same) == [("loss", 1), ("fork", 4)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "none is left; ask for more, as with `--steps 12`"),
        ({"steps": 9, "stop_after": 6}, "--stop-after must be .* 7"),
        ({"steps": 9, "model": "tiny"}, "keeps the original run's --model"),
        ({"steps": 9, "lora": 4}, "keeps the original run's --lora"),
        ({"steps": 9, "lora_dropout": 0.1}, "has no adapter"),
        ({"steps": 9, "data": "chats.jsonl"}, "need an end token"),
        ({"step": 9}, "no setting 'step'"),
        ({"from_run": "."}, "--from takes a run"),
        ({"from_run": 3}, "--from takes a run"),
    ],
)
def test_what_a_branch_cannot_do_is_refused_before_it_has_a_folder(parent, settings, message):
    write(Path("chats.jsonl"), jsonl([chat("a", "b")] * 3))
    with pytest.raises(gd.InputError, match=message):
        gd.train(**{"from_run": parent} | settings)
    assert not Path("runs").exists()


def test_data_that_has_changed_is_refused_unless_it_is_named(parent, book):
    book.write_bytes(BOOK[:800] + b"!")
    with pytest.raises(gd.InputError, match=r"the data has changed: book.txt had"):
        gd.train(from_run=parent, steps=7)
    assert column(gd.train(book, from_run=parent, steps=7), "step")[-1] == 7


def test_every_setting_is_inherited_and_a_file_and_plan_and_data_take_the_flag(parent):
    config = write(Path("next.toml"), f"from = '{parent.folder.name}@best'\nsteps = 8")
    branch = gd.train(config=config)
    for name in set(Settings.__struct_fields__) - {"steps", "min_lr"}:
        assert getattr(branch.record.settings, name) == getattr(parent.record.settings, name)
    plan = gd.plan(config=config, batch=3)
    assert (plan.batch, plan.every, plan.parameters) == (3, 2, parent.record.config.parameter_count)
    assert gd.inspect_data(config=config).context == 8


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        ({}, ["start anew, with updates of 1 x 1 rows in place of its 1 x 4; --from"]),
        ({"batch": 4, "val_fraction": 0.05}, ["start anew; --from", "trains on what .* held out"]),
        ({"val_fraction": 0.2}, ["--from", "trained on some of what is now held out"]),
        ({"data": ["book.txt"] * 2}, ["--from"]),  # each holds out its own tail
        ({"data": ["book.txt"] * 2, "val_fraction": 0}, ["--from", "trains on what .* held out"]),
        ({"lora": 2}, []),
    ],
)
def test_fine_tuning_a_run_warns_of_what_it_loses(train, settings, warnings, caplog):
    train(**{"model": train(steps=1), "batch": None, "steps": 1} | settings)
    assert len(caplog.messages) == len(warnings)
    assert all(map(re.search, warnings, caplog.messages))


def test_a_fine_tune_with_another_objective_is_not_told_to_branch(train, tmp_path, caplog):
    chats, pairs = tmp_path / "chats.csv", tmp_path / "pairs.csv"
    chats.write_text("question,answer\n" + "".join(f"{n},yes\n" for n in range(10)))
    pairs.write_text("question,chosen,rejected\n" + "".join(f"{n}?,yes,no\n" for n in range(10)))
    run = train(pairs, model=train(chats, steps=3), steps=3)
    assert (run.record.recipe.objective.kind, caplog.messages) == ("dpo", [])


def test_a_fine_tune_takes_a_shape_that_agrees_with_its_base(train):
    shape = {"width": 16, "layers": 1, "heads": 2, "vocab_size": 300, "rope_base": 500}
    base = train(steps=1, shape=shape)
    assert (
        gd.resume(train(model=base, shape=shape, steps=2, stop_after=1)).record.config == base.record.config
    )
    for field, size in (("layers", 2), ("vocab_size", 400)):
        with pytest.raises(gd.InputError, match=f"whose {field} is \\d+ and not {size}"):
            train(model=base, shape=shape | {field: size})
