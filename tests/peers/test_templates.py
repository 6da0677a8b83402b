"""Each answer is learned after the prompt that transformers renders for it."""

import itertools
import json
import random
import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpudrop as gd
from gpudrop.data.chat.sandbox import TODAY
from tests.data.tools import jsonl, write, write_tokenizer
from tests.formats.tools import write_base

pytestmark = pytest.mark.peers

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By the names of trl's files: the families that are imported, and the models of other makers that have their shapes.
FAMILIES = re.compile(
    r"llama3|tinyllama|smollm|mistral|phi[34]|gemma3?(_training)?$|deepseek_r1_distill|qwen2(?!_5_vl)|qwen3(?!_\d|_vl)"
    r"|qwen3_5|lfm(?!.*_vl)"
)
WORD = re.compile(r"(?:system|user|tool|answer|thought|argument)\d+x")


@pytest.fixture(autouse=True)
def same_date(monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: TODAY))


def drawn(seed, count):
    """Each word tells who says it, and stands once. Some chats are plain, so that every template takes a few."""
    draw, numbers = random.Random(seed), itertools.count()

    def word(kind):
        return f"{kind}{next(numbers)}x"

    def text(kind):
        return word(kind) + draw.choice(["", ".", " é\n", "\n\n<b>"])

    def answer(reasons, **fields):
        message = {"role": "assistant", "content": text("answer")} | fields
        if reasons == "field":
            message["reasoning_content"] = text("thought")
        if reasons == "block":
            message["content"] = f"<think>\n{word('thought')}\n</think>\n\n{message['content']}"
        return message

    for _ in range(count):
        has_tools, reasons = draw.random() < 0.5, draw.choice([None, "field", "block"])
        messages = [{"role": "system", "content": text("system")}] * draw.randint(0, 1)
        for _ in range(draw.randint(1, 3)):
            messages.append({"role": "user", "content": text("user")})
            for _ in range(draw.randint(0, 2 * has_tools)):
                ids = [f"{next(numbers):09}" for _ in range(draw.choice([1, 1, 2]))]
                made = ({"name": "look", "arguments": {"at": word("argument")}} for _ in ids)
                calls = [{"id": id, "type": "function", "function": next(made)} for id in ids]
                content = draw.choice(["", text("answer")])
                messages.append(answer(reasons == "field" and reasons, content=content, tool_calls=calls))
                messages += [{"role": "tool", "tool_call_id": id, "content": text("tool")} for id in ids]
            messages.append(answer(draw.choice([reasons, reasons, None])))
        record = {"messages": messages, "chat_template_kwargs": {"date_string": "2 May 2020"}}
        if not reasons and draw.random() < 0.5:
            record["chat_template_kwargs"]["enable_thinking"] = False
        if has_tools:
            parameters = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}}
            function = {"name": "look", "description": "Looks.", "parameters": parameters}
            record["tools"] = [{"type": "function", "function": function}]
        yield record


def turns_of(record, theirs):
    """For each answer its prompt, and those of its words that the chat which ends with it has."""
    options = {
        "tokenize": False,
        **record["chat_template_kwargs"],
    }
    messages, tools = record["messages"], record.get("tools")
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = theirs.apply_chat_template(
                messages[:index], tools, add_generation_prompt=True, **options
            )
            ended = theirs.apply_chat_template(messages[: index + 1], tools, **options)
            words = {word for word in WORD.findall(json.dumps(message)) if word in ended}
            if words:
                yield prompt, words


def check(folder, tokenizer, theirs, records):
    """What a template drops is let go, so that the rest is compared."""
    from jinja2 import TemplateError

    taken = []
    for record in records:
        try:
            taken.append((record, list(turns_of(record, theirs))))
        except (TemplateError, TypeError):
            continue
    assert len(taken) >= len(records) / 8
    path = write(folder / "chats.jsonl", jsonl(record for record, _ in taken))
    settings = {"tokenizer": tokenizer, "context": 20_000, "val_fraction": 0, "ignore": "dropped"}
    examples = gd.inspect_data(path, examples=len(taken), **settings).examples
    for line, (_, expected) in enumerate(taken, 1):
        spans = [(one.text, span) for one in examples if one.line == line for span in one.spans]
        assert [
            (text[:start], set(WORD.findall(text[start:end]))) for text, (start, end) in spans
        ] == expected


def carried():
    trl = find_spec("trl")
    if trl is None:
        return [pytest.param(None, id="trl is missing")]
    paths = sorted(Path(trl.origin).with_name("chat_templates").glob("*.jinja"))
    return [pytest.param(path, id=path.stem) for path in paths if FAMILIES.match(path.stem)] or [None]


@pytest.mark.parametrize("template", carried())
def test_under_trls_templates_a_target_follows_its_prompt_and_has_only_its_own_words(tmp_path, template):
    from transformers import AutoTokenizer

    folder = write_tokenizer(tmp_path / "tokenizer", template.read_text("utf-8"))
    records = list(drawn(1, 16))
    if template.stem.startswith("deepseek"):  # which writes only the calls of a turn that says nothing
        for message in (one for record in records for one in record["messages"] if "tool_calls" in one):
            message["content"] = None
    if "nothink" in template.stem:  # whose prompt leaves no room for reasoning unless it is asked to
        for record in (one for one in records if "thought" in json.dumps(one)):
            record["chat_template_kwargs"]["enable_thinking"] = True
    check(tmp_path, folder, AutoTokenizer.from_pretrained(folder), records)


def test_so_it_does_in_smollm2s_own_tokens(tmp_path):
    from transformers import AutoTokenizer

    check(tmp_path, INSTRUCT, AutoTokenizer.from_pretrained(INSTRUCT), list(drawn(2, 100)))


def test_an_export_gives_transformers_each_template_with_the_runs_options(tmp_path):
    from transformers import AutoTokenizer

    write_base(tmp_path / "base")
    turns = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    write(tmp_path / "base/chat_template.jinja", "  {% if mood %}{{ mood.of }}{% endif %}:" + turns)
    write(tmp_path / "base/additional_chat_templates/tool_use.jinja", "{{ mood.of }} with tools:" + turns)
    messages = [{"role": "user", "content": "of"}, {"role": "assistant", "content": "the"}]
    data = write(tmp_path / "chats.jsonl", jsonl([{"messages": messages}] * 4))
    options = {"mood": {"of": ["it's", None, 1.5]}}
    settings = {"steps": 1, "val_fraction": 0, "device": "cpu", "out": tmp_path / "run"}
    gd.train(data, model=tmp_path / "base", template_option=options, **settings)
    render = AutoTokenizer.from_pretrained(gd.export(tmp_path / "run", tmp_path / "out")).apply_chat_template
    assert render(messages, tokenize=False) == f"{options['mood']['of']}:of</s>the</s>"
    assert (
        render(messages, [{"name": "a"}], tokenize=False, mood={"of": "calm"})
        == "calm with tools:of</s>the</s>"
    )
