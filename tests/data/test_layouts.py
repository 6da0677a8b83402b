"""Each layout of records, saved in each way, gives the tokens of its clean form."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet
import pytest

import gpudrop as gd
from gpudrop.data.read.text import zstd
from gpudrop.data.tokenize.tokenizer import END
from tests.data.tools import chat, documents, jsonl, prepared, write

PAIRS = [("Où, ça?", 'Là; "ici".'), ("2 + 2", "Four\nor so €")]
CHATS = [chat(*pair) for pair in PAIRS]
WITH_CONTEXT = [chat(f"{PAIRS[0][0]}\n\nA map.", PAIRS[0][1]), CHATS[1]]
COMPLETIONS = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]


def named(prompt, answer, context=None):
    more = [{context: text} if context else {} for text in ("A map.", "")]
    return [{prompt: q, **extra, answer: a} for (q, a), extra in zip(PAIRS, more, strict=True)]


def call(**arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


# Some records, and their clean form.
LAYOUTS = {
    "text": ([{"Text": prompt} for prompt, _ in PAIRS], [{"text": prompt} for prompt, _ in PAIRS]),
    "completions": (COMPLETIONS, COMPLETIONS),
    "messages": (CHATS, CHATS),
    "alpaca": (named("instruction", "output", "input"), WITH_CONTEXT),
    "dolly": (named("instruction", "response", "context"), WITH_CONTEXT),
    "question": (named("Question", "Answer"), CHATS),
    "response": (named("prompt", "response"), CHATS),
    "sharegpt": (
        [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS],
        CHATS,
    ),
    "lists": ([{"prompt": one["messages"][:1], "completion": one["messages"][1:]} for one in CHATS], CHATS),
}


def sheet(records, **dialect):
    text = io.StringIO()
    rows = (
        [one if isinstance(one, str) else json.dumps(one) for one in record.values()] for record in records
    )
    csv.writer(text, **dialect).writerows([list(records[0]), *rows])
    return text.getvalue()


def arrow(records, write_table=None):
    table, sink = pyarrow.Table.from_pylist(records), io.BytesIO()
    if write_table:
        write_table(table, sink)
    else:
        with pyarrow.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
    return sink.getvalue()


def save_to_disk(folder, records):
    """As the library datasets does, with a file that it has cached there since."""
    write(folder / "data-00000-of-00001.arrow", arrow(records))
    write(folder / "cache-1f.arrow", arrow([{"text": "cached"}]))
    write(folder / "dataset_info.json", '{"features": {}}')
    write(
        folder / "state.json", '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}], "_split": null}'
    )
    return folder


SAVED = {
    "a.jsonl": jsonl,
    "a.json": lambda records: json.dumps(records, indent=1).encode("utf-16"),
    "a.jsonl.zst": lambda records: b"".join(zstd.compress(jsonl([one]).encode()) for one in records),
    "notepad.jsonl.txt": lambda records: jsonl(records).encode("utf-8-sig"),
    "misnamed.txt": jsonl,
    "no suffix": json.dumps,
    "a.csv": sheet,
    "a.csv.gz": lambda records: gzip.compress(sheet(records).encode()),
    "excel.CSV": lambda records: sheet(records, delimiter=";").encode("utf-8-sig"),
    "separator.csv": lambda records: "sep=|\r\n" + sheet(records, delimiter="|"),
    "titled.csv": lambda records: f"My sheet,,\n,,\n{sheet(records, quoting=csv.QUOTE_ALL)},,\n\n",
    "joined.csv": lambda records: b"".join(sheet([one]).encode("utf-8-sig") for one in records),
    "a.tsv": lambda records: sheet(records, delimiter="\t").encode("utf-16"),
    "unicode text.txt": lambda records: sheet(records, delimiter="\t").encode("utf-16"),
    "a.parquet": lambda records: arrow(records, pyarrow.parquet.write_table),
    "a.arrow": lambda records: arrow(records, pyarrow.feather.write_feather),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_tokens_of_its_clean_form_however_it_is_saved(tmp_path, caplog, layout):
    records, clean = LAYOUTS[layout]
    records = [{"id": "7", **record} for record in records]
    expected = prepared(write(tmp_path / "clean.jsonl", jsonl(clean)), context=99).corpus
    paths = [write(tmp_path / name, save(records)) for name, save in SAVED.items()]
    paths.append(save_to_disk(tmp_path / "saved", records))
    found = zip(paths, prepared(*paths, context=99).extents, strict=True)
    assert [path.name for path, extent in found if extent.identity != expected.identity] == []
    assert not caplog.messages


def test_an_instruction_is_a_users_turn_after_its_system_message_and_history(inspect):
    record = {
        "system": "Be brief.",
        "history": [["a", "b"]],
        "instruction": "Add",
        "input": "1 1",
        "output": "2",
    }
    (example,) = inspect(
        [record], "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    ).examples
    assert example.text == (
        "<system>Be brief.</s><user>a</s><assistant>b</s><user>Add\n\n1 1</s><assistant>2</s>"
    )
    assert example.targets == ["<assistant>b</s>", "<assistant>2</s>"]  # as its prompt has no header


def test_an_answer_within_a_prompt_is_not_learned(inspect):
    *prompt, answer = chat("a", "b", "c", "d")["messages"]
    assert inspect([{"prompt": prompt, "completion": [answer]}]).examples[0].targets == ["d</s>"]


def test_named_columns_go_through_a_template_only_if_the_tokenizer_has_one(inspect):
    records, fields = (
        [{"en": "Yes", "fr": " Oui", "text": "x"}],
        {"prompt_field": "en", "completion_field": "fr"},
    )
    assert inspect(records, **fields).examples[0].text == "<s>Yes Oui</s>"
    template = (
        "{% for m in messages %}[{{ m.content | trim }}]</s>{% endfor %}{{ '[' if add_generation_prompt }}"
    )
    (example,) = inspect(records, template, **fields).examples
    assert (example.text, example.targets) == ("[Yes]</s>[Oui]</s>", ["Oui]</s>"])


def test_instructions_are_read_though_the_first_record_has_none(inspect):
    found = inspect([{"input": "a", "output": "b"}, {"instruction": "Add", "input": "1 1", "output": "2"}])
    assert "Add\n\n1 1" in found.examples[1].text


def test_a_space_after_each_delimiter_is_no_part_of_a_cell_if_the_header_has_it_too(tmp_path):
    typed = write(tmp_path / "typed.csv", 'prompt, completion\na, "b, c"\n')
    saved = write(tmp_path / "saved.csv", "prompt,completion\na, b\n")
    assert documents(prepared(typed, saved).corpus) == [f"ab, c{END}", f"a b{END}"]


def test_calls_keep_their_own_arguments_in_a_column_and_come_from_sharegpt_too(inspect, tmp_path):
    records = [{"messages": [{"role": "user", "content": "?"}, one]} for one in (call(x=1), call(y=2))]
    shown = "m.tool_calls[0].function | tojson(sort_keys=true)"  # an older pyarrow sorts the fields that it writes
    template = "{% for m in messages %}{{ m.content or " + shown + " }}</s>{% endfor %}"
    expected = [example.text for example in inspect(records, template).examples]
    path = write(tmp_path / "a.parquet", arrow(records, pyarrow.parquet.write_table))
    found = gd.inspect_data(path, tokenizer=tmp_path / "tokenizer", context=99)
    assert [example.text for example in found.examples] == expected
    turns = [
        {"from": "human", "value": "?"},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
    ]
    assert inspect([{"conversations": turns}], template).examples[0].text == expected[0]


@pytest.mark.parametrize(
    ("marked", "clean"),
    [
        ({"text": "<s>Sail on.</s>"}, {"text": "Sail on."}),
        ({"text": "Sail on.</s>\n"}, {"text": "Sail on."}),
        ({"prompt": "<s>Sail", "completion": " on.</s>\n"}, {"prompt": "Sail", "completion": " on."}),
    ],
)
def test_a_record_with_its_own_first_or_end_token_gets_each_once(inspect, marked, clean):
    found, expected = inspect([marked]), inspect([clean])
    assert (found.examples, found.tokens) == (expected.examples, len("Sail on.") + 2)


def test_a_text_file_with_its_own_first_token_gets_it_once(inspect, tmp_path):
    inspect([{"text": "x"}])
    found = gd.inspect_data(write(tmp_path / "a.txt", "<s>Sail on."), tokenizer=tmp_path / "tokenizer")
    assert found.examples[0].text == "<s>Sail on."


def test_a_legacy_encoding_is_read_when_it_is_named_and_a_byte_order_mark_wins_over_it(tmp_path):
    legacy = write(tmp_path / "legacy.csv", sheet(COMPLETIONS).encode("cp1252"))
    marked = write(tmp_path / "marked.csv", sheet(COMPLETIONS).encode("utf-8-sig"))
    assert (
        documents(prepared(legacy, marked, encoding="cp1252").corpus) == [q + a + END for q, a in PAIRS] * 2
    )
    with pytest.raises(gd.InputError, match=r"legacy\.csv, line 2: byte 0xf9 .* --encoding, such as cp1252"):
        prepared(legacy)
    for wrong in ("excel", "hex"):
        with pytest.raises(gd.InputError, match="--encoding must name a text encoding"):
            prepared(legacy, encoding=wrong)


@pytest.mark.parametrize(
    ("name", "content", "hint"),
    [
        ("a.txt", '{"city": "Oslo"}\n', "though it begins as JSON"),
        ("a.md", '{"text": "is how"} a record looks\n', "though it begins as JSON"),
        ("a.txt", "[1] A note.\n", None),
        ("a.txt", "Text\nis a word.\n", None),
    ],
)
def test_what_holds_no_records_stays_plain_text(tmp_path, caplog, name, content, hint):
    assert documents(prepared(write(tmp_path / name, content)).corpus) == [content]
    assert hint in caplog.text if hint else not caplog.text


def test_a_folder_gives_its_tables_of_records_and_a_saved_set_one_split(tmp_path, caplog):
    write(tmp_path / "data" / "sizes.csv", "city,size\nOslo,7\n")
    write(tmp_path / "data" / "rows.csv", "text\nrow\n")
    write(tmp_path / "data" / "set" / "dataset_dict.json", '{"splits": ["train", "test"]}')
    for split in ("train", "test"):
        save_to_disk(tmp_path / "data" / "set" / split, [{"text": split}])
    assert documents(prepared(tmp_path / "data").corpus) == [f"row{END}", f"train{END}"]
    assert "train is trained on, and not test" in caplog.text
    assert "sizes.csv" in caplog.text
    found = gd.inspect_data(tmp_path / "data" / "set", val=tmp_path / "data" / "set")
    assert (found.tokens, found.validation_tokens) == (len("train") + 1, len("test") + 1)


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", POINTER, " is a Git LFS pointer.*git lfs pull"),
        ("a.parquet", POINTER, " is a Git LFS pointer"),
        ("a.jsonl.txt", '{"text": broken', ", line 1: this is not valid JSON"),
        (
            "a.csv",
            'prompt,completion\n"a\nb",c\nd,e,f\n',
            ", line 4: the row has 3 cells and the header has 2",
        ),
        ("a.csv", 'prompt,completion\na,b\nc,"open\nd,e\n', ", line 3: the row is not valid"),
        ("a.csv", "prompt,completion\na,b\nc\n", ", line 3: the field 'completion' is missing"),
        ("a.csv", "prompt,completion,prompt\na,b,c\n", ", line 1: two columns are named 'prompt'"),
        ("a.csv", "prompt,completion\n", " is empty"),
        ("a.jsonl.zst", zstd.compress(jsonl(CHATS).encode())[:-4], " is a damaged Zstandard file"),
        ("a.arrow", arrow(CHATS)[:-99], " as Arrow"),
        (
            "a.jsonl",
            jsonl([{"conversations": [{"from": "bot", "value": "a"}]}]),
            ", line 1: in message 1, the role",
        ),
        (
            "a.jsonl",
            jsonl([{"messages": "Hi"}]),
            ", line 1: the field 'messages' must be a list, not a string",
        ),
        (
            "a.jsonl",
            jsonl([{"messages": [call() | {"tool_calls": "f"}]}]),
            ", line 1: .*'tool_calls' must be a list",
        ),
    ],
    ids=range(13),
)
def test_a_file_that_cannot_be_read_is_refused_with_its_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(gd.InputError, match=name + message):
        prepared(write(tmp_path / name, content))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt_field": "promt"}, "line 1: the field 'promt' is missing .it has 'prompt', 'completion'"),
        ({"prompt_field": "prompt", "text_field": "prompt"}, "give --text-field, or else"),
        ({"prompt_field": "prompt", "completion_field": "prompt"}, "two different fields"),
    ],
)
def test_fields_that_cannot_be_meant_are_refused(tmp_path, fields, message):
    with pytest.raises(gd.InputError, match=message):
        prepared(write(tmp_path / "a.csv", sheet(COMPLETIONS)), **fields)
