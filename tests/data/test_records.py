"""Each record is read by itself: what has a role reaches the model, or the file is refused."""

import json
import math

import pyarrow
import pyarrow.parquet
import pytest

import gpudrop as gd
from gpudrop.data.chat.messages import Chat
from gpudrop.data.read.finding import Finder
from gpudrop.data.read.records import Completion, Fields, Record
from gpudrop.data.tokenize.tokenizer import END
from tests.data.test_layouts import arrow, save_to_disk, sheet
from tests.data.tools import chat, documents, jsonl, prepared, write


def message(role, content=None, **more):
    return {"role": role, **({} if content is None else {"content": content}), **more}


def part(kind, **fields):
    return {"type": kind, **fields}


def read(record, **fields):
    return Record(record, Fields(**fields)).content()


ASK, SAY, RULE = message("user", "Depth?"), message("assistant", "Six."), message("system", "Be brief.")
WRONG, HELLO = message("assistant", "Ten."), chat("Ahoy", "Aye")["messages"]
FUNCTION = {"name": "sound", "arguments": {"bay": 2, "unit": None}}
CALL = {"type": "function", "function": FUNCTION}
TOOL = {"type": "function", "function": {"name": "sound", "parameters": {"type": "object"}}}
THOUGHT = SAY | {"reasoning_content": "Hm.", "thinking": "Hm."}
CALLED = [ASK, message("assistant", "", tool_calls=[CALL]), message("tool", '{"fathoms": 6}'), SAY]
PLAIN = {"question": "Depth?", "answer": "Six."}


def turn(question, answer="Six."):
    return Chat(chat(question, answer)["messages"], answers=(1,))


