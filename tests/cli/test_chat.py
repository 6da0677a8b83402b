"""`gpudrop chat` and `gd.chat`, and where a turn ends."""

import io
import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudrop as gd
from gpudrop.checkpoints.models import open_model
from gpudrop.data.tokenize.template import ChatTemplate
from gpudrop.inference import conversation
from gpudrop.inference.sampling import until
from gpudrop.model.cache import Cache
from gpudrop.model.generation import TextGenerator
from tests.data.chats import MOVING
from tests.formats.tools import TEMPLATE, write_base

GREEDY = {"temperature": 0, "device": "cpu", "max_tokens": 6}
CHAT = "chat base --temperature 0 --device cpu --max-tokens 6"


def base(template=TEMPLATE, **changes):
    write_base(Path("base"), **changes)
    Path("base/chat_template.jinja").write_text(template)
    return "base"


def speaking(monkeypatch, text):
    ids, steps = iter(open_model("base").tokenizer().encode(f"</s>{text}")[1:]), TextGenerator._cached_steps

    def forced(self, *given):
        steps(self, *given)
        self._tokens.write(next(ids))

    monkeypatch.setattr(TextGenerator, "_cached_steps", forced)


@pytest.fixture
def fed(monkeypatch):
    """The ids that go through a cache's states."""
    found, note = [], Cache.note
    monkeypatch.setattr(Cache, "note", lambda self, row, ids: (found.extend(ids), note(self, row, ids)))
    return found


@pytest.mark.parametrize(
    ("device", "template", "options"),
    [("cpu", TEMPLATE, {}), ("cpu", MOVING, {"window": 9}), ("cuda", TEMPLATE, {"window": 9})],
    ids=["appended", "rewritten", "cuda"],
)
def test_cached_turns_equal_the_whole_conversation_computed_afresh(device, template, options, monkeypatch):
    monkeypatch.setattr(conversation, "_FIRST_CAPACITY", 32)  # so that the cache grows
    monkeypatch.setattr(conversation, "_AT_ONCE", 16)
    made, extend = [], TextGenerator._extend

    def watched(self, answer, *given):
        extend(self, answer, *given)
        if self.network.backend.holds_values:
            made.append((answer.prompt.ids.tolist(), answer.ids.copy(), answer.log_probabilities.copy()))

    monkeypatch.setattr(TextGenerator, "_extend", watched)
    talk = gd.chat(base(template, **options), system="Be", device=device, dtype="float32", max_tokens=6)
    whole, tokenizer = gd.load("base", device="cpu"), open_model("base").tokenizer()
    for question, read in (("the", None), ("of the", 2), ("é", None)):
        made.clear()
        asked = [*talk.messages, {"role": "user", "content": question}]
        answer = "".join(islice(talk.say(question), read))
        assert talk.messages == [*asked, {"role": "assistant", "content": answer}]
        assert made[0][0] == tokenizer.encode(ChatTemplate(tokenizer).render(asked, for_answer=True)).tolist()
        for prompt, ids, log_probabilities in made:
            afresh = gd.log_probabilities(whole.logits([prompt + ids[:-1]])[0, len(prompt) - 1 :], ids)
            np.testing.assert_allclose(log_probabilities, afresh.numpy(), atol=2e-5)


def test_a_turn_computes_only_what_is_new(monkeypatch, fed):
    talk = gd.chat(base(), **GREEDY)
    speaking(monkeypatch, "of</s>of</s>")
    for question in ("the " * 9, "he"):
        assert "".join(talk.say(question)) == " of"
    tokenizer = open_model("base").tokenizer()
    whole = tokenizer.encode(ChatTemplate(tokenizer).render(talk.messages))
    assert len(whole) - 3 <= len(fed) <= len(whole) + 3  # but for where an answer meets its header


@pytest.mark.slow
def test_a_state_that_cannot_go_back_goes_on_from_where_the_template_rewrites(fed):
    talk = gd.chat(base(MOVING, window=9), system="Be", **GREEDY | {"max_tokens": 2})
    for question in ("the " * 60, "he", "of"):
        fed.clear()
        list(talk.say(question))
    assert 0 < len(fed) < 60


def test_a_full_context_forgets_the_oldest_turns_and_keeps_the_system_message(caplog):
    talk = gd.chat(base(context=64), system="he", **GREEDY | {"max_tokens": 2})
    for number in range(4):
        list(talk.say(f"the {number}"))
    assert "the oldest turns are forgotten" in caplog.text
    assert [one["content"] for one in talk.messages if one["role"] != "assistant"][-1] == "the 3"
    assert (talk.messages[0]["content"], talk.messages[1]["role"]) == ("he", "user")
    assert len(talk.messages) < 9
    list(talk.say("x" * 99))
    assert "sees only the last 64" in caplog.text
    talk.clear()
    assert talk.messages == [{"role": "system", "content": "he"}]


@pytest.mark.parametrize("tag", ["<unk>", "<|done|>", "</s>"], ids=["a token", "several", "the end token"])
@pytest.mark.parametrize("line", [CHAT, "sample base --device cpu --chat", "sample base --device cpu"])
def test_no_end_of_turn_is_printed(gpudrop, monkeypatch, tag, line):
    base(TEMPLATE.replace("</s>", tag))
    speaking(monkeypatch, f"a<|b{tag}more")
    monkeypatch.setattr(sys, "stdin", piped(b"he\n"))
    assert gpudrop(f"{line} --max-tokens 40")[:2] == (0, " a<|b\n")


