"""Sampling, stopping and logging a run while it trains, none of which changes a bit."""

import gc
import json
import shutil
import struct
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gpudrop as gd
from gpudrop.flags import DEFAULT_SHOWN_TOKENS
from gpudrop.runs import live
from gpudrop.training.feed import Feed
from gpudrop.training.passes import Evaluation
from tests import emulator
from tests.data.tools import chat, jsonl, write
from tests.parallel.team import team
from tests.runs.objectives import resumed, settings_of
from tests.runs.test_objectives import on_these_ranks
from tests.runs.tools import GROUPED, After, column, crash, journal, outcome, snapshots

SAMPLES = ("val_samples", "val_samples_before")


@pytest.fixture(autouse=True)
def _short_answers(monkeypatch):
    monkeypatch.setattr(live, "DEFAULT_SHOWN_TOKENS", 12)


def answer(model, prompt, **settings):
    return "".join(
        gd.sample(model, prompt, **{"max_tokens": 12, "temperature": 0, "device": "cpu"} | settings)
    )


def test_the_journal_keeps_what_each_validation_s_weights_answer(train):
    settings = {"context": 16, "lr": 0.03, "dropout": 0.1, "eval_every": 3, "save_every": 3, "keep": 9}
    plain, run = train(**settings), train(**settings, sample_prompt=["01", "is a"])
    assert outcome(run, ignoring=SAMPLES) == outcome(plain)
    assert gd.diff(run, plain).same
    kept = {line["step"]: line["val_samples"] for line in journal(run) if "val_samples" in line}
    assert kept == {
        step: {prompt: answer(Path(run, "snapshots", f"{step:08}"), prompt) for prompt in ("01", "is a")}
        for step in (3, 6)
    }
    broken = train(**settings, sample_prompt=["01", "is a"], stop_after=4)
    assert outcome(gd.resume(broken)) == outcome(run)


@pytest.mark.slow
def test_a_prompt_is_a_user_s_message_in_a_run_on_chats(train, tmp_path):
    chats = write(tmp_path / "chats.jsonl", jsonl(chat(f"{n}?", "ok") for n in range(12)))
    run = train(chats, sample_prompt="3?", steps=40, lr=0.02, val_fraction=0)
    assert journal(run)[-1]["val_samples"] == {"3?": answer(run, "3?", chat=True, max_tokens=30)[:12]}
    assert journal(run)[-1]["val_samples"]["3?"] != answer(run, "3?")


def test_a_callback_samples_the_current_weights(grouped):
    found = {}

    class Sampler(gd.Callback):
        def on_update(self, metrics):
            found[metrics.step] = self.sample("01", max_tokens=12, temperature=0.05, seed=5)

    run = grouped(callbacks=[Sampler()], lr=0.1, save_every=0, eval_every=0)
    kept = grouped(lr=0.1, save_every=1, keep=9, eval_every=0)
    assert outcome(run) == outcome(kept)
    assert len(set(found.values())) > 1
    for step, text in found.items():
        assert text == answer(Path(kept, "snapshots", f"{step:08}"), "01", temperature=0.05, seed=5)
    for use in (Sampler().sample, Sampler().stop):
        with pytest.raises(gd.StateError, match="no run is training"):
            use()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_sampling_changes_no_bit_of_an_objective(tmp_path, kind):
    settings = settings_of(kind, tmp_path) | {"lora": 2, "dropout": 0.1}
    run = resumed(gd.train(**settings, out=tmp_path / "run", sample_prompt="the", stop_after=1), settings)
    assert outcome(run, ignoring=SAMPLES) == outcome(gd.train(**settings, out=tmp_path / "plain"))
    assert journal(run)[0]["val_samples_before"] == {"the": answer(settings["model"], "the")}
    assert journal(run)[-1]["val_samples"] == {"the": answer(run, "the")}


