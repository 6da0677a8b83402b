"""`gpudrop data`, and what `train` says of its data."""

import json
from pathlib import Path

import gpudrop as gd
from tests.data.tools import chat, jsonl, write
from tests.runs.tools import column

SUMS = [
    {"prompt": f"{n:02} + 1 =", "completion": f" {n + 1:02}"} for n in range(40)
]  # of 8 tokens, 3 and the end


def saved(records, name="data.jsonl"):
    return write(Path(name), jsonl(records))


def test_it_marks_the_targets_and_shows_the_figures_and_the_warnings_and_makes_no_run(gpudrop):
    saved([chat("Hi\x1b[2J", "Hello"), chat("Go on", "and on " * 9), chat("No answer")])
    before = set(Path().iterdir())
    status, out, err = gpudrop("data data.jsonl --context 40 --val-fraction 0 --lr 0.1")
    assert (status, err, set(Path().iterdir())) == (0, "", before)
    assert "data.jsonl, line 1:\n  user:\n  Hi\\x1b[2J\n  assistant:\n  «Hello<|endoftext|>»\n" in out
    assert "  «and on and on and»\n" in out
    for part in (
        "chats in 'messages'",
        "2, and 1 left out",
        "longest 87",
        "47 targets, by the context of 40",
    ):
        assert part in out
    assert "Warning: 1 of 3 records in data.jsonl were cut" in out


def test_its_json_counts_the_whole_of_the_data_and_lists_the_first_examples(gpudrop):
    found = json.loads(gpudrop(f"data {saved(SUMS)} --json --examples 1 --context 25").out)
    assert (found["records"], found["tokens"], found["targets"], found["warnings"]) == (40, 480, 160, [])
    assert found["examples"] == [{"text": "00 + 1 = 01<|endoftext|>", "targets": [" 01<|endoftext|>"]}]
    assert (found["validation_tokens"], found["rows"], round(found["padding"], 9)) == (48, 18, 0.04)


def test_it_shows_data_that_train_would_refuse_and_says_why(gpudrop):
    status, out, _ = gpudrop(f"data {saved(SUMS[:1])}")
    assert (status, "« 01<|endoftext|>»" in out) == (0, True)
    assert "`train` would refuse this: every record is held out" in out


def test_plain_text_is_shown_as_far_as_a_row_goes():
    found = gd.inspect_data("book.txt", context=8)
    assert [(one.text, one.targets, one.is_cut) for one in found.examples] == [
        ("000 is o", ["00 is o"], True)
    ]
    assert (found.records, found.lengths["median"]) == (1, Path("book.txt").stat().st_size)


def test_held_out_records_that_are_also_trained_on_are_counted():
    assert gd.inspect_data(saved([*SUMS, *SUMS])).warnings == []  # copies stay on one side
    (warning,) = gd.inspect_data(saved(SUMS[:30]), val=saved(SUMS[29:], "val.jsonl")).warnings
    assert warning.startswith("1 of the 11 held-out records")


def test_train_prints_the_summary_warns_of_data_that_it_will_not_see_and_counts_every_token_in_its_speed(
    gpudrop,
):
    flags = f"{saved(SUMS)} --model bridge --context 25 --batch 1 --steps 3 --device cpu"
    err = gpudrop(f"train {flags} --out run").err
    assert "480, with 160 targets to learn (33%)" in err
    assert "4.0% of 18 rows" in err
    warning = "the run will see only 17% of the data, as it makes 3 of the 18 updates of an epoch"
    assert warning in err
    assert warning in gpudrop(f"data {flags}").out
    assert (column("run", "inputs"), column("run", "tokens")) == ([24] * 3, [8, 16, 24])
    assert f"  {48 / sum(column('run', 'seconds')[1:]):,.0f} tokens/s" in err


def test_plain_text_that_the_default_length_will_not_cover_gets_a_warning():
    (warning,) = gd.inspect_data("book.txt", context=1, batch=1).warnings
    assert warning.startswith("the run will see only 20% of the data")
    assert gd.inspect_data("book.txt", context=1, batch=1, steps=5).warnings == []


def test_eval_reads_a_table_by_the_runs_columns_or_by_those_that_are_named(gpudrop):
    write(
        Path("a.csv"),
        "".join(f"{row}\n" for row in ["en;fr", *(f"{n}?;é{n}" for n in range(10))]).encode("cp1252"),
    )
    flags = "--prompt-field en --completion-field fr --encoding cp1252"
    assert (
        gpudrop(f"train a.csv {flags} --model bridge --steps 2 --stop-after 1 --out run --device cpu").status
        == 0
    )
    assert gpudrop("resume run").status == 0
    scores = [
        json.loads(gpudrop(f"eval run a.csv --encoding cp1252 --json --device cpu {more}").out)["targets"]
        for more in ("", "--prompt-field fr --completion-field en")
    ]
    assert scores == [40, 30]
