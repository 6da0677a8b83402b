"""What a run chooses when it is told nothing: its split, its rows, its length, its validations and its dtype."""

import random
import re

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend import select
from gpudrop.data.corpus import Corpus, Stretches
from gpudrop.runs import resolve
from gpudrop.runs.resolve import Resolution
from gpudrop.training.feed import Feed
from gpudrop.training.passes import Evaluation
from tests.data.tools import jsonl, write
from tests.formats.tools import write_base
from tests.runs.tools import column, outcome, saved_fingerprint, snapshot
from tests.strictness import card
from tests.support import words_of


def pair(prompt, answer):
    return {"prompt": f"{prompt}:", "completion": answer}


def resolved(*data, **flags):
    return Resolution({"data": list(data), "model": "bridge", "device": "cpu"} | flags)


def documents(corpus):
    ids = np.split(corpus.tokens[:], corpus.starts[1:])
    return [bytes(int(token) for token in one if token < 256).decode() for one in ids]


def advised(error):
    """The last flag that a refusal gives a number for."""
    name, value = re.findall(r"--([a-z-]+) (\d+)", str(error.value))[-1]
    return {name.replace("-", "_"): int(value)}


@pytest.fixture
def records(tmp_path):
    return lambda rows, name="data.jsonl": write(tmp_path / name, jsonl(rows))


@pytest.fixture
def base(tmp_path):
    """A model that was made for rows of 2,048 tokens."""
    write_base(tmp_path / "base", context=2048)
    return tmp_path / "base"


@pytest.mark.parametrize("seed", range(5))
def test_stretches_of_a_corpus_read_as_a_copy_of_them_does(seed):
    generator = np.random.default_rng(seed)
    starts = np.append(0, np.sort(generator.choice(np.arange(1, 200), 20, replace=False)))
    whole = Corpus(generator.integers(0, 256, 200).astype(np.uint8), starts, generator.random(200) < 0.7)
    firsts, ends = np.sort(generator.integers(0, 201, 12)).reshape(-1, 2).T
    taken = np.concatenate([np.arange(first, end) for first, end in zip(firsts, ends, strict=True)])
    begins = np.isin(taken, starts) | ~np.isin(taken - 1, taken)
    copy, view = (
        Corpus(whole.tokens[taken], np.flatnonzero(begins), whole.learned[taken]),
        Stretches(firsts, ends).of(whole),
    )
    assert (view.identity, view.targets, view.serialized()) == (
        copy.identity,
        copy.targets,
        copy.serialized(),
    )
    places = generator.integers(0, len(taken), (2, 8))
    assert view.batch(places).identity == copy.batch(places).identity


def test_records_that_are_sorted_by_class_leave_each_class_on_both_sides(records):
    rows = [
        pair(f"item {kind}{n}", kind)
        for kind, count in (("a", 230), ("b", 225), ("c", 45))
        for n in range(count)
    ]
    splits = resolved(records(rows)).splits
    for corpus in (splits.training, splits.validation):
        assert {text[-1] for text in documents(corpus)} == {"a", "b", "c"}
    assert 0.09 < len(splits.validation) / len(splits.whole.corpus) <= 0.1


@pytest.mark.parametrize("seed", range(3))
def test_the_same_records_in_any_order_or_any_files_hold_out_the_same_ones(records, seed):
    rows = [pair(f"question {n % 70}", "x" * (1 + n % 5) + str(n)) for n in range(200)]
    expected = sorted(documents(resolved(records(rows)).splits.validation))
    random.Random(seed).shuffle(rows)
    cut = random.Random(seed).randrange(1, 199)
    splits = resolved(records(rows[:cut], "a.jsonl"), records(rows[cut:], "b.jsonl")).splits
    assert sorted(documents(splits.validation)) == expected
    held, trained = (
        {text.partition(":")[0] for text in documents(one)} for one in (splits.validation, splits.training)
    )
    assert len(held) > 1
    assert not held & trained


@pytest.mark.parametrize(
    "rows",
    [
        [pair("always", f"answer {n}") for n in range(50)],
        [pair("same", "same")] * 50,
        [pair("one", "1"), pair("two", "2")],
        [{"text": "One long text. " * 100}],
    ],
    ids=["one prompt", "one record", "two records", "one text"],
)
def test_neither_side_is_empty(records, rows):
    splits = resolved(records(rows)).splits
    assert splits.training.targets
    assert splits.validation.targets
    assert len(splits.training) + len(splits.validation) == len(splits.whole.corpus)
    assert len(rows) == 2 or len(splits.validation) <= 0.1 * len(splits.whole.corpus)


