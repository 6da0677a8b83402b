"""Answering a file of prompts, and scoring the answers."""

import asyncio
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.checkpoints.models import open_model
from gpudrop.data.questions import read_questions
from gpudrop.data.read.finding import Finder
from gpudrop.data.read.records import ASKING, Fields
from gpudrop.inference.sampling import Turns
from gpudrop.model.generation import TextGenerator
from gpudrop.training.rewards import Rewards
from tests.data.tools import chat, jsonl, write
from tests.formats.tools import TEMPLATE, write_base

BRIEF = {"device": "cpu", "max_tokens": 5}
USER = {"role": "user", "content": "the"}
ASKED = "<s>u the</s><s>a "


@pytest.fixture(autouse=True)
def _base(_folder_with_a_book):
    write_base(Path("base"), context=64)


def questions_of(name, content, **fields):
    files = Finder(Fields(objective=ASKING, **fields)).find([str(write(Path(name), content))])
    return read_questions(files, open_model("base").tokenizer())


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def test_each_layout_gives_its_prompt_without_the_last_answer():
    cases = [  # a record, what the model is given, what a reward is shown, and the record's own answer
        ({"prompt": "the"}, ASKED, "the", None),
        ({"prompt": "the", "completion": " end"}, "<s>the", "the", " end"),
        ({"Question": "the", "answer": 4, "label": False}, ASKED, "the", "4"),
        ({"instruction": "the", "system": "he"}, "<s>s he</s>" + ASKED, "the", None),
        ({"prompt": [USER]}, ASKED, [USER], None),
        ({"prompt": "the", "chosen": "a", "rejected": "b"}, "<s>the", "the", "a"),  # as DPO has it
        ({"prompt": [USER], "question": "the", "answer": "a"}, ASKED, [USER], "a"),
        ({"problem": "the", "solution": "so a", "answer": "a"}, ASKED, "the", None),
        ({"conversations": [{"from": "human", "value": "the"}]}, ASKED, [USER], None),
        (chat("the", "a"), ASKED, [USER], "a"),
        ({"text": "the"}, "<s>the", "the", None),
    ]
    found, tokenizer = (
        questions_of("a.jsonl", jsonl(case[0] for case in cases)),
        open_model("base").tokenizer(),
    )
    for question, (record, text, shown, answer) in zip(found, cases, strict=True):
        assert (question.record, question.shown, question.answer) == (record, shown, answer)
        assert "".join(tokenizer.decode(question.ids)).replace(" ", "") == text.replace(" ", "")


def test_no_answer_gets_into_a_prompt():
    (question,) = questions_of("a.jsonl", jsonl([chat("the", "so a") | {"gold": "a"}]), completion="gold")
    assert (question.shown, question.answer) == ([USER], "a")
    with pytest.raises(gd.InputError, match="'text' may be the answer"):
        questions_of("a.jsonl", jsonl([{"prompt": "the", "text": "a"}]))


@pytest.mark.parametrize(
    ("name", "content", "fields"),
    [
        ("a.csv", "id,prompt\n7,the\n", {}),
        ("a.txt", "\nthe\r\n", {}),
        ("a.tsv", "id\task\n7\tthe\n", {"prompt": "ask"}),
    ],
)
def test_tables_and_lines_are_prompts(name, content, fields):
    (question,) = questions_of(name, content, **fields)
    assert (question.shown, question.place) == ("the", f"{name}, line 2")


def test_a_table_s_columns_reach_a_reward_by_their_names_and_its_answers_however_they_are_spelt():
    asked = questions_of("a.csv", "prompt,answer, level ,\nthe,12.0,1,\nthe,e\u0301,2,\n".encode())
    assert asked[0].record == {"prompt": "the", "answer": "12.0", "level": "1"}
    exact = Rewards("exact", asked)
    assert exact.of(asked[0], ["12", "12.0", "120"], [[]] * 3) == [{"exact": score} for score in (1, 1, 0)]
    assert exact.of(asked[1], ["\u00e9", "e"], [[]] * 2) == [{"exact": 1}, {"exact": 0}]


