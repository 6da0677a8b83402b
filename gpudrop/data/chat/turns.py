"""The text of a token that ends or begins a turn stays text inside a message, so that no message can forge a turn.

Such a text is broken by a mark before the template sees it. Where the mark then stands, no token spans the text.
"""

import itertools
import re
from bisect import bisect_left
from typing import Any

from gpudrop.data.chat.messages import Chat, Message, Rendered
from gpudrop.data.chat.sandbox import Sandbox

_BREAK = "5318460927351846"  # digits, as no filter escapes them
_OF_REASONING = re.compile("think|thought|reason|channel", re.IGNORECASE)


class Turns:
    """Their tokens are the first, the end tokens, and the added ones that the template writes round messages."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, source = sandbox, sandbox.source
        roles = ("user", "assistant", "user")
        around = sandbox.stand_ins("system", *roles, for_answer=True) or sandbox.stand_ins(*roles)
        frame = "".join(around)
        written = {text for text in source.added if text in frame and not _OF_REASONING.search(text)}
        tokens = written | {source.given.get("bos_token", ""), *source.stops}.intersection(source.added)
        breakable = sorted(text for text in tokens if len(text.strip()) > 1)
        self._token = re.compile("|".join(map(re.escape, breakable)) or "(?!)")

    def guarded(self, chat: Chat) -> Chat:
        return chat._replace(messages=self._broken(chat.messages), tools=self._broken(chat.tools))

    def guarded_record(self, chat: Chat) -> Chat:
        """A record may bring its own first token, and an end token after each answer. Each then stands once."""
        guarded = self.guarded(chat)
        if guarded.messages == chat.messages:
            return guarded
        bare = [self._bare(message, is_first=not index) for index, message in enumerate(chat.messages)]
        return guarded._replace(messages=bare)

    def _bare(self, message: Message, *, is_first: bool) -> Message:
        guarded, source = self._broken(message), self._sandbox.source
        content = message.get("content") or ""
        around = self._sandbox.stand_ins("user", "assistant") or [""]
        first, opening, ending = source.given.get("bos_token"), "", ""
        if is_first and first and content.lstrip().startswith(first):
            content = content.lstrip().removeprefix(first)
            if first not in around[0]:
                opening = first
        stop = next(filter(content.rstrip().endswith, source.stops), None)
        if stop and message["role"] == "assistant":
            content = content.rstrip().removesuffix(stop)
            if not any(one in around[-1] for one in source.stops):
                ending = stop
        if "content" in message:
            guarded["content"] = opening + self._broken(content) + ending
        return dict(guarded)

    def _broken(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._token.sub(lambda token: token[0][0] + _BREAK + token[0][1:], value)
        if isinstance(value, list):
            return list(map(self._broken, value))
        if isinstance(value, dict):
            return {self._broken(name): self._broken(one) for name, one in value.items()}
        return value


def with_cuts(guarded: Rendered) -> Rendered:
    """A cut in place of each mark."""
    parts = guarded.text.split(_BREAK)
    if len(parts) == 1:
        return guarded
    cuts = list(itertools.accumulate(map(len, parts[:-1])))
    marks = [cut + count * len(_BREAK) for count, cut in enumerate(cuts)]

    def moved(place: int) -> int:
        return place - len(_BREAK) * bisect_left(marks, place)

    return Rendered("".join(parts), [(moved(start), moved(end)) for start, end in guarded.answers], cuts)