def test_each_argument_gives_its_share_and_a_resume_a_branch_and_a_replay_agree(records, tmp_path, train):
    rows = records([pair(f"q{n}", "yes") for n in range(100)])
    texts = [write(tmp_path / "folder" / f"{letter}.txt", letter * 300) for letter in "AB"]
    data = [rows, texts[0].parent, write(tmp_path / "alone.txt", "C" * 500)]
    held = "".join(documents(resolved(*data).splits.validation))
    assert [held.count(letter) for letter in "ABC"] == [0, 60, 50]
    assert 8 <= held.count("yes") <= 11

    unbroken, stopped = train(data), train(data, stop_after=3)
    branch = gd.train(from_run=stopped, out=tmp_path / "branch")
    assert outcome(gd.resume(stopped)) == outcome(unbroken) == outcome(branch)
    passages = [one for step in range(1, 7) for one in gd.replay(unbroken, step).passages]
    assert any(one.text.startswith("q") for one in passages)
    for one in passages:
        if one.text.startswith("q"):
            assert (one.source, one.text.partition(":")[0]) == (str(rows), f"q{one.line - 1}")
        elif one.text:
            assert one.source.endswith({"A": "A.txt", "B": "B.txt", "C": "alone.txt"}[one.text[0]])


def test_rows_grow_to_hold_every_example(records, base):
    long = records([pair(n, "word " * (300 + n)) for n in range(20)])
    found = gd.inspect_data(long, model=base)
    assert (found.records_cut, found.records_left_out, found.warnings) == (0, 0, [])
    assert found.lengths["longest"] <= found.context < found.lengths["longest"] + 64
    assert found.context > 1024
    assert gd.plan(long, model=base).context == found.context
    assert gd.plan(long, model=base, tokens_per_update=4096).context == 2048
    assert gd.score(base, long, device="cpu").targets == found.targets
    assert gd.inspect_data(long, model=base, context=512).records_cut == 20


@pytest.mark.parametrize(("count", "context"), [(20, 64), (300, 256), (1500, 1024)])
def test_a_fine_tune_on_few_examples_takes_shorter_rows_and_so_makes_enough_updates(
    records, base, book, count, context
):
    data = records([pair(f"{n:04}", "short answer") for n in range(count)])
    found = gd.inspect_data(data, model=base)
    assert (found.context, found.records_cut, found.records_left_out) == (context, 0, 0)
    assert gd.plan(data, model=base).context == context
    assert context == 64 or steps_of(data, model=base)[0] >= 40
    for flags in ({"steps": 5}, {"tokens_per_update": 1024}):  # which say what an update is, or how many
        assert gd.inspect_data(data, model=base, **flags).context == 1024
    assert gd.inspect_data([data, book], model=base).context == 1024


def test_an_outlier_is_left_out_whole_and_counted_also_on_a_resume_and_in_a_branch(records, train, tmp_path):
    data = records([pair("odd", "z" * 900), *(pair(n, "x" * (20 + n % 30)) for n in range(200))])
    found = gd.inspect_data(data, model="bridge")
    assert (found.context, found.records_left_out, found.records_cut) == (64, 1, 0)
    assert "left out, as they are longer than the context of 64 tokens: 1" in found.warnings[0]
    splits = resolved(data).splits
    assert "z" not in "".join(documents(splits.training) + documents(splits.validation))
    unbroken, stopped = train(data), train(data, stop_after=3)
    branch = gd.train(from_run=stopped, out=tmp_path / "branch")
    assert outcome(gd.resume(stopped)) == outcome(unbroken) == outcome(branch)


