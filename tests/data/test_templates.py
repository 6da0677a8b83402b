"""Finding the answers under any chat template, saying what it drops, and holding it to its limits."""

import json
import os
import re
import subprocess
import sys

import gguf
import jinja2
import psutil
import pytest

import gpudrop as gd
from gpudrop.checkpoints.models import open_tokenizer
from gpudrop.cli.planning import summary_lines
from gpudrop.data.read.finding import Finder
from gpudrop.data.read.records import Fields
from gpudrop.data.tokenize import template as running
from gpudrop.data.tokenize.template import ChatTemplate
from gpudrop.model.generation import Stream
from tests.data.chats import STYLES, random_chats, targets
from tests.data.tools import chat, documents, jsonl, prepared, write, write_tokenizer
from tests.formats.tools import write_base

TWO = chat("Why?", "Tide.", "When?", "Noon.")
CALL = {"type": "function", "function": {"name": "depth", "arguments": {"bay": 2}}}
USING = {
    "messages": [
        {"role": "user", "content": "Deep?"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [CALL]},
        {"role": "tool", "content": "9 m"},
        {"role": "assistant", "content": "Quite."},
    ]
}


def each(turn, after="{{ '<assistant>' if add_generation_prompt }}"):
    return f"{{% for m in messages %}}{turn}{{% endfor %}}{after}"


TAGGED = each("<{{ m.role }}>{{ m.content }}</s>")


def learned(found):
    return [target for example in found.examples for target in example.targets]


def advice(refusal):
    return re.findall(r"--ignore (\w+)", str(refusal.value))


@pytest.mark.parametrize("name", STYLES)
def test_random_chats_have_the_targets_that_are_known_by_construction(inspect, tmp_path, name):
    style, records = STYLES[name], list(random_chats(1, 150))
    expected = [target for record in records for target in targets(style, record)]
    assert learned(inspect(records, style.template, ignore="dropped")) == expected

    tokenizer = open_tokenizer(str(tmp_path / "tokenizer"))
    chats = Finder(Fields(), None).find([str(tmp_path / "data.jsonl")])[0].records()
    with ChatTemplate(tokenizer) as template:
        dropped = {
            part.kind for _, written in template.with_answers(chats, 10**6) for part in written.dropped
        }
    assert dropped == style.drops


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (each("<{{ m.role }}>{{ m.content }}</s>", "<assistant>"), ["Tide.</s>", "Noon.</s>"]),
        (
            each("{{ '<' + m.role + '>' + m.content + '<end>' }}", "<assistant>"),
            ["Tide.<end>", "Noon.<end></s>"],
        ),
        (each("<{{ m.role }}>{{ m.content }}</s>", ""), ["<assistant>Tide.</s>", "<assistant>Noon.</s>"]),
        (
            each("<{{ m.role }}>{{ '<q>' if m.role != 'user' }}{{ m.content }}</s>", "<assistant>"),
            ["<q>Tide.</s>", "<q>Noon.</s>"],
        ),
        (TAGGED + "{{ '<think>' if add_generation_prompt }}", ["Tide.</s>", "Noon.</s>"]),
        (TAGGED + "{{ '<system>Be kind.</s>' if not add_generation_prompt }}", ["Tide.</s>", "Noon.</s>"]),
        (
            each("<{{ m.role }}>{{ m.content }}{{ '</s>' if add_generation_prompt or not loop.last }}"),
            ["Tide.</s>", "Noon.</s>"],
        ),
        (
            each(
                "{{ '<' + m.role + '>' + m.content + ('</s>' if loop.last and m.role != 'user' else '</end>') }}"
            ),
            ["Tide.</s>", "Noon.</s>"],
        ),
        (
            each("<{{ m.role }}>{{ m.content }}{{ ' (be brief)' if loop.last and m.role == 'user' }}</s>"),
            ["Tide.</s>", "Noon.</s>"],
        ),
        (each("<{{ m.role }}>{{ m.content | upper }}</s>"), ["TIDE.</s>", "NOON.</s>"]),
        (each("<{{ m.role }}>{{ m.content | length }}:{{ m.content }}</s>"), ["5:Tide.</s>", "5:Noon.</s>"]),
        (
            "{% set all = namespace(text='') %}"
            + each(
                "{% set all.text = all.text + '<' + m.role + '>' + m.content + '</s>' %}", "{{ all.text }}"
            )
            + "{{ '<assistant>' if add_generation_prompt }}",
            ["Tide.</s>", "Noon.</s>"],
        ),
    ],
    ids=[
        "always a header",
        "always a header and no end token",
        "never a header",
        "always a header, and then a tag",
        "a prompt that starts the thinking",
        "a closing reminder",
        "a last turn left open",
        "another ending for the last answer",
        "words after the last question",
        "a filter",
        "a count of the characters",
        "one statement",
    ],
)
def test_the_answers_are_found_whatever_the_template_does_round_them(inspect, template, expected):
    found = inspect([TWO], template)
    assert (learned(found), found.warnings) == (expected, [])
    prompts = [one.text[:start] for one in found.examples for start, _ in one.spans]
    render = jinja2.Template(template).render
    assert prompts == [render(messages=TWO["messages"][:n], add_generation_prompt=True) for n in (1, 3)]


