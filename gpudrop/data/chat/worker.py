"""The process that runs a template. It is given a `Source` and then `Task`s, as pickles on its standard input."""

import json
import pickle
import re
import sys
from collections.abc import Iterator
from typing import BinaryIO

from gpudrop.data.chat.answers import Answers
from gpudrop.data.chat.messages import (
    DONE,
    NEXT,
    Chat,
    LimitError,
    Message,
    Rendered,
    Span,
    Task,
    TemplateError,
)
from gpudrop.data.chat.sandbox import Sandbox, limited

_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_FOUND = "have an answer that is not learned, as it cannot be told where the chat template writes it"
_QUOTED = "give a call's `arguments` as a string, which the chat template quotes; make them an object"


def serve(requests: BinaryIO, replies: BinaryIO) -> None:
    """It tells of each chat as it is done, so that if the process is ended the one to blame is known.

    The results come together, since the caller is busy meanwhile and a full pipe would stop the work.
    """
    source = pickle.load(requests)
    sandbox = None
    while True:
        task: Task = pickle.load(requests)
        sizes = [len(str(chat)) for chat in task.chats]
        results: list[Rendered] | TemplateError = []
        try:
            with limited(sum(sizes)):
                sandbox = sandbox or Sandbox(source)
                results = list(_results(sandbox, task, sizes, replies))
        except TemplateError as error:
            results = error
        replies.write(DONE + pickle.dumps(results))
        replies.flush()


def _results(sandbox: Sandbox, task: Task, sizes: list[int], replies: BinaryIO) -> Iterator[Rendered]:
    for chat, size in zip(task.chats, sizes, strict=True):
        sandbox.allow(size)
        if task.reach is None:
            result = Rendered(sandbox.render(chat, for_answer=task.for_answer), [])
        else:
            result = _with_answers(sandbox, chat, task.reach)
        half = _SURROGATE.search(result.text)
        if half:  # a JSON escape can bring one into any field
            raise TemplateError(f"writes {half[0]!r}, which is not a character")
        yield result
        replies.write(NEXT)
        replies.flush()


def _with_answers(sandbox: Sandbox, chat: Chat, reach: int) -> Rendered:
    """A chat as text to train on, with notes on whatever went otherwise than its author may think.

    No more than `reach` characters are given, and no answer is looked for beyond them.
    """
    chat, text = _accepted(sandbox, chat)
    bare = list(_without_doubled_tokens(sandbox, chat.messages, text))
    if bare != chat.messages:
        chat = chat._replace(messages=bare)
        text = sandbox.render(chat)

    answers = Answers(sandbox, chat, text)
    notes = [*chat.notes, *(f"have {part.what} that the chat template drops" for part in answers.dropped)]
    spans: list[Span] = []
    for index in chat.answers:
        found = answers.spans(index)
        if found is None:
            notes.append(_NOT_FOUND)
        spans += found or []
        if spans and spans[-1][1] > reach:
            break
    if any(_quotes_arguments(message, text) for message in chat.messages):
        notes.append(_QUOTED)
    return Rendered(text[:reach], sorted(set(spans)), tuple(dict.fromkeys(notes)))


def _accepted(sandbox: Sandbox, chat: Chat) -> tuple[Chat, str]:
    """A turn of calls may have no content. A template that cannot do without gets an empty one."""
    try:
        return chat, sandbox.render(chat)
    except TemplateError as error:
        if isinstance(error, LimitError) or all("content" in message for message in chat.messages):
            raise
    chat = chat._replace(messages=[{"content": "", **message} for message in chat.messages])
    return chat, sandbox.render(chat)


def _without_doubled_tokens(sandbox: Sandbox, messages: list[Message], text: str) -> Iterator[Message]:
    """Each without a first or an end token of its own, where the template writes one as well."""
    first, stops = sandbox.source.specials.get("bos_token"), sandbox.source.stops
    for message in messages:
        given = content = message.get("content", "").strip()
        for stop in filter(given.endswith, stops):
            if text.partition(given)[2].lstrip().startswith(stops):
                content = content.removesuffix(stop)
        if first and message is messages[0] and given.startswith(first) and first in text.partition(given)[0]:
            content = content.removeprefix(first)
        if content != given:
            message = {**message, "content": content}
        yield message


def _quotes_arguments(message: Message, text: str) -> bool:
    """OpenAI's logs hold arguments as JSON text, where most templates expect an object and make JSON of it."""
    functions = (call.get("function", call) for call in message.get("tool_calls") or ())
    given = (function.get("arguments") for function in functions if isinstance(function, dict))
    return any(
        isinstance(one, str) and '"' in one and json.dumps(one, ensure_ascii=False) in text for one in given
    )


if __name__ == "__main__":
    serve(sys.stdin.buffer, sys.stdout.buffer)