def test_the_command_writes_each_record_in_order_with_the_answer_that_it_gets_alone(gpudrop):
    records = [{"id": n, "question": "the " * (n * 7 % 5) + "é", "answer": "no"} for n in range(5)]
    model, tokenizer = gd.load("base", device="cpu"), open_model("base").tokenizer()
    alone = [
        "".join(tokenizer.decode(model.generate(one.ids, max_tokens=5, temperature=0, stop=tokenizer.stops)))
        for one in questions_of("a.jsonl", jsonl(records))
    ]
    records[3]["answer"] = f"{alone[3]}\n"
    write(Path("a.jsonl"), jsonl(records))
    line = "generate base a.jsonl --temperature 0 --device cpu --max-tokens 5 --rows 2 --reward exact"
    status, out, err = gpudrop(f"{line} --out new/answers.jsonl")
    assert (status, out.split()[:2], out.split()[-2:]) == (0, ["answers", "5"], ["reward", "0.2000"])
    assert "Answer 5/5" in err
    assert lines("new/answers.jsonl") == [
        one | {"generated": text, "reward": float(one["id"] == 3)}
        for one, text in zip(records, alone, strict=True)
    ]


@pytest.mark.slow
def test_a_seed_gives_the_same_answers_with_any_rows_and_equal_prompts_get_others():
    data = write(Path("a.jsonl"), jsonl([{"text": "the"}] * 4))
    first, again, other = (
        [one["generated"] for one in gd.generate("base", data, **BRIEF, **options).records]
        for options in ({}, {"rows": 3}, {"seed": 1})
    )
    assert first == again
    assert len({*first, *other}) == 8


@pytest.mark.slow
def test_what_is_written_survives_ctrl_c():
    def progress(done, total):
        if done == 2:
            raise KeyboardInterrupt

    data = write(Path("a.jsonl"), jsonl([{"text": "the"}] * 4))
    with pytest.raises(KeyboardInterrupt):
        gd.generate("base", data, out="b.jsonl", rows=1, progress=progress, **BRIEF)
    assert lines("b.jsonl") == gd.generate("base", data, rows=1, **BRIEF).records[:2]


def test_the_same_command_goes_on_after_a_stop_to_the_same_bytes(monkeypatch):
    data = write(Path("a.jsonl"), jsonl({"prompt": "the " * (1 + n % 3), "answer": "a"} for n in range(20)))
    generate = partial(gd.generate, "base", data, rows=2, reward="exact", **BRIEF)
    whole, out, asked, answers = generate(out="whole.jsonl"), Path("out.jsonl"), [], TextGenerator.answers

    def stop(done, total):
        if done == 19:
            raise KeyboardInterrupt

    def watched(self, prompts, seed):
        asked.extend(prompt.number for prompt in prompts)
        return answers(self, prompts, seed)

    with pytest.raises(KeyboardInterrupt):
        generate(out=out, progress=stop)
    left = out.read_bytes()
    with pytest.raises(gd.InputError, match="exists already"):
        generate(out=out, seed=1)
    assert out.read_bytes() == left
    notes = Path("out.jsonl.partial/answers")
    notes.write_bytes(notes.read_bytes().replace(b"\n[8, [[[", b"\n[8, [[[1"))
    monkeypatch.setattr(TextGenerator, "answers", watched)
    assert generate(out=out) == whole
    assert (asked, out.read_bytes()) == ([*range(8, 20)], Path("whole.jsonl").read_bytes())
    assert list(Path().glob("*.partial")) == []
    with pytest.raises(gd.InputError, match="exists already"):
        generate(out=out)


def test_an_answer_is_over_at_a_tag_of_several_tokens():
    Path("base/chat_template.jinja").write_text(TEMPLATE.replace("</s>", "<|done|>"))
    tokenizer = open_model("base").tokenizer()
    turns, ids = Turns(tokenizer), tokenizer.encode("</s>a<|b<|done|>")[1:].tolist()
    assert [turns.is_over(ids[:end]) for end in range(1, len(ids) + 1)] == [False] * (len(ids) - 1) + [True]
    assert turns.text(ids) == turns.text([*ids[:-8], tokenizer.end]) == " a<|b"