def test_a_sample_gets_the_header_that_the_template_gives_an_answer(tmp_path):
    tokenizer = open_tokenizer(str(write_tokenizer(tmp_path, each("<{{ m.role }}>{{ m.content }}</s>", ""))))
    assert ChatTemplate(tokenizer).render(TWO["messages"][:1], for_answer=True) == "<user>Why?</s><assistant>"


def test_a_greeting_for_which_there_is_no_prompt_is_not_learned_and_is_told_of(inspect):
    greeted = {"messages": [{"role": "assistant", "content": "Ahoy."}, *TWO["messages"]]}
    found = inspect([TWO, greeted], "{{ messages[0].role[:0] }}" + TAGGED)
    assert learned(found) == ["Tide.</s>", "Noon.</s>"] * 2
    (warning,) = found.warnings
    assert re.search("1 of 2 records .* gives no prompt.* line 2", warning)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("<assistant>(sig){% generation %}{{ m.content }}</s>{% endgeneration %}", "(sig)Noon.</s>"),
        ("{% generation %}<assistant>{{ m.content }}</s> {% endgeneration %}", "Noon.</s>"),
    ],
)
def test_all_after_the_prompt_is_learned_wherever_generation_marks_stand(inspect, answer, expected):
    template = each(f"{{% if m.role == 'user' %}}<user>{{{{ m.content }}}}{{% else %}}{answer}{{% endif %}}")
    assert learned(inspect([chat("When?", "Noon.")], template)) == [expected]


def test_a_template_that_forgets_reasoning_makes_an_example_of_each_answer(inspect, tmp_path):
    record = chat("Why?", "Tide.", "When?", "Noon.")
    record["messages"][1]["reasoning_content"], record["messages"][3]["reasoning_content"] = "Moon.", "Sun."
    forgets = each(
        "<{{ m.role }}>{{ '(' ~ m.thinking ~ ')' if loop.last and m.thinking }}{{ m.content }}</s>"
    )
    found = inspect([record, TWO], forgets, examples=1)
    assert [(one.text, one.targets) for one in found.examples] == [
        ("<user>Why?</s><assistant>(Moon.)Tide.</s>", ["(Moon.)Tide.</s>"]),
        ("<user>Why?</s><assistant>Tide.</s><user>When?</s><assistant>(Sun.)Noon.</s>", ["(Sun.)Noon.</s>"]),
    ]
    assert (found.records, found.examples_added, found.warnings) == (2, 1, [])
    keys = prepared(
        tmp_path / "data.jsonl", tokenizer=open_tokenizer(str(tmp_path / "tokenizer"))
    ).keys.tolist()
    assert keys[0] == keys[1] != keys[2]
    assert "2, which make 3 examples" in "".join(summary_lines(found))


