"""What a record holds, in any layout: a text, a prompt and its completion, or a chat."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.data.jsonl import MOST_CHARACTERS, is_too_deep
from gpudrop.data.layouts import Form, Layout, missing
from gpudrop.data.templates.chats import REASONING, Chat, Message
from gpudrop.data.tokenizer import check_characters

MOST_MESSAGES = 1024
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"
)
_SWITCHES = (
    "weight",
    "train",
    "training",
    "loss",
)  # 0 or false in any of these keeps a message from being learned
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}


class Completion(NamedTuple):
    prompt: str
    completion: str

    def as_chat(self) -> Chat:
        return Chat([_said("user", self.prompt), _said("assistant", self.completion)], answers=(1,))


Content = str | Completion | Chat


def content(record: object, layout: Layout) -> Content:
    fields = as_object(record, "a record")
    if layout.form == Form.DOCUMENTS:
        return _text(fields, *layout.needed)
    beside = {name: fields[spelt] for name, spelt in layout.optional.items() if fields.get(spelt)}
    if layout.form == Form.CHATS:
        return _chat([], _list(fields, *layout.needed), beside)
    prompt, answer = layout.needed
    if isinstance(fields.get(prompt), list) or all(
        _holds_messages(fields.get(name)) for name in layout.needed
    ):
        is_text = isinstance(fields.get(answer), str) and not _holds_messages(fields[answer])
        turns = [_said("assistant", _text(fields, answer))] if is_text else _list(fields, answer)
        return _chat(_list(fields, prompt), turns, beside)
    pair = Completion(_text(fields, prompt), _text(fields, answer))
    if layout.form != Form.INSTRUCTIONS:
        return pair
    parts = [_text(beside, name) if name in beside else "" for name in ("instruction", "input", "context")]
    asked = _said("user", "\n\n".join(filter(str.strip, [parts[0], pair.prompt, *parts[1:]])))
    return _chat([], [*_history(beside), asked, _said("assistant", pair.completion)], beside)


def as_object(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be an object with named fields, not {_kind(value)}")
    return value


def _chat(prompt: list[Any], turns: list[Any], beside: Mapping[str, Any]) -> Chat:
    """No message of the `prompt` is learned."""
    if (count := len(prompt) + len(turns)) > MOST_MESSAGES:
        raise InputError(f"the record has {count:,} messages, and the most is {MOST_MESSAGES:,}")
    messages = [_message(message, number) for number, message in enumerate([*prompt, *turns], 1)]
    system = [_said("system", _text(beside, name)) for name in ("system", "system_prompt") if name in beside]
    if all(message["role"] != "system" for message in messages[:1]):
        messages = [*system[:1], *messages]
    answers = [n for n in range(len(messages) - len(turns), len(messages)) if _is_learned(messages[n])]

    notes = []
    if any(messages[n].get("weight", 1) not in (1, "1") for n in answers):
        notes.append("have a weight that is neither 0 nor 1, which counts as 1")
    tools = _unpacked(beside.get("tools", []))
    tools = list(map(_unpacked, tools)) if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        notes.append("have `tools` that are not a list of objects, and are left out")
        tools = []
    return Chat(messages, tools or None, tuple(answers), tuple(notes))


def _holds_messages(cell: object) -> bool:
    listed = _unpacked(cell)
    return isinstance(listed, list) and any(isinstance(one, dict) and "role" in one for one in listed)


def _is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and all(message.get(name) not in (0, "0") for name in _SWITCHES)


def _message(message: object, number: int) -> Message:
    """In the form that templates take. A field that is null is left out, as in transformers."""
    try:
        given = as_object(_unpacked(message), "it")
        given = _from_sharegpt(given) if "from" in given and "role" not in given else given
        fields = {name: value for name, value in given.items() if value is not None}
        # A role that is misspelt would keep an answer from being learned, and nobody would know.
        role = _text(given, "role")[:40].strip().lower()
        fields["role"] = checks.one_of("the role", "tool" if role == "function" else role, _ROLES)
        if calls := _calls(fields):
            fields["tool_calls"] = calls
        if reasons := [fields[name] for name in REASONING if isinstance(fields.get(name), str)]:
            fields = fields | {
                "reasoning_content": reasons[0],
                "thinking": fields.get("thinking", reasons[0]),
            }
        if isinstance(parts := fields.get("content"), list):
            fields["content"] = "".join(_text(as_object(part, "a part"), "text") for part in parts)
        elif "content" in fields or not (calls or reasons):
            _text(given, "content")
        return fields
    except InputError as error:
        raise InputError(f"in message {number}, {error}") from None


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    speaker, value = _text(turn, "from").strip().lower(), _text(turn, "value")
    rest = {name: one for name, one in turn.items() if name not in ("from", "value")}
    said = {"function_call" if speaker == "function_call" else "content": value}
    return rest | said | {"role": _SHAREGPT_ROLES.get(speaker, speaker)}


def _calls(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """`function_call` is the older way to make one."""
    if message.get("tool_calls"):
        return [as_object(_unpacked(call), "a call") for call in _list(message, "tool_calls")]
    called = _unpacked(message.get("function_call") or [])
    functions = called if isinstance(called, list) else [called]
    return [{"type": "function", "function": as_object(one, "a call")} for one in functions]


def _history(beside: Mapping[str, Any]) -> Iterator[Message]:
    for pair in _list(beside, "history") if "history" in beside else ():
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError("the field 'history' must be a list of pairs, each a question and its answer")
        yield from map(_said, ("user", "assistant"), pair)


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def _unpacked(value: object) -> object:
    """A table's cell, or a column of mixed shapes, holds a list or an object as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return value if is_too_deep(parsed := json.loads(value)) else parsed
    return value


def _text(fields: Mapping[str, Any], name: str) -> str:
    text = _of_kind(str, name, _field(fields, name))
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"the field {name!r} is longer than {MOST_CHARACTERS:,} characters; split it")
    return check_characters(text)


def _list(fields: Mapping[str, Any], name: str) -> list[Any]:
    return list(_of_kind(list, name, _unpacked(_field(fields, name))))


def _field(fields: Mapping[str, Any], name: str) -> object:
    if name not in fields:
        raise missing(name, fields)
    return fields[name]


def _of_kind(kind: type, name: str, value: object) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"the field {name!r} must be {_KINDS[kind]}, not {_kind(value)}")
    return value


def _kind(value: object) -> str:
    return "a number" if type(value) in (int, float) else _KINDS.get(type(value), type(value).__name__)
