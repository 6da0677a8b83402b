import math
from pathlib import Path

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend.cpu.backend import CpuBackend
from gpudrop.runs import environment
from gpudrop.runs.job import reopen
from gpudrop.runs.stepper import Stepper
from gpudrop.training.spec import JobSpec
from gpudrop.training.updater import LossScale
from tests.formats.tools import write_base
from tests.runs.tools import contents, edit_journal, journal


def test_an_honest_run_replays_from_the_nearest_snapshot_or_the_start_and_is_not_changed(
    grouped, device, caplog
):
    run = grouped(device=device, save_every=3, eval_every=4)
    before = contents(run)
    replays = [gd.replay(run, step) for step in (3, 5, 6)]
    assert [(replay.start, replay.mismatch, replay.overflow) for replay in replays] == [
        (0, None, None),
        (4, None, None),
        (4, None, None),
    ]
    assert [replay.metrics.fingerprint for replay in replays] == [
        journal(run)[n]["fingerprint"] for n in (2, 4, 5)
    ]
    assert (contents(run), "eagerly" in caplog.text) == (before, False)


@pytest.mark.parametrize(
    ("step", "change"),
    [
        (3, {"fingerprint": "0" * 16}),
        (4, {"loss": 5.0}),
        (4, {"tokens": 1}),
        (5, {"grad_norm": None}),
        (5, {"dropout_cursor": 0}),
        (6, {"val_loss": 1.0}),
    ],
)
def test_an_edited_journal_fails_at_the_edit(grouped, step, change):
    run = grouped(save_every=3)
    honest = journal(run)[step - 1]
    edit_journal(run, step, **change)
    assert gd.replay(run, 6).mismatch == (
        step,
        [(name, value, honest[name]) for name, value in change.items()],
    )


def test_a_line_that_was_removed_is_a_mismatch(grouped):
    path = grouped().folder / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:2] + lines[3:]))
    assert gd.replay(path.parent, 5).mismatch.step == 3


def test_an_update_that_the_run_has_not_reached_is_refused(grouped):
    with pytest.raises(gd.InputError, match="has not reached update 4: its journal ends at update 2"):
        gd.replay(grouped(stop_after=2), 4)


def test_another_environment_gets_a_warning(grouped, monkeypatch, caplog):
    run = grouped()
    monkeypatch.setitem(environment.ARITHMETIC, "cpu", 99)
    gd.replay(run, 1)
    assert "the results may differ" in caplog.text


def test_it_shows_what_the_same_update_gives_by_hand(grouped):
    run = grouped(dtype="float64")
    stepper = Stepper.started(reopen(run, 0))
    trainer = stepper.trainer
    model = trainer.model
    trainer.epoch(stepper.group(1))
    dropout, batches, losses = (
        gd.Dropout(0.25, seed=0, cursor=trainer.dropout.cursor),
        list(stepper.group(2)),
        [],
    )
    count = sum(batch.count for batch in batches)
    tickets = []
    for batch in batches:
        with gd.Tape() as tape:
            out = model.forward(batch, mode="train", dropout=dropout)
        logits = out.logits.numpy()[batch.targets >= 0]
        chosen = logits[np.arange(len(logits)), batch.targets[batch.targets >= 0]]
        losses += zip(
            np.logaddexp.reduce(logits, axis=1) - chosen, batch.targets[batch.targets >= 0], strict=True
        )
        tickets.append([(t.layer, t.site, t.batch, t.mask().tolist()) for t in out.tickets])
        tape.backward(out.loss, batch.count / count)

    replay = gd.replay(run, 2)
    worst = sorted(losses, reverse=True)[:10]
    assert [token.loss for token in replay.worst_tokens] == pytest.approx([loss for loss, _ in worst])
    assert [t.text for t in replay.worst_tokens] == [
        bytes([t]).decode(errors="backslashreplace") for _, t in worst
    ]
    norms = {name: np.linalg.norm(parameter.grad.numpy()) for name, parameter in model.parameters().items()}
    assert replay.gradient_norms == pytest.approx(norms)
    assert math.hypot(*replay.gradient_norms.values()) == pytest.approx(journal(run)[1]["grad_norm"])
    assert [
        [(t.layer, t.site, t.batch, t.mask().tolist()) for t in issued] for issued in replay.tickets
    ] == tickets
    assert {ticket.run for issued in replay.tickets for ticket in issued} == {run.record.identity}