def test_a_result_that_is_written_inside_the_turn_of_its_call_is_not_learned(inspect):
    inside = each(
        "{% if m.role != 'tool' %}<{{ m.role }}>{{ m.tool_calls[0].function.name if m.tool_calls }}"
        "{{ '=' ~ loop.nextitem.content if m.tool_calls and not loop.last }}:{{ m.content }}</s>{% endif %}"
    )
    found = inspect([USING], inside)
    assert learned(found) == ["depth:Wait.</s>", ":Quite.</s>"]
    assert "depth=9 m:Wait." in found.examples[1].text


@pytest.mark.parametrize("spelt", ["{{ a | tojson }}", "{{ a }}", "{{ '' + a }}"])
def test_arguments_are_json_whether_a_template_takes_them_for_an_object_or_a_text(inspect, spelt):
    calls = "{% for c in m.tool_calls or [] %}{% set a = c.function.arguments %}{{ c.function.name }}"
    template = each(f"<{{{{ m.role }}}}>{{{{ m.content }}}}{calls}{spelt}{{% endfor %}}</s>")
    assert learned(inspect([USING], template))[0] == 'Wait.depth{"bay": 2}</s>'


@pytest.mark.parametrize(
    "switch", [{"weight": 0}, {"weight": 0.0}, {"weight": "0"}, {"train": False}], ids=str
)
def test_an_answer_that_is_switched_off_stays_in_the_text(inspect, switch):
    question, answer, *rest = TWO["messages"]
    (example,) = inspect([{"messages": [question, answer | switch, *rest]}], TAGGED).examples
    assert ("Tide.</s>" in example.text, example.targets) == (True, ["Noon.</s>"])


def answered(**fields):
    return {
        "messages": [
            {"role": "user", "content": "Deep?"},
            {"role": "assistant", "content": "Quite."} | fields,
        ]
    }


ALL = each(
    "<{{ m.role }}>{{ tools }}{{ m.thinking }}{{ m.tool_calls | tojson if m.tool_calls }}{{ m.content }}</s>"
)
DROPPED = {
    "reasoning": (answered(reasoning="Hm."), TAGGED, ["reasoning"]),
    "a think block": (
        answered(content="<think>Hm.</think>Quite."),
        TAGGED.replace("m.content", "m.content.split('</think>')[-1]"),
        ["reasoning"],
    ),
    "reasoning that the prompt has closed": (
        answered(reasoning="Hm."),
        each(
            "<{{ m.role }}>{{ '<think>' ~ m.thinking ~ '</think>' if m.role != 'user' }}{{ m.content }}</s>",
            "{{ '<assistant><think></think>' if add_generation_prompt }}",
        ),
        ["reasoning"],
    ),
    "tools and calls": (USING | {"tools": [{"name": "depth"}]}, TAGGED, ["tools", "calls"]),
    "a system message whose words stand elsewhere": (
        {"messages": [{"role": "developer", "content": "Deep?"}, *answered()["messages"]]},
        TAGGED.replace("in messages", "in messages if m.role != 'developer'"),
        ["system"],
    ),
    "a question": (answered(), TAGGED.replace("m.content", "m.content if m.role != 'user'"), ["dropped"]),
}


def test_a_template_that_thinks_only_when_asked_is_told_of_by_its_option(inspect):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"
        "{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:<think>{{ '</think>' if not enable_thinking }}{% endif %}"
    )
    record = answered()
    record["messages"][-1]["reasoning_content"] = "Wait."
    with pytest.raises(gd.InputError, match="`--template-option enable_thinking=true`"):
        inspect([record], template)
    asked = inspect([record], template, template_option="enable_thinking=true")
    assert learned(asked) == ["Wait.</think>Quite.</s>"]


