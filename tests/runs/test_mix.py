"""`--mix`, and lengths that are shares."""

import random
from pathlib import Path

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend.ops import IGNORE
from gpudrop.runs.resolve import Resolution
from tests.data.tools import jsonl, write
from tests.parallel.team import team
from tests.runs.objectives import PAIRS, PROMPTS, resumed, settings_of
from tests.runs.test_objectives import on_these_ranks
from tests.runs.tools import GROUPED, column, journal, outcome

LETTERS = ("abcdef", "ghijkl", "mnopqr")  # of each source, by which its tokens are known


def source(folder, number, kind, size):
    chance = random.Random(number)

    def words(most):
        return "".join(chance.choices(LETTERS[number], k=chance.randint(most // 2, most)))

    if kind == "text":
        return write(folder / f"{number}.txt", words(20 * size))
    records = [{"prompt": words(12), "completion": words(10)} for _ in range(size)]
    return write(folder / f"{number}.jsonl", jsonl(records))


@pytest.fixture
def sources(tmp_path):
    return [source(tmp_path, 0, "text", 20), source(tmp_path, 1, "text", 100)]


def job_of(data, **settings):
    return Resolution({"data": data, "model": "bridge", "device": "cpu", "context": 32} | settings).job()


@pytest.mark.parametrize("kinds", ["text text", "records records", "text records", "records text text"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_any_stretch_keeps_the_shares_and_an_epoch_has_every_target_and_none_that_validates(
    tmp_path, kinds, seed
):
    chance = random.Random(seed)
    data = [source(tmp_path, n, kind, chance.choice([4, 30, 200])) for n, kind in enumerate(kinds.split())]
    shares = np.array([chance.randint(1, 9) for _ in data])
    job = job_of(data, mix=list(shares), seed=seed, batch=4)
    batches, splits = job.batches, job.splits
    ends = np.cumsum([len(one) for one in splits.mix.training])

    for first in (0, 37):
        counts = np.zeros(len(data))
        for index in range(first, first + 60):
            batch = batches.microbatch(index)
            real = batch.documents >= 0
            owners = np.searchsorted(ends, batches.positions(index)[real], side="right")
            counts += np.bincount(owners, minlength=len(data))
            for owner, token in zip(owners, batch.inputs[real], strict=True):
                assert token > 255 or chr(token) in LETTERS[owner]
        assert counts / counts.sum() == pytest.approx(shares / shares.sum(), abs=0.02)

    seen = set()
    for index in range(batches.pace.microbatches()):
        seen.update(batches.positions(index)[batches.microbatch(index).targets != IGNORE])
    assert len(seen) == splits.training.targets
    assert len(splits.training) + len(splits.validation) == len(splits.whole.corpus)
    assert all(len(part) for part in splits.validations())


def test_a_row_that_goes_round_its_source_begins_a_document_there(sources):
    batches, wrapped = job_of(sources, mix="1,1", batch=1).batches, 0
    for index in range(60):
        batch, positions = batches.microbatch(index), batches.positions(index)
        real = batch.documents[0] >= 0
        jumps = np.diff(positions[0][real]) != 1
        assert list(np.diff(batch.documents[0][real]) != 0) == list(jumps)
        wrapped += jumps.sum()
    assert wrapped


def test_a_prompt_that_one_source_holds_out_is_trained_on_in_no_other(tmp_path):
    small = [{"prompt": f"<{n}>", "completion": "yes"} for n in range(0, 200, 10)]
    large = [{"prompt": f"<{n}>", "completion": "no"} for n in range(200)]
    data = [write(tmp_path / "small.jsonl", jsonl(small)), write(tmp_path / "large.jsonl", jsonl(large))]
    splits = job_of(data, mix="1,1", val_fraction=0.001).splits
    training, validation = (
        {n for n in range(200) if b"<%d>" % n in bytes(int(token) % 256 for token in corpus.tokens[:])}
        for corpus in (splits.training, splits.validation)
    )
    assert (training & validation, len(training | validation)) == (set(), 200)
    assert all(part.targets for part in splits.validations())


def test_each_source_is_validated_and_they_count_by_their_shares(grouped, sources, tmp_path):
    run = grouped(sources, mix=[7, 3], val_fraction=0.2)
    last = journal(run)[-1]
    for number, path in enumerate(sources, 1):
        text = path.read_text()
        held = write(tmp_path / "held.txt", text[int(len(text) * 0.8) :])
        assert last[f"val_loss/{number}"] == pytest.approx(gd.score(run, held, device="cpu").loss, rel=1e-6)
    assert last["val_loss"] == pytest.approx(0.7 * last["val_loss/1"] + 0.3 * last["val_loss/2"])
    score = gd.score(run, device="cpu")
    assert (score.loss, *score.by_source) == (last["val_loss"], last["val_loss/1"], last["val_loss/2"])
    assert score.bits_per_byte == pytest.approx(score.loss / np.log(2))
    assert gd.score(run, sources, device="cpu").by_source == ()
    assert "val_loss/1" not in journal(grouped(sources, mix=[7, 3], val=held, val_fraction=None))[-1]


def test_the_bits_are_the_same_resumed_branched_and_replayed(grouped, sources, tmp_path):
    whole, broken = grouped(sources, mix="0.7,0.3"), grouped(sources, mix="0.7,0.3", stop_after=3)
    assert outcome(gd.train(from_run=broken, out=tmp_path / "same")) == outcome(whole)
    for number, mix in enumerate(["0.3,0.7", "none"]):
        other = gd.train(from_run=broken, mix=mix, out=tmp_path / f"other-{number}").record
        assert other.validation == whole.record.validation
        assert not other.parent.same_validation
    assert outcome(gd.resume(broken)) == outcome(whole)
    assert gd.replay(whole, 5).mismatch is None
    assert column(grouped(sources, mix="0.3,0.7"), "fingerprint") != column(whole, "fingerprint")


@pytest.mark.slow
@pytest.mark.posix("they start ranks with MPICH")
def test_two_ranks_have_the_bits_of_one(sources, tmp_path):
    settings = GROUPED | {"data": sources, "mix": "0.7,0.3"}
    shared = team(2).run(on_these_ranks, **settings, out=tmp_path / "shared")
    assert outcome(shared) == outcome(gd.train(**settings, out=tmp_path / "alone"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "records", "figure"), [("dpo", PAIRS, "loss"), ("grpo", PROMPTS, "reward")])
def test_pairs_and_prompts_are_mixed_too(tmp_path, kind, records, figure):
    more = [record | {"prompt": f"so {record['prompt']}"} for record in records[:4]]
    settings = settings_of(kind, tmp_path)
    settings |= {"data": [settings["data"], write(tmp_path / "more.jsonl", jsonl(more))], "mix": "1,3"}
    whole = gd.train(**settings, out=tmp_path / "whole")
    assert outcome(resumed(gd.train(**settings, out=tmp_path / "broken", stop_after=1), settings)) == outcome(
        whole
    )
    first, *_, last = journal(whole)
    assert last[f"val_{figure}"] == pytest.approx((last[f"val_{figure}/1"] + 3 * last[f"val_{figure}/2"]) / 4)
    if kind == "dpo":  # each pair meets its own reference
        assert [first["val_loss/1_before"], first["val_loss/2_before"]] == pytest.approx([np.log(2)] * 2)
    else:
        kept = "".join(path.read_text() for path in Path(whole, "samples").iterdir())
        assert kept.count("more.jsonl") == 3 * kept.count("prompts.jsonl") > 0


def test_a_source_that_is_repeated_often_gets_a_warning(sources):
    assert gd.inspect_data(sources, mix="1,9", epochs=1).warnings == []
    assert gd.inspect_data(sources, mix="1,9", epochs=0.1).warnings == []
    (warning,) = gd.inspect_data(sources, mix="9,1", epochs=1).warnings
    assert "DATA number 1 is seen" in warning


@pytest.mark.parametrize("mix", ["1", "1,0", "1,-1", "a,b", "1,nan", "", 3])
def test_a_bad_mix_is_refused(train, sources, mix):
    with pytest.raises(gd.InputError, match="--mix takes a share above 0"):
        train(sources, mix=mix)


def test_a_source_with_nothing_to_train_on_is_refused(train, sources, tmp_path):
    one = write(tmp_path / "one.jsonl", jsonl([{"prompt": "a", "completion": "b"}]))
    with pytest.raises(gd.InputError, match="DATA 2 of the mix has nothing left"):
        train([sources[0], one], mix="1,1")


def test_epochs_and_the_warm_up_may_be_shares(book):
    # An epoch has 100 updates, and 0.07 * 100 is over 7 in floating point.
    settings = {"context": 10, "batch": 1, "val_fraction": 0}
    for epochs, steps in [(0.07, 7), (0.5, 50), (1.255, 126), (2, 200), (1e-9, 1)]:
        assert job_of(book, epochs=epochs, **settings).recipe.schedule.steps == steps
    for warmup, updates in [(0.07, 7), (0.001, 1), (0, 0), (1, 1), (30.0, 30)]:
        assert repr(job_of(book, epochs=1, warmup=warmup, **settings).recipe.schedule.warmup) == str(updates)
    with pytest.raises(gd.InputError, match="whole number of updates, or a share below 1"):
        job_of(book, warmup=1.5)
