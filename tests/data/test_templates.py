"""Finding the answers under any chat template, saying what it drops, and holding it to its limits."""

import re

import psutil
import pytest

import gpudrop as gd
from gpudrop.checkpoints.models import open_tokenizer
from gpudrop.data.tokenize import template as running
from gpudrop.data.tokenize.template import ChatTemplate
from tests.data.chats import STYLES, random_chats, targets
from tests.data.tools import chat, documents, jsonl, prepared, write, write_tokenizer
from tests.formats.tools import write_base

TWO = chat("Why?", "Tide.", "When?", "Noon.")
CALL = {"type": "function", "function": {"name": "depth", "arguments": {"bay": 2}}}


def each(turn, after="{{ '<assistant>' if add_generation_prompt }}"):
    return f"{{% for m in messages %}}{turn}{{% endfor %}}{after}"


TAGGED = each("<{{ m.role }}>{{ m.content }}</s>")


@pytest.mark.parametrize("name", STYLES)
def test_random_chats_have_the_targets_that_are_known_by_construction(inspect, tmp_path, name):
    style, records = STYLES[name], list(random_chats(1, 150))
    found = inspect(records, style.template)
    expected = [targets(style, record) for record in records]
    assert [example.targets for example in found.examples] == expected
    noted = [re.search("have (.*) that the chat template drops", one) for one in found.warnings[1:]]
    assert "had no targets" in found.warnings[0]
    assert {match[1] for match in noted} == style.drops

    tokenizer = open_tokenizer(str(tmp_path / "tokenizer"))
    corpus = prepared(tmp_path / "data.jsonl", tokenizer=tokenizer, context=4000).corpus
    assert documents(corpus, tokenizer, learned_only=True) == ["".join(some) for some in expected if some]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (each("<{{ m.role }}>{{ m.content }}</s>", "<assistant>"), ["Tide.</s>", "Noon.</s>"]),
        (
            each("{{ '<' + m.role + '>' + m.content + '<end>' }}", "<assistant>"),
            ["Tide.<end>", "Noon.<end></s>"],
        ),
        (each("<{{ m.role }}>{{ m.content }}</s>", ""), ["Tide.</s>", "Noon.</s>"]),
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
            ["Tide.</end>", "Noon.</s>"],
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
    assert (found.examples[0].targets, found.warnings) == (expected, [])


def test_a_sample_gets_the_header_that_training_took_for_part_of_the_prompt(tmp_path):
    tokenizer = open_tokenizer(str(write_tokenizer(tmp_path, each("<{{ m.role }}>{{ m.content }}</s>", ""))))
    assert ChatTemplate(tokenizer).render(TWO["messages"][:1], for_answer=True) == "<user>Why?</s><assistant>"


def test_an_answer_that_cannot_be_placed_is_not_learned_and_is_told_of(inspect):
    picky = "{{ raise_exception('four only') if messages | length != 4 and messages[0].content[0] == 'W' }}"
    found = inspect([chat("Hi", "Ho"), TWO], picky + TAGGED.replace("</s>", "!</s>"))
    assert [example.targets for example in found.examples] == [["Ho!</s>"], ["Noon.!</s>"]]
    (warning,) = found.warnings
    assert re.search("1 of 2 records .* cannot be told where .* line 2", warning)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("<assistant>(sig){% generation %}{{ m.content }}</s>{% endgeneration %}", ["Noon.</s>"]),
        ("{% generation %}<assistant>{{ m.content }}</s> {% endgeneration %}", ["<assistant>Noon.</s> "]),
        (
            "<assistant>{% generation %}{{ m.content }}{% endgeneration %}!{% generation %}</s>{% endgeneration %}",
            ["Noon.", "</s>"],
        ),
    ],
)
def test_generation_marks_say_what_is_learned_of_an_answer_that_has_weight(inspect, answer, expected):
    record = chat("Why?", "Tide.", "When?", "Noon.")
    record["messages"][1]["weight"] = 0
    template = each(f"{{% if m.role == 'user' %}}<user>{{{{ m.content }}}}{{% else %}}{answer}{{% endif %}}")
    assert inspect([record], template).examples[0].targets == expected


@pytest.mark.parametrize(
    "switch", [{"weight": 0}, {"weight": 0.0}, {"weight": "0"}, {"train": False}], ids=str
)
def test_an_answer_that_is_switched_off_stays_in_the_text(inspect, switch):
    question, answer, *rest = TWO["messages"]
    (example,) = inspect([{"messages": [question, answer | switch, *rest]}], TAGGED).examples
    assert ("Tide.</s>" in example.text, example.targets) == (True, ["Noon.</s>"])


@pytest.mark.parametrize(
    ("answer", "turn", "learned", "warning"),
    [
        (
            {"content": "<think>Hm.</think>Yes."},
            "{{ m.content.split('</think>')[-1] }}",
            "Yes.",
            "<think> blocks",
        ),
        ({"content": "Yes.", "reasoning": "Hm."}, "{{ m.content }}", "Yes.", "reasoning that"),
        ({"content": "", "tool_calls": [CALL]}, "{{ m.content }}", None, "`tool_calls` that"),
        ({"content": None, "tool_calls": [CALL]}, "{{ '' + m.content }}", None, "`tool_calls` that"),
    ],
)
def test_what_is_lost_of_an_answer_gets_a_warning_with_its_line(inspect, answer, turn, learned, warning):
    record = chat("Deep?", "", "Sure?", "Quite.")
    record["messages"][1] = {"role": "assistant"} | answer
    found = inspect([TWO, record], each(f"<{{{{ m.role }}}}>{turn}</s>"))
    assert found.examples[1].targets == [f"{text}</s>" for text in (learned, "Quite.") if text]
    (given,) = found.warnings
    assert re.fullmatch(rf"1 of 2 records in .*{warning}.*\(first at line 2\)", given)


def test_a_role_that_is_dropped_is_noticed_though_its_words_stand_elsewhere(inspect):
    record = {"messages": [{"role": "developer", "content": "Why?"}, *TWO["messages"]]}
    (warning,) = inspect(
        [record], TAGGED.replace("in messages", "in messages if m.role != 'developer'")
    ).warnings
    assert "`developer` messages that the chat template drops" in warning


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


@pytest.mark.parametrize("cause", OUT_OF_BOUNDS)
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
