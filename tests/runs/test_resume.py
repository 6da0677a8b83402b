import json
import shutil
import signal
from collections import Counter
from functools import partial

import pytest
from threadpoolctl import threadpool_limits

import gpudrop as gd
from gpudrop.backend import select
from gpudrop.runs import environment, loop
from gpudrop.runs.job import reopen
from gpudrop.training.feed import Feed
from gpudrop.training.passes import Evaluation
from gpudrop.training.updater import LossScale
from tests.runs import kills, processes
from tests.runs.tools import (
    BOOK,
    GROUPED,
    After,
    at,
    column,
    contents,
    edit_json,
    flags,
    journal,
    outcome,
    reseal,
    saved_fingerprint,
    snapshot,
    snapshots,
)
from tests.strictness import card


def test_a_run_stopped_at_every_update_and_resumed_in_new_processes_equals_the_unbroken_one(
    grouped, tmp_path
):
    text, stopped = tmp_path / "distinct.txt", tmp_path / "stopped"
    text.write_bytes(bytes(range(40, 112)))  # 9 rows, so that an epoch is 5 updates and the last is shorter
    settings = GROUPED | {"batch": 1, "steps": 12, "val_fraction": 0}
    unbroken = grouped(text, **settings)
    gpudrop = partial(processes.gpudrop, home=tmp_path)
    assert gpudrop("train", text, *flags(settings), "--out", stopped, "--stop-after", 1).status == 0
    for step in range(2, 13):
        assert column(stopped, "step")[-1] == step - 1
        assert gpudrop("resume", stopped, "--stop-after", step).status == 0
    assert outcome(stopped) == outcome(unbroken)

    assert column(stopped, "epoch") == [1] * 5 + [2] * 5 + [3] * 2
    job = reopen(unbroken, 0)
    for epoch in (range(1, 6), range(6, 11)):
        seen = Counter(
            t
            for step in epoch
            for batch in map(job.batches.microbatch, job.batches.group(step))
            for t in batch.targets.flat
            if t >= 0
        )
        assert seen == Counter(range(41, 112))


def test_runs_and_exports_that_are_killed_again_and_again_equal_the_unbroken_ones(tmp_path):
    assert kills.survive(tmp_path, 20, names=kills.BASIC).total() == 20


@pytest.mark.slow
def test_so_do_quantized_hybrid_mixed_watched_and_rewarded_ones(tmp_path):
    assert kills.survive(tmp_path, 20, names=kills.FURTHER).total() == 20


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"], indirect=True)
@pytest.mark.cuda
def test_a_resumed_run_on_the_gpu_equals_the_unbroken_one(grouped, dtype):
    settings = {"device": "cuda", "dtype": dtype, "steps": 4, "eval_every": 3}
    resumed = gd.resume(grouped(**settings, stop_after=2))
    assert resumed.record.settings.device == "cuda"
    assert outcome(resumed) == outcome(grouped(**settings))


def test_evaluating_sampling_and_saving_change_no_bit(grouped, tmp_path):
    plain = grouped(eval_every=0, save_every=0)
    samples = []
    sampling = After(3, lambda: samples.extend(gd.sample(tmp_path / "busy", max_tokens=9, device="cpu")))
    busy = grouped(out=tmp_path / "busy", eval_every=1, save_every=1, callbacks=[sampling])
    changed = gd.resume(grouped(eval_every=0, stop_after=3), eval_every=2, save_every=1, keep=3)
    assert samples
    assert [loss is not None for loss in column(changed, "val_loss")] == [False] * 3 + [True, False, True]
    assert snapshots(changed) == [4, 5, 6]
    assert outcome(plain, ["val_loss"]) == outcome(busy, ["val_loss"]) == outcome(changed, ["val_loss"])


def test_a_moved_run_resumes_on_another_count_of_threads(grouped, tmp_path):
    settings = {"model": "tiny", "context": 64, "batch": 6, "steps": 2}  # large enough to be cut into pieces
    with threadpool_limits(1):
        unbroken, stopped = grouped(**settings), grouped(**settings, stop_after=1)
    with threadpool_limits(3):
        resumed = gd.resume(stopped.folder.rename(tmp_path / "moved"))
    assert outcome(resumed) == outcome(unbroken)


def test_a_float16_overflow_moves_nothing_and_its_scale_survives_a_resume(grouped, device, monkeypatch):
    after = LossScale.after

    def too_large_once(scale, *, overflowed):
        if scale == LossScale.initial(summed=True):
            return LossScale(2.0**40)
        return (
            LossScale(32.0) if scale.value == 2.0**40 and overflowed else after(scale, overflowed=overflowed)
        )

    monkeypatch.setattr(LossScale, "after", too_large_once)
    settings = {"device": device, "dtype": "float16"}
    unbroken, resumed = grouped(**settings), gd.resume(grouped(**settings, stop_after=4))
    assert outcome(resumed) == outcome(unbroken)
    first, second, *_ = journal(resumed)
    assert column(resumed, "skipped") == [False, True, False, False, False, False]
    assert (second["fingerprint"], second["grad_norm"]) == (first["fingerprint"], None)
    state = json.loads((snapshot(resumed, 6) / "state.json").read_text())
    assert state["loss_scale"] == {"value": 32, "clean_updates": 4}
    assert state["optimizer"]["steps"] == 5


