"""Where a chat's answers lie in its text, under any template.

An answer begins where the prompt for it ends, and ends where a chat that stopped with it would. But templates move
the system message, drop old reasoning and so on, so a shorter chat need not be the beginning of the whole. The two are
therefore compared only from the last words that they have in common. Those are found by marks that are put into the
chat, which also show whether the template writes each part of it at all.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpudrop.data.chat.messages import REASONING, Chat, LimitError, Message, Span, TemplateError
from gpudrop.data.chat.sandbox import STAND_IN, Sandbox, shared

# Digits, as no filter escapes them or changes their case.
_PREFIX = "9071835426150387"
_MARK = re.compile(rf"{_PREFIX}(\d{{7}})")

# Templates look for tags and trim spaces, so a mark goes before any that end a text. This reads backwards.
_TAIL = re.compile(r"(?:\s|>[^<>\s]{1,40}<)*+")

_MOVABLE = ("system", "developer")
_HALF_A_TAG = re.compile(r"<[^<>\s]{0,40}\Z")
_TAG = re.compile(r"\s*<[^<>\s]{1,40}>")
_BOUNDS = "\ufdd0\ufdd1"  # code points that Unicode keeps for a program's own use


class Answers:
    """Those of one chat, whose rendering is `text`. `dropped` are the parts of it that the template never writes."""

    def __init__(self, sandbox: Sandbox, chat: Chat, text: str) -> None:
        self._sandbox, self._text = sandbox, text
        self._stop = re.compile("|".join(map(re.escape, sandbox.source.stops)) or "(?!)")
        self._generated = self._generation_blocks(chat)

        marked = Marked(chat)
        self._chat, self._has_marks = marked.chat, True
        whole = self._try(marked.chat)
        self.dropped: list[Part] = []
        self._lost: set[int | None] = set()  # the messages of which nothing is written
        if whole is not None:
            self.dropped = marked.missing_from(whole)
            self._lost = {part.message for part in self.dropped} - marked.anchors(whole).keys()
        if whole is None or whole.text != text:  # the template reads the words, and the marks led it astray
            self._chat, self._has_marks = chat, False
            whole = Rendering(sandbox.pieces(chat), marked=False)
        self._whole, self._anchors = whole, marked.anchors(whole)

    def spans(self, index: int) -> list[Span] | None:
        """What is learned of a message, or None if there is no telling."""
        if index in self._lost:
            return []  # its bare end token would teach the model to say nothing
        start = self._start(index)
        end = None if start is None else self._end(index, start)
        if start is not None and end is not None:
            if self._generated is not None:
                return self._blocks_at(self._generated, start, end)
            return [self._closed(start, max(start, len(self._text[:end].rstrip())))]
        if self._generated is not None and index in self._anchors:
            return self._blocks_at(self._generated, self._place(index), self._place(index))
        return None

    def _blocks_at(self, blocks: list[Span], start: int, end: int) -> list[Span]:
        met = [(first, last) for first, last in blocks if first < end and start <= last]
        if met:
            met[-1] = self._closed(*met[-1])
        return met

    def _start(self, index: int) -> int | None:
        prompt = self._try(self._up_to(index), for_answer=True)
        if prompt is not None:
            agreed = self._agreement(prompt, index - 1)
            if agreed.complete:
                return agreed.end

        # The prompt is one that only a last turn gets. So see where a plain answer would begin in this very chat.
        messages = list(self._chat.messages)
        messages[index] = {"role": "assistant", "content": STAND_IN}
        plain = self._try(self._chat._replace(messages=messages))
        if plain is None or STAND_IN not in plain.text:
            return None
        agreed = self._agreement(plain.up_to(STAND_IN), index - 1)
        # <think> and <tool_call> agree in two characters, which are the answer's all the same.
        half = _HALF_A_TAG.search(self._text, agreed.first, agreed.end)
        if half and not agreed.complete:
            return half.start()
        return agreed.end

    def _end(self, index: int, start: int) -> int | None:
        if index in self._anchors:
            stop = self._stop.match(self._text, self._place(index))
            if stop:
                return stop.end()  # as it usually is
        message = self._chat.messages[index]
        is_last = index == len(self._chat.messages) - 1
        through = self._whole if is_last else self._try(self._up_to(index + 1))
        if through is None:
            return None
        agreed = self._agreement(through, index)
        spoken = max(agreed.first, start)
        # The last call's arguments come after its mark, and may spell an end token.
        quoted = len(self._stop.findall(str((message.get("tool_calls") or [])[-1:])))
        for stop in itertools.islice(self._stop.finditer(self._text, spoken, agreed.end), quoted, None):
            return stop.end()

        # With no end token to go by, the turn's own ending is as much as stays when the chat goes on.
        if is_last:
            question = {"role": "user", "content": STAND_IN}
            longer = self._try(self._chat._replace(messages=[*self._chat.messages, question]))
            if longer:
                stays = self._agreement(through, index, longer)
                agreed = agreed._replace(end=stays.end + stays.offset, complete=stays.complete)
        if agreed.complete:
            return agreed.end
        if index not in self._anchors and (message.get("content", "").strip() or message.get("tool_calls")):
            return None
        seam = through.seam_before(agreed.end + agreed.offset) - agreed.offset
        if seam >= spoken:
            return seam
        # A last turn has one closing tag, and this one has another.
        closing = _TAG.match(self._text, spoken)
        return closing.end() if closing else None

    def _closed(self, start: int, end: int) -> Span:
        """An end token that follows at once is learned too, or the model would never stop."""
        if self._text[start:end].rstrip().endswith(self._sandbox.source.stops):
            return start, end
        stop = self._stop.match(self._text, len(self._text) - len(self._text[end:].lstrip()))
        if stop:
            return start, stop.end()
        return start, end

    def _agreement(self, shorter: Rendering, index: int, whole: Rendering | None = None) -> _Agreement:
        """From the last words, up to those of message `index`, that both have. Failing any, from the beginning."""
        whole = whole or self._whole
        fixed = (n for n in range(index, -1, -1) if self._chat.messages[n]["role"] not in _MOVABLE)
        marks = (self._anchors[n] for n in fixed if n in self._anchors)
        both = (
            (shorter.places[n], whole.places[n]) for n in marks if n in shorter.places and n in whole.places
        )
        there, here = next(both, (0, 0))
        rest = shorter.text[there:]
        size = shared(rest, whole.text[here : here + len(rest)])
        return _Agreement(here, here + size, size == len(rest), there - here)

    def _generation_blocks(self, chat: Chat) -> list[Span] | None:
        if not self._sandbox.has_generation_marks:
            return None
        split = re.split(f"([{_BOUNDS}])", "".join(self._sandbox.pieces(chat, bounds=_BOUNDS)))
        if "".join(split[::2]) != self._text or "".join(split[1::2]).replace(_BOUNDS, ""):
            return None  # the template worked on a block's text, or left one early
        places = list(itertools.accumulate(map(len, split[:-1:2])))
        return list(zip(places[::2], places[1::2], strict=True))

    def _place(self, index: int) -> int:
        """Where a message's last words end."""
        return self._whole.places[self._anchors[index]]

    def _up_to(self, end: int) -> Chat:
        return self._chat._replace(messages=self._chat.messages[:end])

    def _try(self, chat: Chat, *, for_answer: bool = False) -> Rendering | None:
        """A template may refuse a chat of our making."""
        try:
            return Rendering(self._sandbox.pieces(chat, for_answer=for_answer), marked=self._has_marks)
        except LimitError:
            raise
        except TemplateError:
            return None