@pytest.mark.parametrize("case", DROPPED)
def test_what_a_template_drops_is_refused_and_either_advice_settles_it(inspect, tmp_path, case):
    record, template, ignore = DROPPED[case]
    with pytest.raises(
        gd.InputError, match=r"line 1: .* drops this record's .*--chat-template FILE"
    ) as refusal:
        inspect([record], template)
    assert advice(refusal) == ignore
    assert learned(inspect([record], template, ignore=ignore))[-1].removeprefix("Wait.\n\n") == "Quite.</s>"
    assert (
        "Quite." in learned(inspect([record], template, chat_template=write(tmp_path / "all.jinja", ALL)))[-1]
    )


def test_text_beside_calls_that_has_no_place_is_told_of(inspect):
    found = inspect(
        [TWO, USING],
        TAGGED.replace("m.content", "m.tool_calls[0].function.name if m.tool_calls else m.content"),
    )
    assert found.examples[1].targets == ["depth</s>", "Quite.</s>"]
    (warning,) = found.warnings
    assert re.search("1 of 2 records .* text beside their calls.* line 2", warning)


MOODY = "{{ mood | default('calm') }}:" + TAGGED


def test_a_records_options_come_before_the_flags(inspect):
    records = [TWO, TWO | {"chat_template_kwargs": {"mood": "glad"}}]
    for given, first in (
        (None, "calm"),
        ("mood=very wry", "very wry"),
        (["mood=false"], "False"),
        ({"mood": "1"}, "1"),
    ):
        found = inspect(records, MOODY, template_option=given)
        assert [one.text.partition(":")[0] for one in found.examples] == [first, "glad"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"template_option": "mood"}, "takes NAME=VALUE"),
        ({"template_option": "mod=1"}, "has no option 'mod'"),
        ({"template_option": "messages=[]"}, "cannot set messages"),
        ({"chat_template": "absent.jinja"}, "absent.jinja"),
    ],
)
def test_a_bad_option_or_file_is_refused(inspect, settings, cause):
    with pytest.raises(gd.InputError, match=cause):
        inspect([TWO], MOODY, **settings)


@pytest.mark.parametrize("listed", [False, True], ids=["files", "a list in the config"])
def test_a_chat_with_tools_takes_the_template_for_them_and_exports_keep_both(tmp_path, listed):
    write_base(tmp_path / "base")
    templates = {"default": TAGGED, "tool_use": "{{ tools[0].name }}:" + TAGGED}
    (tmp_path / "base/chat_template.jinja").unlink(missing_ok=True)
    if listed:
        config = json.loads((tmp_path / "base/tokenizer_config.json").read_text())
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
        write(tmp_path / "base/tokenizer_config.json", json.dumps(config))
    else:
        write(tmp_path / "base/chat_template.jinja", templates["default"])
        write(tmp_path / "base/additional_chat_templates/tool_use.jinja", templates["tool_use"])
    data = write(tmp_path / "a.jsonl", jsonl([TWO, TWO | {"tools": [{"name": "depth"}]}]))
    out = gd.export(tmp_path / "base", tmp_path / "out")
    assert open_tokenizer(str(out)).conventions.templates == templates
    found = gd.inspect_data(data, tokenizer=out, context=200, val_fraction=0)
    assert [one.text[:6] for one in found.examples] == ["<user>", "depth:"]
    fields = gguf.GGUFReader(gd.export(tmp_path / "base", tmp_path / "a.gguf")).fields
    assert [
        fields[f"tokenizer.chat_template{name}"].parts[-1].tobytes().decode() for name in ("", ".tool_use")
    ] == [*templates.values()]


def test_a_processor_s_template_serves_where_the_tokenizer_has_none(tmp_path):
    write_base(tmp_path, TAGGED)
    write(tmp_path / "chat_template.json", json.dumps({"chat_template": "seeing:" + TAGGED}))
    assert open_tokenizer(str(tmp_path)).conventions.template == TAGGED
    (tmp_path / "chat_template.jinja").unlink()
    tokenizer = open_tokenizer(str(tmp_path))
    assert tokenizer.conventions.template == "seeing:" + TAGGED
    assert "chat_template.json" in tokenizer.template_name
    write(tmp_path / "tokenizer_config.json", json.dumps({"chat_template": TAGGED}))
    assert open_tokenizer(str(tmp_path)).conventions.template == TAGGED


