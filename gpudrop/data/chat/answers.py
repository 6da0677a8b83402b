"""The examples of a chat, under any template.

An answer is learned after the prompt that the template gives for it, as it stands in the chat that ends with it.
Answers share an example as long as each prompt begins with all that came before, and where the template rewrites an
earlier turn a new example begins. Marks that are put into the chat show whether the template writes each part of it at
all, and where a message's last words are.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from gpudrop.data.chat.messages import REASONING, Chat, Message, Part, Rendered, Written
from gpudrop.data.chat.sandbox import STAND_IN, Sandbox, shared

# Digits, as no filter escapes them or changes their case.
_PREFIX = "9071835426150387"
_MARK = re.compile(rf"{_PREFIX}(\d{{7}})")

# Templates look for tags and trim spaces, so a mark goes before any that end a text. This reads backwards.
_TAIL = re.compile(r"(?:\s|>[^<>\s]{1,40}<)*+")

_HALF_A_TAG = re.compile(r"<[^<>\s]{0,40}\Z")
_TAG = re.compile(r"\s*<[^<>\s]{1,40}>")
_CLOSING_TAG = re.compile(r"</\w+>|<\w+\|>")
_ENDING = 6  # characters, by which the end of a prompt is known in an answer's header

_KINDS = {"system": "system", "developer": "system", "tool": "calls", "ipython": "calls"}  # by role
_BESIDE = "text beside calls"
_NOTHING_BESIDE = "have text beside their calls, for which the chat template has no place"
_UNASKED = "open with an answer for which the chat template gives no prompt, so it is not learned"


class Answers:
    """Those of one chat, whose rendering is `whole`."""

    def __init__(self, sandbox: Sandbox, chat: Chat, whole: str) -> None:
        self._sandbox, self._chat, self._whole = sandbox, chat, whole
        self._stop = re.compile("|".join(map(re.escape, sandbox.source.stops)) or "(?!)")
        self._marks = Marks(chat)

    def written(self, reach: int) -> Written:
        """No answer is looked for beyond `reach` characters."""
        examples: list[Rendered] = []
        notes, dropped, last = list(self._chat.notes), [], -1
        for index in self._chat.answers:
            prompt, last = self._prompt(index), index
            if prompt is None:
                notes.append(_UNASKED)
                continue
            said = self._said(index, prompt)
            if said is None:
                dropped.append(Part("reasoning", index))
            if not said or self._is_lost(index):
                continue
            answers = [(len(prompt), len(prompt) + len(said))]
            if examples and prompt.startswith(examples[-1].text):
                answers = [*examples.pop().answers, *answers]
            examples.append(Rendered(prompt + said, answers))
            if len(prompt) > reach:
                break

        if not examples:
            examples.append(Rendered(""))
        if self._whole.startswith(examples[-1].text):
            examples[-1] = examples[-1]._replace(text=self._whole)
        for part in filter(self._is_dropped, self._marks.parts_through(last)):
            if part.kind == _BESIDE:
                notes.append(_NOTHING_BESIDE)
            else:
                dropped.append(part)
        return Written(examples, tuple(dict.fromkeys(notes)), tuple(dropped))

    def _prompt(self, index: int) -> str | None:
        """A template may want a question first, and then no model is ever asked for a greeting."""
        before = _up_to(self._chat, index)
        if any(message["role"] == "user" for message in before.messages):
            return self._sandbox.render(before, for_answer=True)
        return self._sandbox.attempt(before, for_answer=True)

    def _said(self, index: int, prompt: str) -> str | None:
        """What the model is to write after the prompt. None if that leaves no room for the answer's reasoning."""
        text = self._whole
        if index + 1 < len(self._chat.messages):
            text = self._sandbox.render(_up_to(self._chat, index + 1))
        start: int | None = len(prompt)
        if not text.startswith(prompt):
            start = self._start(index, prompt, text)
        if start is None:
            return None
        stop = self._stop.search(text, start)
        if stop and not text[stop.end() :].strip():
            return text[start : stop.end()]  # as it usually is
        return self._closed(index, text, start)

    def _start(self, index: int, prompt: str, text: str) -> int | None:
        """Of an answer whose chat does not begin with its prompt. They are compared from the last words of both."""
        there, here = _last_shared(self._placed(prompt, index, True), self._placed(text, index + 1, False))
        agreed = shared(prompt[there:], text[here:])
        more = prompt[there + agreed :]
        if not more.strip():
            return here + agreed
        closes_a_block = _CLOSING_TAG.search(more) and not self._stop.search(more)
        if closes_a_block and Part("reasoning", index) in self._marks.parts:
            return None

        # The prompt has words of its own. So see where a plain answer would begin.
        messages = [*self._chat.messages[:index], {"role": "assistant", "content": STAND_IN}]
        plain = self._sandbox.attempt(self._chat._replace(messages=messages)) or prompt
        header = plain.partition(STAND_IN)[0]
        end = _agreement(header, text)
        if end < here:
            end = here + _agreement(prompt[there:], text[here:])
        place = text.rfind(prompt[-_ENDING:], here, end)
        if place < 0:
            return end
        return place + len(prompt[-_ENDING:])

    def _closed(self, index: int, text: str, start: int) -> str:
        """An answer through its end token. With none, its ending is as much as stays when the chat goes on."""
        places = self._placed(text, index + 1, False)
        own = [mark for mark in places if self._marks.parts[mark].message == index]
        spoken = max([start, *(places[mark] for mark in own)])
        stop = self._stop.search(text, spoken)
        if stop:
            return text[start : stop.end()]

        messages = [*self._marks.chat.messages[: index + 1], {"role": "user", "content": STAND_IN}]
        longer = Rendering.of(self._sandbox.attempt(self._marks.chat._replace(messages=messages)) or "")
        last = max(own, key=places.__getitem__, default=-1)
        if last not in longer.places:
            return text[start:].rstrip()
        ending, going_on = text[spoken:], longer.text[longer.places[last] :]
        stays = _agreement(ending, going_on)
        stop = self._stop.match(going_on, len(going_on) - len(going_on[stays:].lstrip()))
        if stop:  # a last turn is left open
            return text[start:spoken] + going_on[: stop.end()]
        tag = _TAG.match(ending, stays)
        if tag and not ending[:stays].strip():  # a last turn has a closing tag of its own
            stays = tag.end()
        return text[start : spoken + stays].rstrip()

    def _is_lost(self, index: int) -> bool:
        """If nothing of an answer is written, its bare end token would teach the model to say nothing."""
        parts = [part for part in self._marks.parts if part.message == index]
        return bool(parts) and all(map(self._is_dropped, parts))

    def _is_dropped(self, part: Part) -> bool:
        """Even in the chat that ends with it, or in the prompt that it is a part of."""
        if part not in self._missing:
            return False
        roles = [message["role"] for message in self._chat.messages]
        index = part.message or 0
        if part.message is not None and roles[index] == "assistant":
            rendering = self._marked(index + 1, False)
        else:
            rendering = self._marked([*roles, "assistant"].index("assistant", index), True)
        return rendering is not None and part in self._marks.missing_from(rendering)

    @cached_property
    def _missing(self) -> set[Part]:
        """Most templates write every part in the whole chat, and then no shorter one needs to be searched."""
        whole = self._marked(len(self._chat.messages), False)
        return self._marks.missing_from(whole or Rendering("", {}))

    def _placed(self, text: str, end: int, for_answer: bool) -> dict[int, int]:
        """The marks in a text of the chat up to `end`. None, if the template reads the words and they led it astray."""
        marked = self._marked(end, for_answer)
        if marked is None or marked.text != text:
            return {}
        fixed = (mark for mark in marked.places if self._marks.parts[mark].kind not in ("system", "tools"))
        return {mark: marked.places[mark] for mark in fixed}

    def _marked(self, end: int, for_answer: bool) -> Rendering | None:
        text = self._sandbox.attempt(_up_to(self._marks.chat, end), for_answer=for_answer)
        if text is None:
            return None
        return Rendering.of(text)