@given(st.lists(st.text("<ab>", max_size=3), max_size=12))
def test_a_tag_is_found_however_the_text_is_cut(pieces):
    assert (
        "".join(until("<a<b>", [*pieces, "<a", "<", "b>x"]))
        == f"{''.join(pieces)}<a<b>".partition("<a<b>")[0]
    )
    assert "".join(until("<c>", pieces)) == "".join(pieces)


def piped(raw):
    return io.TextIOWrapper(io.BufferedReader(io.BytesIO(raw)), "ascii")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_from_a_pipe_each_line_is_a_message_and_only_answers_are_printed(gpudrop, monkeypatch, encoding):
    base()
    speaking(monkeypatch, "one\x1b</s>two</s>")
    talks, chat = [], gd.chat
    monkeypatch.setattr(
        gd, "chat", lambda *given, **options: (talks.append(chat(*given, **options)), talks[0])[1]
    )
    monkeypatch.setattr(sys, "stdin", piped("café\r\n\r\n日本".encode(encoding)))
    assert gpudrop(f"{CHAT} --system Be")[:2] == (0, " one\\x1b\n two\n")
    assert [one["content"] for one in talks[0].messages] == ["Be", "café", " one\x1b", "日本", " two"]


def test_a_pipe_can_clear_and_leave(gpudrop, monkeypatch):
    base()

    def answers(lines):
        monkeypatch.setattr(sys, "stdin", piped(lines))
        return gpudrop(CHAT)[1]

    alone = answers(b"the\n")
    assert answers(b"the\n/clear\nthe\n/exit\nthe\n") == 2 * alone != answers(b"the\nthe\n")


def test_controls_of_direction_reach_the_terminal_escaped(gpudrop, monkeypatch):
    base()
    speaking(monkeypatch, "a\u202eb\u2066\u200f\u05d0</s>")
    assert gpudrop("sample base --device cpu")[:2] == (0, " a\\u202eb\\u2066\\u200f\u05d0\n")


def test_what_cannot_be_a_conversation_is_refused(gpudrop, monkeypatch, caplog):
    monkeypatch.setattr(sys, "stdin", piped(b"caf\xe9\n"))
    base("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}")
    status, _, err = gpudrop(f"{CHAT} --system Be")
    assert status == 2
    assert "drops the system message" in err
    Path("all.jinja").write_text(TEMPLATE)
    assert "not UTF-8" in gpudrop(f"{CHAT} --system Be --chat-template all.jinja")[2]
    talk = gd.chat("base", **GREEDY)
    for message, cause in ((3, "must be text"), ("\udce9", "not a character"), ("", "writes nothing")):
        with pytest.raises(gd.InputError, match=cause):
            talk.say(message)
    assert talk.messages == []


class Terminal:
    def __init__(self, descriptor):
        self._descriptor, self._unread = descriptor, b""

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def until(self, pattern):
        """What it shows up to the pattern."""
        while not (found := re.search(pattern, self._unread, re.DOTALL)):
            assert select.select([self._descriptor], [], [], 60)[0], self._unread
            self._unread += os.read(self._descriptor, 4096)
        shown, self._unread = self._unread[: found.start()], self._unread[found.end() :]
        return shown.decode().replace("\r\n", "\n")


@contextmanager
def on_a_terminal(*words):
    def take_the_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a test run in the background ignores it
        os.login_tty(theirs)

    ours, theirs = os.openpty()
    environment = os.environ | {"TERM": "dumb", "LC_ALL": "C.UTF-8", "INPUTRC": os.devnull}
    with subprocess.Popen([sys.executable, *words], preexec_fn=take_the_terminal, env=environment) as process:
        try:
            yield Terminal(ours), process
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


# The program, but its model tells what it was asked, and after "go" never ends.
PARROT = """
import itertools, gpudrop.cli
from gpudrop.inference.conversation import Conversation
from gpudrop.model.generation import Stream

real, talks, begin = Stream.after, [], Conversation.__init__

def parrot(self, prompt):
    said = [message["content"][:6].strip() for message in talks[0].messages[:-1]]
    yield from talks[0]._tokenizer.encode(str(said)).tolist()
    while said[-1] == "go":
        yield from real(self, prompt)

Conversation.__init__ = lambda self, *given: talks.append(self) or begin(self, *given)
Stream.after = parrot
gpudrop.cli.main()
"""


@pytest.mark.posix("they use a pseudo-terminal")
def test_on_a_terminal_answers_stream_and_ctrl_c_stops_only_the_answer():
    base()
    with on_a_terminal("-c", PARROT, *CHAT.split(), "--system", "Be") as (screen, process):

        def answer(keys):
            screen.type(keys)
            return screen.until(rb"\r\n> $").rpartition("\n ")[2]

        assert "Ctrl-C stops an answer" in screen.until(rb"> $")
        screen.type("go\r")
        screen.until(rb"\['Be', 'go'\].")  # which never ends, and so is being streamed
        assert "Traceback" not in answer("\x03")
        assert answer("é\r") == """['Be', 'go', "['Be'", 'é']"""
        screen.type("not this")
        screen.until(rb"not this")
        while psutil.Process(process.pid).status() != psutil.STATUS_SLEEPING:
            time.sleep(0.01)  # readline misses a signal that comes as it handles a key
        answer("\x03")
        answer("/clear\r")
        assert answer("\x1b[A\x1b[A\r") == "['Be', 'é']"  # the line before the last, recalled
        assert answer("a\\\rb\r").endswith("'a\\nb']")
        screen.type("\x04")
        assert process.wait(60) == 0