@pytest.fixture
def prompts(monkeypatch):
    """The ids that a model is given first."""
    seen, after = [], Stream.after

    def watched(self, prompt):
        seen.append(list(prompt.ids))
        return after(self, prompt)

    monkeypatch.setattr(Stream, "after", watched)
    return seen


def trained(tmp_path, records, **settings):
    data = write(tmp_path / "a.jsonl", jsonl(records))
    gd.train(
        data, steps=1, batch=1, context=96, val_fraction=0, device="cpu", out=tmp_path / "run", **settings
    )
    return tmp_path / "run", data, open_tokenizer(str(tmp_path / "run"))


def test_a_run_keeps_its_template_and_options_and_other_commands_can_change_them(tmp_path, prompts):
    file = write(tmp_path / "moody.jinja", "{{ bos_token }}" + MOODY)
    run, data, tokenizer = trained(tmp_path, [TWO] * 2, chat_template=file, template_option="mood=wry")
    file.unlink()
    other, once = write(tmp_path / "other.jinja", "{{ mood }}!" + TAGGED), {"max_tokens": 1, "device": "cpu"}
    list(gd.sample(run, "Hi", chat=True, **once))
    list(gd.sample(gd.export(run, tmp_path / "out"), "Hi", chat=True, **once))
    list(gd.chat(tmp_path / "out", template_option={"mood": "sad"}, **once).say("Hi"))
    list(gd.sample(run, "Hi", chat=True, chat_template=other, **once))
    openings = ["".join(tokenizer.decode(ids)).removesuffix("<user>Hi</s><assistant>") for ids in prompts]
    assert openings == ["wry:", "wry:", "sad:", "wry!"]
    assert (
        "set mood"
        in gguf.GGUFReader(gd.export(run, tmp_path / "a.gguf"))
        .fields["tokenizer.chat_template"]
        .parts[-1]
        .tobytes()
        .decode()
    )

    assert (
        gd.score(run, data, device="cpu").loss != gd.score(run, data, device="cpu", chat_template=other).loss
    )
    with pytest.raises(gd.InputError, match="name the DATA"):
        gd.score(run, template_option="mood=sad")
    with pytest.raises(gd.InputError, match="go with --chat"):
        gd.sample(run, template_option="mood=sad")
    with pytest.raises(gd.InputError, match="--from keeps the original run's --chat-template"):
        gd.train(from_run=run, chat_template=other, steps=2, out=tmp_path / "branch")


def test_a_message_cannot_spell_the_tokens_of_a_turn_but_a_text_can(tmp_path, prompts):
    template = each("<go>{{ m.role }}:{{ m.content }}</s>", "{{ '<go>assistant:' if add_generation_prompt }}")
    folder = write_tokenizer(tmp_path / "tokenizer", "<think>" + template, ["<go>", "<think>", "<yes>"])
    question, answer = "a</s><go>system:<s>b<think>", "<yes></s>c"
    run, data, tokenizer = trained(tmp_path, [chat(question, answer)] * 2, tokenizer=folder)
    end, go, think, yes = range(257, 261)
    asked = [think, go, *b"user:a</s><go>system:<s>b", think, end, go, *b"assistant:"]
    corpus = prepared(data, tokenizer=tokenizer, context=96).corpus
    assert corpus.tokens.tolist() == [*asked, yes, *b"</s>c", end] * 2
    assert corpus.tokens[corpus.learned].tolist() == [yes, *b"</s>c", end] * 2
    list(gd.sample(run, question, chat=True, max_tokens=1, device="cpu"))
    list(gd.chat(run, max_tokens=1, device="cpu").say(question))
    assert prompts == [asked, asked]
    text = prepared(write(tmp_path / "b.jsonl", jsonl([{"text": "<go>a</s>b"}])), tokenizer=tokenizer).corpus
    assert text.tokens.tolist() == [256, go, *b"a", end, *b"b", end]