SAME = {
    "a text is the prompt": ({"text": "Depth?", "response": "Six."}, turn("Depth?")),
    "a text is an input": ({"instruction": "Find", "text": "Six.", "output": "Six."}, turn("Find\n\nSix.")),
    "a text is a copy": (PLAIN | {"text": "### Q:\nDepth?\n### A:\nSix."}, turn("Depth?")),
    "a copy of a completion": ({"prompt": "a", "completion": " b", "text": "a b"}, Completion("a", " b")),
    "a copy of a chat": ({"messages": [ASK, SAY], "text": "<u>Depth?", "answer": 6}, turn("Depth?")),
    "an instruction leads": (PLAIN | {"instruction": "Say"}, turn("Say\n\nDepth?")),
    "beside a completion": (
        {"system": "Be brief.", "context": "A bay.", "prompt": "Depth?", "completion": "Six."},
        Chat([RULE, message("user", "Depth?\n\nA bay."), SAY], answers=(2,)),
    ),
    "system beside a chat": (
        {"system": "Be brief.", "messages": [ASK, SAY]},
        Chat([RULE, ASK, SAY], answers=(2,)),
    ),
    "two system messages": (
        {"system": "Sail.", "messages": [RULE, ASK, SAY]},
        Chat([message("system", "Sail.\n\nBe brief."), ASK, SAY], answers=(2,)),
    ),
    "an answer beside a chat": (
        {"messages": [*HELLO, ASK], "response": "Six."},
        Chat([*HELLO, ASK, SAY], answers=(3,)),
    ),
    "nulls": (PLAIN | {"messages": None, "input": math.nan, "image": None, "id": 7}, turn("Depth?")),
    "numbers": ({"instruction": "Negate", "input": 0, "output": False}, turn("Negate\n\n0", "false")),
    "an object": ({"question": "Depth?", "answer": {"ü": [6]}}, turn("Depth?", '{"ü": [6]}')),
    "JSON as text": ({"question": "Depth?", "answer": '{"a":6}'}, turn("Depth?", '{"a":6}')),
    "a class is no mark": ({"text": "Dull.", "label": False}, "Dull."),
    "options": (
        PLAIN | {"chat_template_kwargs": '{"fast": true}'},
        turn("Depth?")._replace(options={"fast": True}),
    ),
    "reasoning beside": (PLAIN | {"reasoning": "Hm."}, Chat([ASK, THOUGHT], answers=(1,))),
    **{
        f"a part of {kind}": (
            chat("Depth?", [part(kind, **{key: "Hm."}), part("output_text", text="Six.")]),
            Chat([ASK, THOUGHT], answers=(1,)),
        )
        for kind, key in (("reasoning", "text"), ("thinking", "thinking"))
    },
    "parts with values": (
        {
            "messages": [
                message("user", [part("text", value="Dep"), part("text", value="th?")]),
                message("assistant", [part("text", value="Ten.")], loss_weight=0.0),
                SAY,
            ]
        },
        Chat([ASK, WRONG | {"loss_weight": 0}, SAY], answers=(2,)),
    ),
    "Anthropic's blocks": (
        {
            "tools": [{"name": "sound", "input_schema": {"type": "object"}}],
            "messages": [
                ASK,
                message("assistant", [part("tool_use", name="sound", input=FUNCTION["arguments"])]),
                message("user", [part("tool_result", content=[part("text", text='{"fathoms": 6}')])]),
                SAY,
            ],
        },
        Chat(CALLED, [TOOL], (1, 3)),
    ),
    "arguments as text, and a result as an object": (
        {
            "messages": [
                ASK,
                message(
                    "assistant",
                    "",
                    tool_calls=[CALL | {"function": FUNCTION | {"arguments": '{"bay":2,"unit":null}'}}],
                ),
                message("tool", {"fathoms": 6}),
                SAY,
            ]
        },
        Chat(CALLED, answers=(1, 3)),
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_a_record_comes_to_its_one_form(name):
    record, expected = SAME[name]
    assert read(record) == expected


@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        ({"question": "Depth?", "chosen": "Six.", "rejected": "Ten."}, turn("Depth?")),
        ({"prompt": [*HELLO, ASK], "chosen": [SAY], "rejected": [WRONG]}, None),
        ({"messages": [*HELLO, ASK], "chosen": SAY, "rejected": WRONG}, None),
        ({"prompt": "Ahoy", "chosen": [*HELLO, ASK, SAY], "rejected": [*HELLO, ASK, WRONG]}, None),
        ({"history": [["Ahoy", "Aye"]], "question": "Depth?", "chosen": "Six.", "rejected": "Ten."}, None),
        ({"chosen": "It is six.", "rejected": "It is seven."}, Completion("It is", " six.")),
    ],
)
def test_both_answers_of_a_pair_follow_one_prompt_and_sft_takes_the_chosen(pair, expected):
    chosen, rejected = Record(pair, Fields()).pair()
    assert chosen == read(pair, objective="sft") == (expected or Chat([*HELLO, ASK, SAY], answers=(3,)))
    if isinstance(chosen, Chat):
        assert rejected == chosen._replace(messages=[*chosen.messages[:-1], WRONG])
    else:
        assert rejected == Completion("It is", " seven.")


def test_texts_beside_a_prompt_go_on_from_it_for_dpo_and_answer_it_for_sft():
    pair = {"prompt": "Depth?", "chosen": "Six.", "rejected": "Ten."}
    assert Record(pair, Fields()).pair() == (Completion("Depth?", "Six."), Completion("Depth?", "Ten."))
    assert read(pair, objective="sft") == turn("Depth?")


@pytest.mark.parametrize(
    ("record", "ignore", "expected"),
    [
        (PLAIN | {"Images": ["a.png"]}, "images", turn("Depth?")),
        ({"audio": {"bytes": b"\0"}, "text": "Ahoy"}, "audio", "Ahoy"),
        (
            chat([part("image_url", image_url="a"), part("text", text="Depth?")], "Six."),
            "images",
            turn("Depth?"),
        ),
        ({"messages": [ASK | {"images": ["a"]}, SAY]}, "images", turn("Depth?")),
        ({"messages": [ASK, SAY | {"weight": 2}]}, "weight", turn("Depth?")),
        (PLAIN | {"solution": "Sound it."}, "solution", turn("Depth?")),
        (PLAIN | {"label": 0}, "label", turn("Depth?")),
    ],
)
def test_what_cannot_reach_the_model_is_refused_until_it_is_ignored(record, ignore, expected):
    with pytest.raises(gd.InputError, match=ignore):
        read(record)
    assert read(record, ignore=(ignore,)) == expected