@pytest.mark.slow
@pytest.mark.posix("they start ranks with MPICH")
def test_two_ranks_sample_and_lose_patience_as_one_does(book, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "DEFAULT_SHOWN_TOKENS", DEFAULT_SHOWN_TOKENS)  # as the ranks have it
    settings = GROUPED | {"data": book, "sample_prompt": "01", "patience": 1, "eval_every": 1, "lr": 3.0}
    shared = team(2).run(on_these_ranks, **settings, out=tmp_path / "shared")
    assert outcome(shared) == outcome(gd.train(**settings, out=tmp_path / "alone"))
    assert len(journal(shared)) < settings["steps"]
    with pytest.raises(AssertionError, match=r"InputError: .* cannot be sampled while it trains"):
        team(2).run(on_these_ranks, **settings | {"model": "bridge"}, cut="1:2", out=tmp_path / "cut")


@pytest.mark.slow
@pytest.mark.cuda
def test_sampling_changes_no_bit_on_a_card_with_graphs_or_offload(grouped):
    small = {"device": "cuda", "dtype": "float16", "steps": 4, "eval_every": 2}
    sampled = grouped(**small, sample_prompt="01")
    assert outcome(sampled, ignoring=SAMPLES) == outcome(grouped(**small))
    assert outcome(grouped(**small, sample_prompt="01", offload="all")) == outcome(sampled)


@pytest.mark.slow
def test_the_plan_has_the_sampler_s_cache_on_any_number_of_ranks():
    def cache(**settings):
        return gd.plan(model="bridge", every=2, device="cpu", **settings).parts["kv_cache"]

    assert cache(ranks=2) == 0
    assert cache(ranks=2, sample_prompt="a") == cache(sample_prompt="a") > cache() > 0


@pytest.mark.slow
@pytest.mark.emulated
def test_sampling_takes_no_more_of_a_card_than_the_plan_has_for_it(train, book):
    import cupy

    settings, peaks = {"device": "cuda", "steps": 3, "batch": 1, "context": 64}, []
    watcher = gd.Callback()
    watcher.on_start = lambda run, step: emulator.stats.reset()
    watcher.on_end = lambda: peaks.append(emulator.stats.peak_bytes)
    for prompt in ("", "the " * 100):
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
        train(**settings, sample_prompt=prompt, eval_every=2, callbacks=[watcher])
    planned = gd.plan(book, model="bridge", **settings, sample_prompt=prompt)
    assert 0 < peaks[1] - peaks[0] <= planned.parts["kv_cache"]


@pytest.fixture
def scripted(monkeypatch):
    """The validation loss after each update, from the first."""
    losses = [5, 4, 4.5, 3, 3, 3.5, 3.2, 2, 2.5, 2.5]
    monkeypatch.setattr(Feed, "validate", lambda feed: Evaluation(float(losses[feed.trainer.updates - 1]), 1))
    return {"steps": 10, "eval_every": 1}


def test_patience_saves_and_stops_and_a_resume_remembers(grouped, scripted, caplog):
    run = grouped(**scripted, patience=3)
    assert (column(run, "step")[-1], snapshots(run)[-2:]) == (7, [4, 7])
    assert outcome(gd.resume(grouped(**scripted, patience=3, stop_after=6))) == outcome(run)
    gd.load(run, device="cpu")
    assert "not finished" not in caplog.text
    assert len(journal(gd.resume(run))) == 7
    assert "--patience 0 goes on" in caplog.text
    assert outcome(gd.resume(run, patience=0)) == outcome(grouped(**scripted))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"patience": 1, "val_fraction": 0}, "this run makes none"),
        ({"patience": 1, "eval_every": 0}, "this run makes none"),
        ({"sample_prompt": "a", "eval_every": 0}, "--eval-every 0 makes none"),
        ({"log": "tensorboard,mlflow"}, "--log must be one of"),
    ],
)
def test_what_cannot_be_served_is_refused_before_the_folder_is_made(grouped, tmp_path, settings, message):
    with pytest.raises(gd.InputError, match=message):
        grouped(**settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("event", "last"), [("on_start", 0), ("on_update", 1), ("on_save", 0)])