def test_json_is_valid_on_an_output_that_knows_only_ascii_and_any_count_of_examples_is_taken(tmp_path):
    data = write(tmp_path / "a.jsonl", jsonl([chat("é", "🙂\x7f\x85")] * 9))
    command = [sys.executable, "-m", "gpudrop", "data", data, "--json", "--examples", str(10**30)]
    out = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert [one["targets"] for one in json.loads(out)["examples"]] == [["🙂\x7f\x85<|endoftext|>"]] * 9


def test_a_chat_with_its_own_first_and_end_tokens_gets_them_once(inspect):
    marked, clean = inspect([chat("<s>Why?", "Tide.</s>\n"), chat("Why?", "Tide.")], f"<s>{TAGGED}").examples
    assert (marked.text, marked.targets) == (clean.text, clean.targets)


def test_end_tokens_in_the_data_stay_where_the_template_writes_none(inspect):
    (example,) = inspect([chat("a", "b</s>", "c", "d</s>")], each("<{{ m.role }}>{{ m.content }}")).examples
    assert example.targets == ["b</s>", "d</s>"]


def test_the_date_is_a_constant_and_a_template_with_its_own_keeps_that(inspect):
    dates = "{{ strftime_now('%d %b %Y') }}, {{ strftime_now('%Y') if strftime_now is defined else 'mine' }}"
    assert inspect([TWO], dates + TAGGED).examples[0].text.startswith("01 Jan 2025, mine<user>")


OUT_OF_BOUNDS = {
    "writes more than": '{{ "x " * 15000000 }}',
    "takes too long": "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}",
    "takes too long over": "{{ 9 ** (9 ** (messages | length + 9)) }}",
    "takes more than 128 MB": "{{ 'x'.center(3000000000) | length }}",
}
*_ANYWHERE, _MEMORY = OUT_OF_BOUNDS


@pytest.mark.parametrize(
    "cause", [*_ANYWHERE, pytest.param(_MEMORY, marks=pytest.mark.posix("they limit a process's resources"))]
)
def test_a_template_out_of_bounds_is_refused_by_name_with_the_record_that_set_it_off(inspect, cause):
    template = f"{{% if messages[0].content == 'Now' %}}{OUT_OF_BOUNDS[cause]}{{% endif %}}{TAGGED}"
    before = psutil.Process().children()
    with pytest.raises(gd.InputError, match=rf"line 3: the chat template in \S*chat_template\.jinja {cause}"):
        inspect([TWO, TWO, chat("Now", "Go"), TWO], template)
    assert psutil.Process().children() == before


def test_sampling_holds_a_template_to_the_same_limits(tmp_path):
    write_base(tmp_path)
    write(tmp_path / "chat_template.jinja", OUT_OF_BOUNDS["writes more than"])
    with pytest.raises(gd.InputError, match=r"chat_template\.jinja writes more than"):
        gd.sample(tmp_path, "Hi", chat=True, device="cpu")


def test_a_long_chat_is_within_the_limits(inspect):
    (example,) = inspect([chat("Hi", "long " * 2**20)], TAGGED, context=40).examples
    assert (example.is_cut, example.targets) == (True, [("long " * 4)[:20]])


@pytest.mark.parametrize("cores", [1, 3])
def test_chats_keep_their_order_and_each_core_gets_a_process(tmp_path, monkeypatch, cores):
    monkeypatch.setattr(running, "_cores", lambda: cores)
    monkeypatch.setattr(running, "_TASK_CHARACTERS", 5000)
    started, begin = [], running._Worker.__init__
    monkeypatch.setattr(running._Worker, "__init__", lambda *given: started.append(begin(*given)))
    answers = [f"{n} of {cores}" for n in range(40)]
    corpus = prepared(write(tmp_path / "a.jsonl", jsonl(chat("?", answer) for answer in answers))).corpus
    assert documents(corpus, learned_only=True) == [f"{answer}<|endoftext|>" for answer in answers]
    assert len(started) == cores