def test_each_passage_and_token_is_found_at_its_file_and_line(grouped, tmp_path):
    texts = {tmp_path / "a.txt": "ab\ncdefg\n\nhij", tmp_path / "b.txt": "KLM\nNOPQRSTU\nVW"}
    for path, text in texts.items():
        path.write_text(text)
    replay = gd.replay(grouped(list(texts), val_fraction=0, seed=1), 1)
    assert sorted("".join(passage.text for passage in replay.passages)) == sorted("".join(texts.values()))
    for passage in replay.passages:
        text = texts[Path(passage.source)]
        assert passage.line == text.count("\n", 0, text.index(passage.text)) + 1
    for token in replay.worst_tokens:
        text = texts[Path(token.source)]
        assert (
            token.line == text.count("\n", 0, text.index(token.before + token.text) + len(token.before)) + 1
        )


def test_a_planted_overflow_is_traced_to_its_op_and_layer(grouped, device, tmp_path, monkeypatch):
    start = JobSpec.trainer

    def planted(spec, *arguments):
        trainer = start(spec, *arguments)
        for weights in map(trainer.model.parameters().get, ("blocks.1.gate", "blocks.1.up")):
            weights.assign(weights.numpy() * 1e25)
        return trainer

    monkeypatch.setattr(JobSpec, "trainer", planted)
    with pytest.raises(gd.NonFiniteError, match="update 1 "):
        grouped(out=tmp_path / "run", model="bridge", device=device)
    monkeypatch.setattr(JobSpec, "trainer", start)  # the snapshot has it now
    replay = gd.replay(tmp_path / "run", 1)
    assert replay.overflow == ("swiglu", "out", ("forward", "block 1"), 1, False)
    assert (replay.metrics, replay.journalled, replay.mismatch) == (None, False, None)
    assert [len(tickets) for tickets in replay.tickets] == [4, 4]


def test_what_lay_in_a_half_filled_array_is_taken_for_no_overflow(grouped, tmp_path, monkeypatch):
    """With heads of 8, int8 makes the query, the key and the value apart, and copies them into one array."""
    empty = CpuBackend.empty

    def stale(backend, shape, dtype):
        array = empty(backend, shape, dtype)
        if array.dtype.kind == "f" and not backend.in_dry_run:
            array.write(np.full(shape, np.nan, dtype))
        return array

    write_base(tmp_path / "base")
    run = grouped(model=tmp_path / "base", lora=2, quantize="int8", steps=1)
    monkeypatch.setattr(CpuBackend, "empty", stale)
    replay = gd.replay(run, 1)
    assert (replay.overflow, replay.mismatch) == (None, None)


def test_weights_that_overflowed_are_traced_to_the_update_before(grouped, tmp_path):
    with pytest.raises(gd.NonFiniteError, match="update 2 "):
        grouped(out=tmp_path / "run", lr=1e300)
    assert gd.replay(tmp_path / "run", 2).overflow.inherited
    assert gd.replay(tmp_path / "run", 1).overflow == ("adamw", "weights", ("optimizer",), 2, False)


def test_a_skipped_float16_update_is_traced_into_the_backward(grouped, device, monkeypatch):
    monkeypatch.setattr(LossScale, "initial", lambda summed: LossScale(2.0**40))
    replay = gd.replay(grouped(device=device, dtype="float16", steps=1), 1)
    assert (replay.metrics.skipped, replay.mismatch) == (True, None)
    assert (replay.overflow.op, replay.overflow.place) == ("cross_entropy", ("backward", "loss"))
