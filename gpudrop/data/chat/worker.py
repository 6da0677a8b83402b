"""The process that runs a template. It is given a `Source` and then `Task`s, as pickles on its standard input."""

import json
import pickle
import re
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

from gpudrop.data.chat.answers import Answers, Marks, Rendering
from gpudrop.data.chat.messages import DONE, NEXT, Chat, Message, Rendered, Task, TemplateError, Written
from gpudrop.data.chat.sandbox import Sandbox, limited
from gpudrop.data.chat.turns import Turns, with_cuts

_SURROGATE = re.compile("[\ud800-\udfff]")


def serve(requests: BinaryIO, replies: BinaryIO) -> None:
    """It tells of each chat as it is done, so that if the process is ended the one to blame is known.

    The results come together, since the caller is busy meanwhile and a full pipe would stop the work.
    """
    sandbox = Sandbox(pickle.load(requests))
    while True:
        task: Task = pickle.load(requests)
        sizes = [len(str(chat)) for chat in task.chats]
        results: list[Written] | TemplateError = []
        try:
            with limited(sum(sizes)):
                results = list(_results(sandbox, task, sizes, replies))
        except TemplateError as error:
            results = error
        replies.write(DONE + pickle.dumps(results))
        replies.flush()


def _results(sandbox: Sandbox, task: Task, sizes: list[int], replies: BinaryIO) -> Iterator[Written]:
    turns = Turns(sandbox)
    for chat, size in zip(task.chats, sizes, strict=True):
        sandbox.allow(size)
        if task.reach is None:
            text = sandbox.render(turns.guarded(chat), for_answer=task.for_answer)
            if task.for_answer:
                text += sandbox.missing_header
            written = Written([Rendered(text)])
        else:
            accepted = _accepted(sandbox, turns.guarded_record(chat))
            written = Answers(sandbox, accepted, sandbox.render(accepted)).written(task.reach)
        yield written._replace(examples=[_finished(example, task.reach) for example in written.examples])
        replies.write(NEXT)
        replies.flush()


def _finished(guarded: Rendered, reach: int | None) -> Rendered:
    example = with_cuts(guarded)
    half = _SURROGATE.search(example.text)
    if half:  # a JSON escape can bring one into any field
        raise TemplateError(f"writes {half[0]!r}, which is not a character")
    return example._replace(text=example.text[:reach])


def _accepted(sandbox: Sandbox, chat: Chat) -> Chat:
    """Templates differ in how they want a turn of calls. This is the first form whose calls are written well."""
    if all(message.get("content") is not None and "tool_calls" not in message for message in chat.messages):
        return chat
    rendered = None
    for form in _forms(chat):
        marks = Marks(form)
        text = sandbox.attempt(marks.chat)
        if text is None:
            continue
        has_calls = all(part.kind != "calls" for part in marks.missing_from(Rendering.of(text)))
        if has_calls and not any(spelt in text for spelt in _in_python(form)):
            return form
        rendered = rendered or form
    return rendered or chat


def _forms(chat: Chat) -> Iterator[Chat]:
    """A call's arguments are an object or JSON text, and a content that says nothing is as given, empty or null."""
    for messages in (chat.messages, list(map(_with_arguments_as_text, chat.messages))):
        yield chat._replace(messages=messages)
        for nothing in ("", None):
            yield chat._replace(messages=[_saying(nothing, message) for message in messages])


def _saying(nothing: str | None, message: Message) -> Message:
    if message.get("content") or message["role"] != "assistant":
        return message
    return {**message, "content": nothing}


def _with_arguments_as_text(message: Message) -> Message:
    def spelt(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": spelt(call["function"])}
        if isinstance(call.get("arguments"), dict):
            return call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False, default=str)}
        return call

    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": list(map(spelt, message["tool_calls"]))}


def _in_python(chat: Chat) -> Iterator[str]:
    """The calls' arguments, as a template prints them if it takes them for text."""
    for message in chat.messages:
        for call in message.get("tool_calls") or ():
            function = call.get("function", call)
            arguments = isinstance(function, dict) and function.get("arguments")
            if arguments and isinstance(arguments, dict):
                yield str(arguments)


if __name__ == "__main__":
    serve(sys.stdin.buffer, sys.stdout.buffer)