@pytest.mark.parametrize(
    ("ignore", "record", "answer"),
    [
        ("system", {"system_prompt": "Sail.", "messages": [RULE, ASK, SAY]}, "Six."),
        ("tools", {"tools": [TOOL], "messages": [ASK, SAY]}, "Six."),
        ("calls", {"messages": CALLED}, "Six."),
        ("calls", {"messages": [ASK, CALLED[1] | {"content": "Wait."}, *CALLED[2:]]}, "Wait.\n\nSix."),
        ("reasoning", {"messages": [ASK, THOUGHT]}, "Six."),
        ("reasoning", chat("Depth?", "<think>Hm.</think>\n\nSix."), "Six."),
        ("context", PLAIN | {"Context": "A bay."}, "Six."),
    ],
)
def test_an_ignored_part_is_absent(ignore, record, answer):
    assert read(record, ignore=(ignore,)) == turn("Depth?", answer) != read(record)


MIXED = [
    {"text": "A text that is longer than any row. " * 2},
    {"prompt": "2 + 2 =", "completion": " 4"},
    chat("Ahoy", "Aye"),
    {"text": "Another."},
    {"instruction": "Add", "output": "5"},
]


@pytest.mark.parametrize("name", ["a.jsonl", "reversed.jsonl", "a.csv", "a.parquet"])
def test_layouts_may_be_mixed_in_a_file(tmp_path, name):
    columns = dict.fromkeys(column for record in MIXED for column in record)
    contents = {
        "a.jsonl": jsonl(MIXED),
        "reversed.jsonl": jsonl(MIXED[::-1]),
        "a.csv": sheet([dict.fromkeys(columns, "") | record for record in MIXED]),
        "a.parquet": arrow([columns | record for record in MIXED], pyarrow.parquet.write_table),
    }
    path = write(tmp_path / name, contents[name])
    texts = [MIXED[0]["text"], " 4", "Aye", "Another.", "5"]
    assert sorted(documents(prepared(path, context=40).corpus, learned_only=True)) == sorted(
        text + END for text in texts
    )
    found = gd.inspect_data(path, context=40, val_fraction=0, epochs=1)
    assert (found.records, len(found.examples), found.lengths["longest"]) == (5, 5, len(texts[0]) + 1)
    assert found.warnings == []


def test_a_run_on_completions_keeps_the_template_of_a_later_chat(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(MIXED[1:3]))
    run = gd.train(
        path, model="bridge", context=32, steps=1, val_fraction=0, out=tmp_path / "run", device="cpu"
    )
    assert "assistant:" in run.record.tokenizer.conventions.template


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "saved"])
def test_json_columns_are_decoded_at_any_depth(tmp_path, name):
    def encoded(column):
        return pyarrow.field(column, pyarrow.string(), metadata={"ARROW:extension:name": "arrow.json"})

    quoted = 'A "reef"\nat Mórar'
    turns = pyarrow.list_(pyarrow.struct([("role", pyarrow.string()), encoded("content")]))
    schema = pyarrow.schema([("messages", turns), ("question", pyarrow.string()), encoded("answer")])
    records = [
        chat('"Where?"', json.dumps(quoted)),
        chat('"Where?"', json.dumps([part("text", text="Here")])),
        {"question": "Depth?", "answer": "6"},
        {"question": '"Name?"', "answer": json.dumps(quoted)},
    ]
    table = pyarrow.Table.from_pylist(records, schema)
    path = target = tmp_path / name
    if name == "saved":
        target = save_to_disk(path, records) / "data-00000-of-00001.arrow"
    if name == "a.parquet":
        pyarrow.parquet.write_table(table, target)
    else:
        with pyarrow.ipc.new_stream(target, schema) as stream:
            stream.write_table(table)
    pairs = [("Where?", quoted), ("Where?", "Here"), ("Depth?", "6"), ('"Name?"', quoted)]
    assert documents(prepared(path).corpus) == [f"user:\n{q}\nassistant:\n{a}{END}" for q, a in pairs]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Depth?", "completion": ""},
        {"prompt": "Depth?", "completion": END},
        {"question": "Depth?", "answer": " \n"},
        {"question": "Depth?", "answer": None},
        {"text": "Depth?", "response": ""},
        {"messages": [ASK, message("assistant")]},
        {"text": None},
        {"messages": "[]"},
        {"prompt": "Depth?", "completion": "Ten.", "label": False},
        {"messages": [ASK, WRONG], "label": " FALSE"},
    ],
)
def test_an_answer_that_is_empty_or_labelled_false_is_left_out_and_counted(tmp_path, caplog, record):
    whole = prepared(write(tmp_path / "a.jsonl", jsonl([record, PLAIN | {"label": True}])))
    assert documents(whole.corpus, learned_only=True) == [f"Six.{END}"]
    assert caplog.messages[0].startswith("1 of 2 records")
    assert "in their first" not in caplog.text  # the context is not the cause


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({"question": "", "answer": "Ten."}, {}),
        ({"question": " ", "history": [["Ahoy", "Aye"]], "answer": "Ten."}, {}),
        ({"question": None, "query": "Depth?", "answer": "Ten."}, {"prompt_field": "question"}),
    ],
)
def test_an_answer_to_no_question_is_left_out_and_counted(tmp_path, caplog, record, fields):
    whole = prepared(write(tmp_path / "a.jsonl", jsonl([record, PLAIN])), **fields)
    assert documents(whole.corpus, learned_only=True) == [f"Six.{END}"]
    assert "have an empty prompt" in caplog.text


