import json
import math
import statistics

import numpy as np
import pytest

import gpudrop as gd
from tests.data.tools import jsonl, write
from tests.runs.objectives import PROMPTS, REWARDS, settings_of
from tests.runs.tools import column, journal, outcome, snapshots
from tests.support import ctrl_c


@pytest.fixture
def settings(tmp_path):
    return settings_of("grpo", tmp_path) | {"out": tmp_path / "run"}


def samples_of(run, step):
    return [
        json.loads(line) for line in (run.folder / "samples" / f"{step:08}.jsonl").read_bytes().splitlines()
    ]


def test_an_update_is_the_formula_s_of_the_kept_samples(settings):
    write(settings["model"] / "generation_config.json", '{"do_sample": false, "top_k": 1}')
    run = gd.train(**settings | {"temperature": 1.5, "every": 4, "steps": 1})
    model, tokenizer, samples = (
        gd.load(settings["model"], device="cpu"),
        gd.Tokenizer(run),
        samples_of(run, 1),
    )
    assert len({tuple(one["ids"]) for one in samples}) == 12
    loss, tokens = 0, sum(len(one["ids"]) for one in samples)
    with gd.Tape() as tape:
        for index, one in enumerate(samples):
            record, group = PROMPTS[one["line"] - 1], [s["reward"] for s in samples[index // 3 * 3 :][:3]]
            assert one["rewards"]["reward_high"] == sum(token > record["least"] for token in one["ids"])
            assert one["reward"] == sum(filter(None, one["rewards"].values()))
            advantage = (one["reward"] - np.mean(group)) / (np.std(group, ddof=1) + 1e-4)
            ids = [*tokenizer.opening, *tokenizer.encode(record["prompt"]), *one["ids"]]
            logp = gd.log_probabilities(model.logits([ids[:-1]]) / 1.5, [ids[1:]])[0, -len(one["ids"]) :]
            np.testing.assert_allclose(one["log_probabilities"], logp.numpy(), atol=1e-4)
            loss -= float(advantage) * logp.sum() / tokens
    tape.backward(loss)
    norm = math.hypot(*(np.linalg.norm(one.grad.numpy()) for one in model.parameters().values()))
    (line,) = journal(run)
    assert (line["loss"], line["grad_norm"]) == pytest.approx((float(loss), norm), rel=1e-4)
    assert line["reward"] == pytest.approx(statistics.mean(one["reward"] for one in samples))
    assert (line["length"], line["cut_short"]) == (
        tokens / 12,
        np.mean([not one["ended"] for one in samples]),
    )
    assert 0 < line["gap"] < 1e-4


@pytest.mark.slow
def test_validation_is_the_reward_of_greedy_answers_and_best_follows_it(settings, tmp_path):
    held_out = write(tmp_path / "held-out.jsonl", jsonl(PROMPTS[0] | {"prompt": f"so {n}"} for n in range(5)))
    given = settings | {"val_fraction": None, "val": held_out, "eval_every": 1}
    run = gd.resume(gd.train(**given, stop_after=2), reward=given["reward"])
    greedy = {"reward": given["reward"], "max_tokens": 3, "temperature": 0, "device": "cpu"}
    assert journal(run)[0]["val_reward_before"] == gd.generate(given["model"], held_out, **greedy).reward
    assert max(column(run, "val_reward")) == gd.generate(f"{run.folder}@best", held_out, **greedy).reward
    with pytest.raises(gd.InputError, match=r"holds out only prompts.*name the DATA"):
        gd.score(run)


@pytest.mark.slow
def test_groups_with_no_signal_count_in_the_divisor_and_alone_change_nothing(settings, tmp_path):
    def first_only(completion_ids, least):
        return [float(n == 0 and least[0] % 2) for n in range(len(least))]

    run = gd.train(**settings | {"reward": first_only, "every": 1, "val_fraction": 0, "steps": 6})
    assert column(run, "skipped") == [share == 1 for share in column(run, "no_signal")]
    assert set(column(run, "skipped")) == {False, True}
    assert gd.replay(run, 6).mismatch is None

    run = gd.train(
        **settings
        | {"reward": first_only, "every": 12, "val_fraction": 0, "out": tmp_path / "all", "steps": 1}
    )
    samples = samples_of(run, 1)
    total = sum(one["advantage"] * sum(one["log_probabilities"]) for one in samples)
    assert column(run, "loss") == [pytest.approx(-total / sum(len(one["ids"]) for one in samples), abs=1e-5)]
    assert column(run, "tokens") == [sum(len(one["ids"]) for one in samples if one["advantage"])]


@pytest.mark.parametrize(
    "fault",
    [
        "1 / 0",
        "__import__('sys').exit()",
        *(pytest.param(one, marks=pytest.mark.slow) for one in ("[float('nan')] * 3", "[1]")),
    ],
)
def test_a_reward_that_fails_stops_the_run_after_its_last_whole_update(settings, tmp_path, fault):
    settings |= {"eval_every": 0}
    whole = gd.train(**settings | {"out": tmp_path / "whole"})
    line = samples_of(whole, 3)[0]["line"]
    failing = (
        f"{REWARDS}\ndef reward_bad(least):\n    return {fault} if least[0] == {99 + line} else [None] * 3"
    )
    write(settings["reward"], failing)
    with pytest.raises(gd.InputError, match=rf"prompts\.jsonl, line {line}: reward_bad"):
        gd.train(**settings)
    assert snapshots(settings["out"])[-1] == 2

    write(settings["reward"], REWARDS)
    with pytest.raises(gd.InputError, match=r"as reward was .*--allow-drift"):
        gd.resume(settings["out"], reward=settings["reward"])
    run = gd.resume(settings["out"], reward=settings["reward"], allow_drift=True)
    assert outcome(run)[1] == outcome(whole)[1]


def test_scores_that_ctrl_c_may_have_spoiled_are_not_trained_on(settings, tmp_path):
    calls = []

    def reward(completion_ids, **others):
        calls.append(None)
        if len(calls) == interrupted:
            press()
            return [0] * len(completion_ids)  # as when the program that marks them is killed
        return [sum(ids) for ids in completion_ids]

    settings |= {"eval_every": 0, "steps": 2, "reward": reward}
    interrupted = None
    whole = gd.train(**settings | {"out": tmp_path / "whole"})
    interrupted = 2 * len(calls)  # the last of the next run
    with ctrl_c() as press, pytest.raises(KeyboardInterrupt):
        gd.train(**settings)
    assert snapshots(settings["out"])[-1] == 1
    assert outcome(gd.resume(settings["out"], reward=reward))[1] == outcome(whole)[1]


def test_opening_a_run_never_runs_its_reward(settings, tmp_path):
    run = gd.train(**settings, stop_after=2)
    write(settings["reward"], f"open({str(tmp_path / 'ran')!r}, 'w')\n{REWARDS}")
    for command in (gd.resume, lambda run: gd.train(from_run=run, out=tmp_path / "branch")):
        with pytest.raises(gd.InputError, match="--reward"):
            command(run)
    again = gd.replay(run, 2)
    assert again.mismatch is None
    kept = [(one["text"], one["advantage"]) for one in samples_of(run, 2)]
    assert [(one.text, one.advantage) for _, one in again.samples] == kept
    assert all(prompt.endswith(PROMPTS[one.line - 1]["prompt"]) for prompt, one in again.samples)
    assert not (tmp_path / "ran").exists()

    write(run.folder / "samples" / "00000002.jsonl", jsonl(samples_of(run, 2)[1:]))
    with pytest.raises(gd.InputError, match=r"00000002\.jsonl is damaged"):
        gd.replay(run, 2)


@pytest.mark.slow
def test_a_branch_s_best_is_judged_by_its_own_reward(settings, tmp_path):
    parent = gd.train(**settings, stop_after=2)
    same = gd.train(from_run=parent, reward=settings["reward"], out=tmp_path / "same", stop_after=3)
    assert same.record.parent.same_validation
    lower = gd.train(from_run=parent, reward=lambda least: [-5] * len(least), out=tmp_path / "lower")
    assert {line.get("val_reward") for line in journal(lower)} == {None, -5}


def test_a_column_that_changes_is_drift(settings):
    run = gd.train(**settings, stop_after=1)
    write(settings["data"], jsonl(one | {"least": 0} for one in PROMPTS))
    with pytest.raises(gd.InputError, match="as records was"):
        gd.resume(run, reward=settings["reward"])


def test_a_row_holds_the_longest_prompt_and_its_answer(settings):
    del settings["context"], settings["out"]
    assert gd.plan(**settings | {"model": "bridge", "max_tokens": 100}).context == 164
    found = gd.inspect_data(**settings, examples=1)
    (shown,) = found.examples
    assert found.targets == 0
    assert (shown.text.endswith("the 0"), shown.targets) == (True, [])