def test_a_file_s_functions_get_trl_s_arguments_and_their_scores_add_up(gpudrop):
    code = """
        def reward_size(prompts, completions, completion_ids, size, **columns):
            assert (prompts, list(columns), completions[0][0]["role"]) == ([USER], [], "assistant")
            prompts.clear()
            return [size[0] and size[0] * len(completion_ids[0])]

        async def reward_asked(prompts):
            return [len(prompts)]

        def helper(): ...
    """
    write(Path("r.py"), f"USER = [{USER}]\n" + code.replace("\n        ", "\n"))
    write(Path("a.jsonl"), jsonl([{"prompt": [USER], "size": 2}, {"prompt": [USER]}]))
    status, out, err = gpudrop("generate base a.jsonl --reward r.py --max-tokens 3 --device cpu --json")
    assert status == 0, err
    assert json.loads(out) == {
        "answers": 2,
        "tokens": 6,
        "cut_short": 2,
        "reward": 4,
        "rewards": {"reward_size": 6, "reward_asked": 1},
    }


def test_a_partial_is_a_reward_and_coroutines_share_a_loop_even_within_another():
    code = """
        import asyncio, functools, sys
        loops = set()

        async def counted(completions, factor):
            loops.add(asyncio.get_running_loop())
            return [factor * len(loops) if completions[0] else sys.exit()]

        reward_loops = functools.partial(counted, factor=3)
    """
    questions = questions_of("a.jsonl", jsonl([{"text": "a"}]))
    rewards = Rewards(write(Path("r.py"), code.replace("\n        ", "\n")), questions)

    async def in_a_notebook():
        return rewards.of(questions[0], ["a"], [[1]])

    assert asyncio.run(in_a_notebook()) == [{"reward_loops": 3}]
    with pytest.raises(gd.InputError, match="reward_loops failed: SystemExit"):
        rewards.of(questions[0], [""], [[1]])
    assert rewards.of(questions[0], ["a"], [[1]]) == [{"reward_loops": 3}]


@pytest.mark.parametrize("result", [[1], 1.0, [1, np.nan], [np.inf, 1], ["1", "2"], "12", {0: 1, 1: 1}, None])
def test_a_reward_that_returns_anything_else_is_named_with_the_record_s_line(result):
    questions = questions_of("a.jsonl", jsonl([{"text": "a"}, {"text": "b"}]))

    def reward_odd(**_):
        return result

    with pytest.raises(gd.InputError, match=r"a\.jsonl, line 2: reward_odd must return a list of 2"):
        Rewards(reward_odd, questions).of(questions[1], ["a", "b"], [[1], [2]])


@pytest.mark.parametrize(
    ("record", "options", "cause"),
    [
        ({"text": "a"}, {"reward": lambda completions: 1 / 0}, "line 1: <lambda> failed: ZeroDivisionError"),
        (
            {"text": "a"},
            {"reward": lambda gold: [1]},
            "takes 'gold', and the data offers only prompts, .*, text",
        ),
        ({"text": "a"}, {"reward": "empty.py"}, "no function whose name begins with `reward`"),
        ({"text": "a"}, {"reward": "exatc"}, "cannot read the code in exatc"),
        ({"text": "a"}, {"reward": 3}, "takes exact, a Python file or functions"),
        ({"text": "a"}, {"rows": 0}, "rows"),
        ({"text": "a"}, {"out": "."}, "exists already"),
        ({"text": "é" * 99}, {}, "line 1: the prompt has .* tokens, and the model's context is 64"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, {}, "line 1: the record has no prompt"),
    ],
)
def test_bad_input_is_refused_with_its_cause(record, options, cause):
    write(Path("empty.py"), "reward_limit = 3")
    with pytest.raises(gd.InputError, match=cause):
        gd.generate("base", write(Path("a.jsonl"), jsonl([record])), **BRIEF, **options)