def test_a_blank_question_is_no_turn_beside_what_else_asks():
    assert read({"question": " ", "query": "Depth?", "answer": "Six."}) == turn("Depth?")
    assert read({"question": "", "system": "Be brief.", "answer": "Six."}) == Chat([RULE, SAY], answers=(1,))
    assert read({"question": "", "chosen": [ASK, SAY], "rejected": [ASK, WRONG]}) == turn("Depth?")
    assert read({"question": "", "answer": "Six."}, objective="grpo") == ""


def test_a_whole_text_gives_its_prompt_once():
    pair = {"prompt": "Depth?", "chosen": "Depth? Six.", "rejected": "Depth? Ten."}
    assert Record(pair, Fields()).pair() == (("Depth?", " Six."), ("Depth?", " Ten."))
    assert read(pair, objective="sft") == read(pair, completion="chosen") == turn("Depth?")
    whole = {"prompt": "Depth?", "completion": "Depth? Six."}
    assert read(whole) == read(whole, objective="grpo") == Completion("Depth?", " Six.")
    assert read(whole, settled=True) == tuple(whole.values())


@pytest.mark.parametrize("answer", ["1", "10", "1.5"])
def test_an_answer_that_begins_as_its_prompt_by_chance_is_kept(answer):
    assert read({"prompt": "1", "completion": answer}) == ("1", answer)


def test_a_rejected_answer_may_be_bad_for_repeating_its_prompt():
    pair = {"prompt": "Depth?", "chosen": " Six.", "rejected": "Depth? Depth?"}
    assert Record(pair, Fields()).pair() == (("Depth?", " Six."), ("Depth?", "Depth? Depth?"))


def test_a_turn_may_quote_its_question_but_a_file_in_which_all_do_is_asked_about(inspect):
    quoting = {"prompt": "Depth?", "response": "Depth? Six."}
    assert inspect([quoting, PLAIN]).examples[0].targets[0].startswith("Depth? Six.")
    with pytest.raises(gd.InputError, match="line 1: each 'response' begins with its 'prompt'"):
        inspect([quoting, quoting])


def test_an_empty_answer_is_not_learned_where_others_of_its_chat_are():
    assert read(chat("Ahoy", "", "Depth?", "Six.")).answers == (3,)


def test_a_table_of_unknown_columns_is_refused_with_them(tmp_path):
    path = write(tmp_path / "a.csv", "Crew list;;\nphone;vraag;antwoord\n555;Diep?;Zes.\n")
    with pytest.raises(gd.InputError, match=r"line 2: .*it has 'phone', 'vraag', 'antwoord'.*--text-field$"):
        prepared(path)
    assert documents(prepared(path, prompt_field="vraag", completion_field="antwoord").corpus) == [
        f"Diep?Zes.{END}"
    ]


