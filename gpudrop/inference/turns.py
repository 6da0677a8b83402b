"""Where a chat model's turn ends. Its template may close one with a tag that the model's files list as no end token."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gpudrop.data.chat.sandbox import STAND_IN
from gpudrop.data.tokenize.template import ChatError, ChatTemplate
from gpudrop.data.tokenize.tokenizer import Tokenizer

_TAG = re.compile(r"\s*(<[^<>\s]{1,40}>)")


def end_of_turn(tokenizer: Tokenizer) -> str | None:
    """The tag that follows an answer, unless it is an end token."""
    if tokenizer.conventions.template is None:
        return None
    turns = [("user", "?"), ("assistant", STAND_IN), ("user", "?")]
    with suppress(ChatError):  # a template that fails says so when it is needed
        text = ChatTemplate(tokenizer).render([{"role": role, "content": said} for role, said in turns])
        if (tag := _TAG.match(text.partition(STAND_IN)[2])) and tag[1] not in tokenizer.stop_texts:
            return tag[1]
    return None


def until(tag: str | None, pieces: Iterable[str]) -> Iterator[str]:
    """The text before a tag, which may come in several pieces. Whatever could begin it waits for the next."""
    if tag is None:
        yield from pieces
        return
    held = ""
    for piece in pieces:
        held, found, _ = (held + piece).partition(tag)
        if found:
            break
        sure = next(at for at in range(len(held) + 1) if tag.startswith(held[at:]))
        if sure:
            yield held[:sure]
        held = held[sure:]
    if held:
        yield held