class _Agreement(NamedTuple):
    """A shorter chat reads as the whole one from `first` up to `end`, and there it is `complete` or differs."""

    first: int
    end: int
    complete: bool
    offset: int  # what to add to a place in the whole chat, to have it in the shorter one


class Part(NamedTuple):
    """`what` is marked, and the index of its message, or None for a tool."""

    what: str
    message: int | None


class Marked:
    """A `chat` with a mark near the end of each of its `parts`. A mark's number is the index of its part."""

    def __init__(self, chat: Chat) -> None:
        self.parts: list[Part] = []
        tools = chat.tools and [self._named(tool, Part("`tools`", None)) for tool in chat.tools]
        messages = [self._message(message, index) for index, message in enumerate(chat.messages)]
        self.chat = chat._replace(messages=messages, tools=tools)

    def missing_from(self, rendering: Rendering) -> list[Part]:
        return [part for mark, part in enumerate(self.parts) if mark not in rendering.places]

    def anchors(self, rendering: Rendering) -> dict[int | None, int]:
        """By message, the mark that the template writes last."""
        written = (mark for mark in range(len(self.parts)) if mark in rendering.places)
        return {self.parts[mark].message: mark for mark in sorted(written, key=rendering.places.__getitem__)}

    def _message(self, message: Message, index: int) -> Message:
        marked = dict(message)
        calls = message.get("tool_calls")
        reasoning = message.get("reasoning_content")
        if isinstance(reasoning, str):
            thought = self._text(reasoning, Part("reasoning", index))
            marked |= {name: thought for name in REASONING if message.get(name) == reasoning}
        if "content" in message:
            thought, tag, words = message["content"].rpartition("</think>")
            what = f"`{message['role']}` messages"
            if calls:
                what = "text beside `tool_calls`"
            thought = self._text(thought, Part("<think> blocks", index))
            marked["content"] = thought + tag + self._text(words, Part(what, index))
        if calls:
            marked["tool_calls"] = [self._named(call, Part("`tool_calls`", index)) for call in calls]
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


class Rendering:
    """A template's `text` without the marks, and the `places` at which each first stood."""

    def __init__(self, pieces: list[str], *, marked: bool) -> None:
        self._pieces, self._marked = pieces, marked
        split = _MARK.split("".join(pieces)) if marked else ["".join(pieces)]
        self.text = "".join(split[::2])
        found = zip(map(int, split[1::2]), itertools.accumulate(map(len, split[::2])), strict=False)
        self.places = dict(reversed(list(found)))

    def up_to(self, words: str) -> Rendering:
        return Rendering(["".join(self._pieces).partition(words)[0]], marked=self._marked)

    def seam_before(self, place: int) -> int:
        """The last place up to this one at which one of the template's statements ended."""
        lengths = (len(_MARK.sub("", piece) if self._marked else piece) for piece in self._pieces)
        return max(seam for seam in itertools.accumulate(lengths, initial=0) if seam <= place)