def test_the_last_few_snapshots_and_the_best_are_kept(grouped, monkeypatch):
    losses = iter([5.0, 3.0, 4.0, 3.5, 6.0, 7.0])
    monkeypatch.setattr(Feed, "validate", lambda feed: Evaluation(next(losses), 1))
    run = gd.resume(grouped(eval_every=1, keep=1, stop_after=3))
    assert snapshots(run) == [2, 6]
    assert saved_fingerprint(snapshot(run, 2)) == column(run, "fingerprint")[1]
    assert gd.score(snapshot(run, 6), device="cpu") == gd.score(run, device="cpu")


def test_by_default_a_snapshot_is_written_at_the_start_and_every_ten_minutes(grouped, monkeypatch):
    class Clock(gd.Callback):
        now = 0

        def monotonic(self):
            return self.now

        def on_update(self, metrics):
            self.now += 4 * 60

    monkeypatch.setattr(loop, "time", clock := Clock())
    assert snapshots(grouped(steps=8, eval_every=0, keep=9, callbacks=[clock])) == [0, 3, 6, 8]


def test_a_finished_run_is_left_as_it_is_and_needs_no_data(grouped, book):
    run = grouped()
    book.unlink()
    before = contents(run)
    assert gd.resume(run) == run
    assert contents(run) == before


def test_an_unfinished_run_loads_from_its_newest_snapshot_and_says_so(grouped, caplog):
    run = grouped(stop_after=2)
    assert saved_fingerprint(run) == column(run, "fingerprint")[1]
    assert "is not finished: this is its model after update 2 of 6" in caplog.text


@pytest.mark.parametrize("tail", [b'{"step":5,"epo', b"\0" * 300 + b"\n"])
def test_lines_past_the_snapshot_are_taken_back_however_they_were_torn(grouped, tail):
    run = grouped(stop_after=4, save_every=2)
    shutil.rmtree(snapshot(run, 4))
    with (run.folder / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    assert outcome(gd.resume(run)) == outcome(grouped())


def test_data_that_moved_is_asked_for_once_and_can_travel_inside_the_run(grouped, book, tmp_path):
    (tmp_path / "val.txt").write_text("Some other text altogether.")
    settings = {"val": tmp_path / "val.txt", "val_fraction": None}
    unbroken, run = grouped(**settings), grouped(**settings, stop_after=2)
    (tmp_path / "val.txt").unlink()
    inside = book.rename(run.folder / "renamed.txt")
    with pytest.raises(gd.InputError, match=r"not at .*book\.txt; say where it is with --data"):
        gd.resume(run)
    gd.resume(run, data=inside, stop_after=4)
    assert outcome(gd.resume(run.folder.rename(tmp_path / "moved"))) == outcome(unbroken)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOOK + b"more", r"book\.txt had 1,000 tokens with hash \w+, and now has 1,004 tokens"),
        (b"x" + BOOK[1:], r"had 1,000 tokens with hash (\w+), and now has 1,000 tokens with hash (?!\1)"),
        (b"ab", "now has 2 tokens"),
    ],
    ids=["longer", "edited", "too short"],
)
def test_changed_data_is_refused_showing_what_differs(grouped, book, text, message):
    run = grouped(stop_after=2)
    before = contents(run)
    book.write_bytes(text)
    with pytest.raises(gd.InputError, match=f"the data has changed: .*{message}"):
        gd.resume(run, allow_drift=True)
    with pytest.raises(gd.InputError, match=r"read 1 file \(book\.txt\), and now 2 files"):
        gd.resume(run, data=[book, book])
    assert contents(run) == before


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        ("schedule", "lr", 0.002, "--lr was 0.001 and is now 0.002"),
        ("schedule", "steps", 2, "--steps was 6 and is now 2"),
        ("dropout", "residual", 0.5, "--dropout was 0.25 and is now 0.5"),
        ("model.config", "layers", 3, "the model's layers was 1 and is now 3"),
        ("model.config", "layers", 2**30, "layers must be a whole number from 1 to 4,096"),
        ("data.training", "tokens", 7, "the training data's tokens was 985 and is now 7"),
        ("data.tokenizer", "kind", "words", r"'words' - at `\$.recipe.data.tokenizer.kind`"),
    ],
)
def test_changed_settings_are_refused_showing_what_differs(grouped, part, name, value, message):
    run = grouped(stop_after=2)
    edit_json(run.folder / "run.json", lambda record: at(record, f"recipe.{part}").update({name: value}))
    before = contents(run)
    with pytest.raises(gd.InputError, match=message):
        gd.resume(run, allow_drift=True)
    assert contents(run) == before