def _up_to(chat: Chat, end: int) -> Chat:
    return chat._replace(messages=chat.messages[:end])


def _last_shared(prompt: Mapping[int, int], text: Mapping[int, int]) -> tuple[int, int]:
    """The place in each of the last mark that both have."""
    return max(((prompt[mark], text[mark]) for mark in prompt if mark in text), default=(0, 0))


def _agreement(part: str, whole: str) -> int:
    """<think> and <tool_call> begin alike, but agree in nothing."""
    size = shared(part, whole)
    half = _HALF_A_TAG.search(part, max(size - 41, 0), size)
    if half and size < len(part):
        return half.start()
    return size


class Marks:
    """A `chat` with a mark near the end of each of its `parts`. A mark's number is the index of its part."""

    def __init__(self, chat: Chat) -> None:
        self.parts: list[Part] = []
        self._answers = chat.answers
        tools = chat.tools and [self._named(tool, Part("tools", None)) for tool in chat.tools]
        messages = [self._message(message, index) for index, message in enumerate(chat.messages)]
        self.chat = chat._replace(messages=messages, tools=tools)

    def parts_through(self, last: int) -> list[Part]:
        """Those that bear on the answers up to this one. An earlier turn's reasoning is the template's to leave out."""
        parts = (part for part in self.parts if (part.message or 0) <= last)
        return [part for part in parts if part.kind != "reasoning" or part.message in self._answers]

    def missing_from(self, rendering: Rendering) -> set[Part]:
        return {part for mark, part in enumerate(self.parts) if mark not in rendering.places}

    def _message(self, message: Message, index: int) -> Message:
        marked, role = dict(message), message["role"]
        calls = message.get("tool_calls")
        reasoning = message.get("reasoning_content")
        if isinstance(reasoning, str):
            thought = self._text(reasoning, Part("reasoning", index))
            marked |= {name: thought for name in REASONING if message.get(name) == reasoning}
        if message.get("content"):
            thought, tag, words = "", "", message["content"]
            if role == "assistant":
                thought, tag, words = words.rpartition("</think>")
            kind: str = _KINDS.get(role) or role
            if calls:
                kind = _BESIDE
            thought = self._text(thought, Part("reasoning", index))
            marked["content"] = thought + tag + self._text(words, Part(kind, index))
        if calls:
            marked["tool_calls"] = [self._named(call, Part("calls", index)) for call in calls]
        return marked

    def _named(self, item: Mapping[str, Any], part: Part) -> Mapping[str, Any]:
        """A tool or a call."""
        if isinstance(item.get("function"), dict):
            return {**item, "function": self._named(item["function"], part)}
        if isinstance(item.get("name"), str):
            return {**item, "name": self._text(item["name"], part)}
        return item

    def _text(self, text: str, part: Part) -> str:
        tail = _TAIL.match(text[::-1])
        at = len(text) - (tail.end() if tail else 0)
        if not at:
            return text
        self.parts.append(part)
        return f"{text[:at]}{_PREFIX}{len(self.parts) - 1:07}{text[at:]}"


class Rendering(NamedTuple):
    """A template's `text` without the marks, and the `places` at which each first stood."""

    text: str
    places: dict[int, int]

    @classmethod
    def of(cls, marked: str) -> Rendering:
        split = _MARK.split(marked)
        found = zip(map(int, split[1::2]), itertools.accumulate(map(len, split[::2])), strict=False)
        return cls("".join(split[::2]), dict(reversed(list(found))))