def test_examples_beyond_the_model_s_context_are_refused_with_a_context_that_works(records, base, tmp_path):
    data = records([pair(n, "word " * 2500) for n in range(3)] + [pair(f"s{n}", "short") for n in range(7)])
    with pytest.raises(
        gd.InputError, match=r"made for 2,048; .* --context 2048, which cuts 3 of the 10 examples and \d+%"
    ) as error:
        gd.train(data, model=base, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert (
        gd.train(
            data, model=base, out=tmp_path / "run", steps=1, device="cpu", **advised(error)
        ).record.config.context
        == 2048
    )


def test_a_context_that_would_cut_every_target_is_not_advised(records, base):
    data = records([pair("word " * 2500 + str(n), "yes") for n in range(3)])
    with pytest.raises(gd.InputError, match="made for 2,048; no answer begins within that") as error:
        gd.inspect_data(data, model=base)
    found = gd.inspect_data(data, model=base, **advised(error))
    assert (found.records_left_out, found.targets_cut, found.problem) == (0, 0, None)


def test_rows_that_do_not_fit_are_refused_with_a_context_that_does_and_what_that_cuts(records, train):
    data, flags = (
        records([pair(n, "x" * 1000) for n in range(10)]),
        {"model": "tiny", "batch": 1, "device": "cpu"},
    )
    flags["memory"] = gd.plan(data, **flags, context=600, recompute="block").peak_bytes
    with pytest.raises(
        gd.InputError, match=r"fits with --context 512.*which cuts 10 of the 10 examples"
    ) as error:
        train(data, **flags)
    assert train(data, **flags, **advised(error), steps=1).record.config.context == 512


def steps_of(*data, **flags):
    resolution = resolved(*data, **flags)
    job = resolution.job()
    return job.recipe.schedule.steps, job.batches.pace.updates()


def test_with_no_length_a_run_on_records_or_a_fine_tune_sees_all_of_its_data(records, base, tmp_path):
    steps, epoch = steps_of(records([pair(n, "answer") for n in range(1000)]), batch=1)
    assert steps == epoch > 750
    text = write(tmp_path / "long.txt", "some more words. " * 1000)
    steps, epoch = steps_of(text, model=base, context=16)
    assert steps == epoch > 750
    assert steps_of(text, batch=1)[0] == 750


def test_a_small_text_is_not_seen_dozens_of_times(book, base):
    for flags, epochs in (({}, 12), ({"model": base, "context": 16}, 3)):
        steps, epoch = steps_of(book, **flags)
        assert steps == epochs * epoch


def test_a_very_long_epoch_must_be_asked_for(records, monkeypatch):
    monkeypatch.setattr(resolve, "MOST_TOKENS_UNASKED", 500)
    data = records([pair(n, "answer") for n in range(100)])
    with pytest.raises(gd.InputError, match="say how long the run is to be: --epochs 1") as error:
        steps_of(data)
    steps, epoch = steps_of(data, **advised(error))
    assert steps == epoch
    assert "say how long" in gd.inspect_data(data, model="bridge").problem


@pytest.mark.parametrize(("steps", "every"), [(3, 1), (90, 9), (750, 75), (100_000, 500)])
def test_a_run_validates_about_ten_times_and_at_least_every_500_updates(book, steps, every):
    assert resolved(book, steps=steps).job().chosen.eval_every == every


def test_the_best_model_is_never_the_untuned_one(book, base, tmp_path, monkeypatch, caplog):
    losses = iter([1.0, 3.0, 2.0, 4.0])
    monkeypatch.setattr(Feed, "validate", lambda feed: Evaluation(next(losses), 1))
    flags = {"model": base, "lora": 2, "context": 16, "steps": 6, "eval_every": 2, "keep": 1, "device": "cpu"}
    run = gd.train(book, **flags, out=tmp_path / "run", stop_after=1)
    assert saved_fingerprint(f"{run.folder}@best") == saved_fingerprint(snapshot(run, 1))
    gd.resume(run)
    assert saved_fingerprint(f"{run.folder}@best") == saved_fingerprint(snapshot(run, 4))
    gd.load(run, device="cpu")
    assert "training has only raised the validation loss, from 1.0000 to 2.0000 at best" in caplog.text


def test_a_run_that_has_saved_no_update_has_no_best_and_is_told_to_resume(train, tmp_path, monkeypatch):
    class Killed(gd.Callback):
        def on_update(self, metrics):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path / "run", callbacks=[Killed()])
    with pytest.raises(gd.InputError, match="has saved no update yet") as error:
        gd.load(f"{tmp_path / 'run'}@best")
    gd.resume(words_of(str(error.value).split("`")[1])[2])
    assert saved_fingerprint(f"{tmp_path / 'run'}@best") == column(tmp_path / "run", "fingerprint")[-1]


@pytest.mark.parametrize("steps", [1, 2, 30])
@pytest.mark.parametrize("flags", [{"optimizer": "muon"}, {"schedule": "linear"}, {"schedule": "wsd"}])
def test_every_update_learns(book, flags, steps):
    schedule = resolved(book, steps=steps, **flags).job().recipe.schedule.schedule()
    rates = [schedule(step) for step in range(1, steps + 1)]
    assert min(rates) > 0
    if steps == 30 and flags != {"schedule": "wsd"}:
        assert rates[-2] - rates[-1] == pytest.approx(rates[-1])


def test_a_fine_tune_needs_data(base, book, tmp_path):
    with pytest.raises(gd.InputError, match="name the DATA to fine-tune"):
        gd.train(model=base, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert gd.plan(model=base).fits


@pytest.mark.emulated
def test_a_family_that_overflows_float16_takes_float32_on_a_card_with_no_bfloat16(
    book, base, tmp_path, monkeypatch, caplog
):
    options = {"qk_norm": True, "post_norms": True, "activation": "gelu", "scaled_embedding": True}
    gd.Decoder(gd.DecoderConfig.preset("bridge", **options), device="cpu").save(tmp_path / "ours")
    gemma = gd.export(tmp_path / "ours", tmp_path / "gemma")
    with card("sm_75") as older:
        monkeypatch.setattr(select, "_cuda", lambda: older)
        assert [gd.plan(model=model).dtype for model in (gemma, base)] == ["float32", "float16"]
        assert gd.plan(model=gemma, dtype="float16").dtype == "float16"
        assert gd.load(gemma, device="cuda").dtype == "float32"
    assert "overflow" not in caplog.text