@pytest.mark.parametrize("stop_after", [2, None])
def test_a_setting_that_decides_the_bits_cannot_be_given_anew(grouped, stop_after):
    with pytest.raises(gd.InputError, match="--lr is fixed when a run starts"):
        gd.resume(grouped(stop_after=stop_after), lr=0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("dropout_cursor"), "missing cursor"),
        (lambda state: state.update(dropout_cursor=1), "wrong cursor"),
        (lambda state: state.pop("phase"), "missing phase"),
        (lambda state: state.update(phase="open"), "uncommitted phase"),
        (lambda state: state.update(run="other"), "another run"),
        (lambda state: state.update(batches=3, data_cursor=3), "wrong batch cursor"),
        (lambda state: state.update(updates=[1]), "not the state after update 2"),
    ],
)
def test_a_snapshot_that_is_whole_but_wrong_is_refused_by_name(grouped, change, message):
    run = grouped(stop_after=2)
    edit_json(snapshot(run, 2) / "state.json", change)
    reseal(snapshot(run, 2))
    before = contents(run)
    with pytest.raises(gd.SnapshotError, match=f"00000002: .*{message}"):
        gd.resume(run)
    assert contents(run) == before


def test_an_upgrade_is_drift_only_if_it_revises_the_arithmetic_of_the_runs_backend(grouped, monkeypatch):
    run = grouped(stop_after=2)
    monkeypatch.setattr(environment, "__version__", "99")
    monkeypatch.setitem(environment.ARITHMETIC, "cuda", 99)
    (resumption,) = gd.resume(run, stop_after=4).record.resumes
    assert (resumption.drift, resumption.environment["gpudrop"]) == (False, "99")
    monkeypatch.setitem(environment.ARITHMETIC, "cpu", 99)
    with pytest.raises(
        gd.InputError, match=r"as arithmetic was revision \d and is now revision 99; to go on"
    ):
        gd.resume(run)


def test_another_version_goes_on_only_when_allowed_and_the_run_records_it(grouped, monkeypatch):
    run = grouped(stop_after=2)
    before = contents(run)
    monkeypatch.setattr(environment.np, "__version__", "99.0")
    with pytest.raises(
        gd.InputError, match=r"results will not be identical.*NumPy was [\d.]+ and is now 99.0.*--allow-drift"
    ):
        gd.resume(run)
    assert contents(run) == before
    gd.resume(run, allow_drift=True, stop_after=4)
    resumes = gd.resume(run).record.resumes
    assert [(r.step, r.drift, r.environment["NumPy"]) for r in resumes] == [
        (2, True, "99.0"),
        (4, False, "99.0"),
    ]


@pytest.mark.emulated
def test_a_bfloat16_run_on_an_older_card_is_refused_with_advice_that_works(grouped, monkeypatch):
    run = grouped(device="cuda", dtype="bfloat16", stop_after=1)
    before = contents(run.folder)
    with card("sm_75") as older:
        monkeypatch.setattr(select, "_cuda", lambda: older)
        with pytest.raises(
            gd.InputError, match=r"a run keeps its dtype.*gpudrop train --from .* --dtype float16`"
        ):
            gd.resume(run, allow_drift=True)
        assert contents(run.folder) == before
        branch = gd.train(from_run=run, dtype="float16", stop_after=2, out=run.folder.with_name("branch"))
        assert column(branch, "loss_scale")[1] > 1


@pytest.mark.cuda
def test_a_run_that_lost_its_gpu_can_drift_to_the_cpu(grouped, monkeypatch):
    settings = {"device": "cuda", "dtype": "float32", "steps": 3}
    unbroken, run = grouped(**settings), grouped(**settings, stop_after=1)

    def unplugged():
        raise gd.DeviceError("the card is unplugged")

    monkeypatch.setattr(select, "_cuda", unplugged)
    with pytest.raises(gd.InputError, match="backend was cuda and is now cpu"):
        gd.resume(run)
    assert gd.resume(run, allow_drift=True).record.settings.device == "cpu"
    assert column(run, "loss") == pytest.approx(column(unbroken, "loss"), rel=1e-5)


@pytest.fixture
def ctrl_c(monkeypatch):
    """Presses it some times during the first microbatch of update 3."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    step = gd.Trainer.step

    def press(times):
        def interrupted(trainer, batch):
            if trainer.batches == 4:
                monkeypatch.setattr(gd.Trainer, "step", step)
                for _ in range(times):
                    signal.raise_signal(signal.SIGINT)
            return step(trainer, batch)

        monkeypatch.setattr(gd.Trainer, "step", interrupted)

    yield press
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize(("presses", "lines", "saved"), [(1, 3, 3), (2, 2, 0)])
def test_one_ctrl_c_finishes_the_update_and_a_second_leaves_at_once(
    grouped, ctrl_c, tmp_path, presses, lines, saved
):
    ctrl_c(presses)
    with pytest.raises(KeyboardInterrupt):
        grouped(out=tmp_path / "run")
    assert (len(journal(tmp_path / "run")), snapshots(tmp_path / "run")[-1]) == (lines, saved)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert outcome(gd.resume(tmp_path / "run")) == outcome(grouped())
