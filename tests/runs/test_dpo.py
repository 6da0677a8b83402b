import math

import numpy as np
import pytest

import gpudrop as gd
from tests.data.tools import chat, documents, jsonl, prepared, write
from tests.runs.objectives import PAIRS, settings_of
from tests.runs.tools import column, journal


@pytest.fixture
def settings(tmp_path):
    return settings_of("dpo", tmp_path) | {"out": tmp_path / "run"}


def summed(model, tokenizer, prompt, answer):
    """An answer's log-probability and its length, by itself in a row."""
    ids = [*tokenizer.opening, *tokenizer.encode(prompt + answer), *tokenizer.stops]
    first = len(tokenizer.opening) + len(tokenizer.encode(prompt))
    logp = gd.log_probabilities(model.logits([ids[:-1]]), [ids[1:]]).numpy()[0, first - 1 :]
    return logp.sum(), len(logp)


def test_the_figures_are_those_of_the_formula_however_the_pairs_are_packed(settings):
    settings |= {"val_fraction": 0, "every": 12, "steps": 2, "dpo_beta": 0.3, "sft_weight": 0.5, "lora": 2}
    run = gd.train(**settings, stop_after=1)
    tokenizer, models = gd.Tokenizer(run), [gd.load(one, device="cpu") for one in (run, settings["model"])]
    (ours, lengths), (theirs, _) = np.transpose(
        [
            [
                [summed(model, tokenizer, one["prompt"], one[side]) for side in ("chosen", "rejected")]
                for one in PAIRS
            ]
            for model in models
        ],
        (0, 3, 1, 2),
    )
    margins = 0.3 * (ours - theirs) @ [1, -1]
    first, second = journal(gd.resume(run))
    assert first["loss"] == pytest.approx(
        math.log(2) - 0.5 * theirs[:, 0].sum() / lengths[:, 0].sum(), abs=1e-5
    )
    expected = np.logaddexp(0, -margins).mean() - 0.5 * ours[:, 0].sum() / lengths[:, 0].sum()
    assert (second["loss"], second["margin"]) == pytest.approx((expected, margins.mean()), abs=1e-5)
    assert second["accuracy"] == pytest.approx((margins > 0).mean())


def test_it_validates_on_pairs_and_eval_scores_the_chosen(settings, tmp_path):
    held_out = write(tmp_path / "held-out.jsonl", jsonl([PAIRS[0] | {"prompt": "so"}]))
    run = gd.train(**settings | {"val_fraction": None, "val": held_out, "lr": None, "steps": 2})
    assert (run.record.settings.objective, run.record.settings.lr) == ("dpo", 1e-6)
    assert journal(run)[0]["val_loss_before"] == pytest.approx(math.log(2), abs=1e-6)
    assert column(run, "val_loss")[-1] < math.log(2) < math.log(2) + journal(run)[-1]["val_margin"]
    logp, length = summed(gd.load(run, device="cpu"), gd.Tokenizer(run), "so", PAIRS[0]["chosen"])
    for data in ((), held_out):
        assert gd.score(run, data, device="cpu").loss == pytest.approx(-logp / length, rel=1e-5)


@pytest.mark.slow
def test_a_branch_with_another_beta_does_not_compare_its_loss_with_the_parent_s(settings, tmp_path):
    parent = gd.train(**settings, stop_after=2)
    for beta in (0.1, 0.5):
        branch = gd.train(from_run=parent, dpo_beta=beta, out=tmp_path / str(beta), stop_after=3)
        assert branch.record.parent.same_validation == (beta == 0.1)


def test_a_prompt_has_its_system_message_and_not_the_chosen_answer(tmp_path):
    system, (user, good), (_, bad) = (
        {"role": "system", "content": "s"},
        *(chat("q", a)["messages"] for a in "ab"),
    )
    usual = {"prompt": [system, user], "chosen": [good], "rejected": [bad]}
    records = [
        usual,
        usual | {"chosen": [user, good], "rejected": [user, bad]},
        {"messages": [system, user, good], "chosen": "a", "rejected": "b"},
    ]
    first, *others = documents(prepared(write(tmp_path / "a.jsonl", jsonl(records))).corpus)
    assert others == [first, first]


def test_a_damaged_reference_is_refused(settings):
    run = gd.train(**settings, stop_after=1)
    kept = run.folder / "reference.safetensors"
    kept.write_bytes(kept.read_bytes()[:-40] + bytes(40))
    with pytest.raises(gd.InputError, match=r"reference\.safetensors is gone, damaged"):
        gd.resume(run)


def test_a_pair_shares_a_row_that_is_too_short_and_one_with_no_answer_is_left_out(tmp_path):
    pair = {"chosen": "a " + "b" * 20, "rejected": "a " + "c" * 20}
    records = [pair, pair | {"rejected": "a c"}, pair | {"rejected": ""}, pair | {"chosen": ""}]
    found = prepared(write(tmp_path / "a.jsonl", jsonl(records)), context=12)
    assert documents(found.corpus) == ["a bbbba cccc", "a bbbbbba c<|endoftext|>"]
    assert found.corpus.rejected.tolist() == [False] * 6 + [True] * 6 + [False] * 8 + [True] * 4


@pytest.mark.parametrize(
    ("records", "given", "refusal"),
    [
        ([*PAIRS, chat("Why?", "So.")], {}, r"line 13: only some records"),
        ([chat("Why?", "So.")], {"objective": "dpo"}, "DPO takes records with `chosen` and `rejected`"),
        (PAIRS, {"objective": "sft", "dpo_beta": 0.2}, "--dpo-beta is a setting of DPO"),
        (PAIRS, {"max_tokens": 3}, "--max-tokens is a setting of GRPO"),
    ],
)
def test_what_is_not_dpo_is_refused(settings, records, given, refusal):
    write(settings["data"], jsonl(records))
    with pytest.raises(gd.InputError, match=refusal):
        gd.train(**settings | given)


@pytest.mark.parametrize("name", ["rejected", "rejected_response"])
def test_a_pair_under_other_names_is_not_silently_a_plain_fine_tune(name, tmp_path):
    data = write(tmp_path / "pairs.jsonl", jsonl([{"query": "2 + 2?", "response": "4", name: "5"}] * 4))
    with pytest.raises(gd.InputError, match=f"has '{name}' and no 'chosen'.*--objective sft"):
        gd.plan(data, device="cpu")
    assert gd.plan(data, device="cpu", objective="sft").fits