def test_a_callback_stops_a_run_cleanly(grouped, event, last):
    stopper = gd.Callback()
    setattr(stopper, event, lambda *arguments: stopper.stop())
    run = grouped(callbacks=[stopper])
    assert (len(journal(run)), snapshots(run)[-1]) == (last, last)
    assert outcome(gd.resume(run)) == outcome(grouped())


@pytest.mark.parametrize(("fail", "error"), [(lambda: 1 / 0, ZeroDivisionError), (sys.exit, SystemExit)])
def test_a_callback_that_raises_loses_no_update(grouped, tmp_path, fail, error):
    with pytest.raises(error):
        grouped(out=tmp_path / "run", callbacks=[After(3, fail)])
    assert snapshots(tmp_path / "run")[-1] == 3
    assert outcome(gd.resume(tmp_path / "run")) == outcome(grouped())


def test_a_resume_goes_on_with_tensorboard_unasked(grouped):
    run = gd.resume(grouped(log="tensorboard", sample_prompt="01", stop_after=2))
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(column(run, "loss"))
    (text,) = events.Tensors("sample/1")
    assert text.tensor_proto.string_val[0].decode() == "01\n\n" + journal(run)[-1]["val_samples"]["01"]


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_extra_is_named_before_any_work(grouped, tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(gd.InputError, match=rf'pip install "\.\[{name}\]"'):
        grouped(log=name, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_log_does_not_keep_a_run_that_never_began_from_being_tried_again(grouped, tmp_path):
    failing = gd.Callback()
    failing.on_start = lambda run, step: 1 / 0
    with pytest.raises(ZeroDivisionError):
        grouped(log="tensorboard", out=tmp_path / "run", callbacks=[failing])
    assert len(journal(grouped(out=tmp_path / "run"))) == 6


def wandb_history(path):
    """W&B's file is a header of 7 bytes and then a LevelDB log, whose records lie in blocks of 32 KB."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, held = path.read_bytes(), 7, b""
    while at + 7 <= len(raw):
        _, length, kind = struct.unpack_from("<IHB", raw, at)
        held, at = held + raw[at + 7 : at + 7 + length], at + 7 + length
        if -at % 2**15 < 7:
            at += -at % 2**15
        if kind in (1, 4):  # a whole record, or the last of its pieces
            items, held = Record.FromString(held).history.item, b""
            if items:
                yield {one.key or one.nested_key[0]: json.loads(one.value_json) for one in items}


@pytest.mark.slow
def test_wandb_gets_one_run_through_a_crash_and_a_resume(grouped, tmp_path, monkeypatch, request):
    places = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in (places | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}).items():
        monkeypatch.setenv(name, value)
    import wandb

    request.addfinalizer(wandb.teardown)
    run, settings = tmp_path / "run", {"save_every": 2, "sample_prompt": "01"}
    with pytest.raises(KeyboardInterrupt):
        grouped(**settings, log="wandb", out=run, callbacks=[After(3, crash)])
    (first,) = run.glob("wandb/offline-*/*.wandb")
    first = Path(shutil.move(first, tmp_path))  # its folder is named for the second in which it began
    assert outcome(gd.resume(run)) == outcome(grouped(**settings))
    (second,) = run.glob("wandb/offline-*/*.wandb")
    assert first.name == second.name
    rows = [*wandb_history(first), *wandb_history(second)]
    assert [row["update"] for row in rows] == [1, 2, 3, 3, 4, 5, 6]
    assert [row["loss"] for row in rows] == [column(run, "loss")[row["update"] - 1] for row in rows]
    assert rows[-1]["sample/1"].startswith("01\n\n")
    (other,) = Path(grouped(log="wandb")).glob("wandb/offline-*/*.wandb")
    assert other.name != first.name