def test_tokens_that_were_stored_under_other_flags_hide_no_refusal(inspect):
    records = [PLAIN, {"question": "Depth?", "context": "A bay.", "chosen": "Six.", "rejected": "Ten."}]
    tokens = [inspect(records, objective="sft", ignore=ignore).tokens for ignore in (None, "Context")]
    assert tokens[0] - tokens[1] == len("\n\nA bay.")
    with pytest.raises(gd.InputError, match=r"line 2: .*--objective sft"):
        inspect(records)


def test_a_run_keeps_its_flags_for_a_resume_and_for_eval(tmp_path):
    pair = {"prompt": "Depth?", "chosen": "Six.", "rejected": "Ten.", "image": "a.png"}
    path = write(tmp_path / "a.jsonl", jsonl([pair]))
    settings = {"model": "bridge", "context": 32, "steps": 2, "val_fraction": 0, "device": "cpu"}
    gd.train(path, objective="sft", ignore="images", out=tmp_path / "run", stop_after=1, **settings)
    gd.resume(tmp_path / "run")
    assert gd.score(tmp_path / "run", path, device="cpu").targets == len("Six.") + 1


def test_data_that_an_earlier_reading_took_is_settled():
    record = PLAIN | {"solution": "Sound it.", "image": "a.png", "label": 0, "tools": "A rope."}
    assert read(record, settled=True) == turn("Depth?")


@pytest.mark.parametrize("name", ["Tenant's Message", "context"])
@pytest.mark.parametrize("objective", [None, "sft", "grpo"])
def test_pairs_are_not_read_without_a_text_that_may_be_their_prompt(tmp_path, name, objective):
    rows = f"Ticket No.;{name};chosen;rejected\n1;;Send Bo.;Send Al.\n2;It drips.;Send Al.;Send Bo.\n"
    path = str(write(tmp_path / "a.csv", rows))
    with pytest.raises(gd.InputError, match=f"have no prompt, and .{name}. may be it; give --prompt-field"):
        Finder(Fields(objective=objective)).find([path])
    for fields, prompt in ((Fields(prompt=name), "It drips."), (Fields(ignore=(name.lower(),)), "Send")):
        (file,) = Finder(fields).find([path])
        *_, (_, pair) = file.records()
        assert prompt in str(pair.chosen[0])


def test_ids_and_numbers_beside_pairs_are_no_prompt(tmp_path):
    beside = {"pair_id": "abc", "No.": "T-12", "cost": "12,50 €", "at": "2026-11-03 10:00", "score": 0.5}
    for pair in (
        {"chosen": "Why? So.", "rejected": "Why? No."},
        {"chosen": chat("Why?", "So.")["messages"], "rejected": chat("Why?", "No.")["messages"], "by": "Al"},
    ):
        (file,) = Finder().find([str(write(tmp_path / "a.jsonl", jsonl([beside | pair])))])
        assert file.layout.has_pairs


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        (Fields(), "cannot tell which field is which {}; name the prompt .* --text-field"),
        (Fields(prompt="Mesage", completion="Note"), "the field 'Mesage' is missing {}"),
        (Fields(prompt="Message"), "'completion' is missing {}; name it with --completion-field, .*field"),
        (Fields(completion="Note"), "'prompt' is missing {}; name it with --prompt-field, .*field"),
        (Fields(objective="grpo"), "'prompt' is missing {}; name the prompt's field with --prompt-field"),
    ],
)
def test_a_comma_in_a_cell_does_not_hide_the_columns_of_a_refused_table(tmp_path, fields, says):
    rows = "Message;Note\nThe tap drips.;Send Plumber, please.\nThe key snapped.;Send Locksmith.\n"
    with pytest.raises(gd.InputError, match="line 1: .*" + says.format(".it has 'Message', 'Note'.") + "$"):
        Finder(fields).find([str(write(tmp_path / "a.csv", rows))])
