"""A chat's messages, from any of the usual spellings to the one form that templates take.

In that form `content` is text, reasoning has a field of its own, and each call is a `function` whose `arguments` are
an object.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.data.chat.messages import REASONING, Message
from gpudrop.data.read.formats import MOST_CHARACTERS, is_too_deep
from gpudrop.data.read.text import check_characters

SYSTEMS = ("system", "system_prompt", "system_message")
MEDIA = ("images", "audio", "video")
# The names of fields and the types of parts, by what `--ignore` calls each kind of them.
_SPELLINGS = {
    "text": ("text", "input_text", "output_text", "refusal"),
    "system": SYSTEMS,
    "tools": ("tools", "functions"),
    "calls": ("tool_calls", "tool_call", "tool_use", "function_call"),
    "results": ("tool_result",),
    "reasoning": (*REASONING, "redacted_thinking"),
    "images": ("images", "image", "image_url", "input_image"),
    "audio": ("audio", "audios", "audio_url", "input_audio"),
    "video": ("video", "videos", "video_url"),
}
KINDS = {name: kind for kind, names in _SPELLINGS.items() for name in names}
# 0 or false in any of these keeps a message from being learned.
SWITCHES = ("weight", "loss_weight", "train", "training", "loss")

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_ROLES_OF = {"system": ("system", "developer"), "calls": ("tool", "ipython")}
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"
)
_TYPES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}
_TYPES |= dict.fromkeys((int, float), "a number")


def said(role: str, content: object) -> dict[str, Any]:
    return {"role": role, "content": content}


def is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or ("from" in value and "value" in value))


def is_answer(message: object) -> bool:
    """Of a message that has not been read yet."""
    message = unpacked(message)
    if not isinstance(message, dict):
        return False
    speaker = str(message.get("role") or message.get("from")).strip().lower()
    return _SHAREGPT_ROLES.get(speaker, speaker) == "assistant"


def has_parts(content: object) -> bool:
    """Any other list or object is data, and is written as JSON."""
    if not isinstance(content, list):
        content = [content]
    return any(isinstance(one, dict) and _type_of(one) in KINDS for one in content)


def is_ignored(name: str, ignore: Collection[str]) -> bool:
    return name in ignore or KINDS.get(name) in ignore


def read_messages(given: list[Any], ignore: Collection[str], first: int = 1) -> list[Message]:
    """They are numbered from `first` in a refusal."""
    messages: list[Message] = []
    for number, message in enumerate(given, first):
        try:
            messages += _read(message, ignore)
        except InputError as error:
            raise InputError(f"in message {number}, {error}") from None
    if ignore:
        return _without(messages, ignore)
    return messages


def read_tools(value: object) -> list[dict[str, Any]] | None:
    """None if they are not objects. Anthropic's become functions, as its calls do."""
    tools = []
    for tool in map(unpacked, one_or_more(value)):
        if not isinstance(tool, dict):
            return None
        if "input_schema" in tool:
            function = {name: tool[name] for name in ("name", "description") if name in tool}
            tool = {"type": "function", "function": function | {"parameters": tool["input_schema"]}}
        tools.append(tool)
    return tools


def _read(message: object, ignore: Collection[str]) -> list[Message]:
    """One message, after any results of tools that are among its parts. A field that is null is left out."""
    given = as_object(unpacked(message), "it")
    if "from" in given and "role" not in given:
        given = _from_sharegpt(given)
    if len(given) == 2 and given.get("role") in _ROLES and isinstance(given.get("content"), str):
        as_text(given["content"], "content")
        return [given]  # as nearly all are

    fields = {name: value for name, value in given.items() if value is not None}
    # A role that is misspelt would keep an answer from being learned, and nobody would know.
    role = as_text(_field(fields, "role"), "role")[:40].strip().lower()
    if role == "function":
        role = "tool"
    fields["role"] = checks.one_of("the role", role, _ROLES)
    if role == "assistant" and fields.keys() <= {"role", *SWITCHES}:
        fields["content"] = ""

    parts = _Parts(ignore)
    if "content" in fields:
        fields["content"] = parts.words(fields["content"])
    calls = [*_calls(fields), *parts.calls]
    if calls:
        fields["tool_calls"] = calls
    reasons = [fields[name] for name in REASONING if isinstance(fields.get(name), str)]
    if reasons or parts.reasons:
        reasoning = next(filter(None, reasons), "\n\n".join(parts.reasons))
        fields["reasoning_content"] = as_text(reasoning, "reasoning")
        fields["thinking"] = fields.get("thinking") or reasoning
    elif not calls:
        _field(fields, "content")
    if parts.results and not (fields["content"] or calls):
        return parts.results
    return [*parts.results, fields]


class _Parts:
    """What a message's content holds besides its words."""

    def __init__(self, ignore: Collection[str]) -> None:
        self._ignore = ignore
        self.reasons: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.results: list[Message] = []

    def words(self, content: object) -> str:
        if content is None or content == []:
            return ""
        if not has_parts(content):
            return as_text(content, "content")
        return "".join(map(self._take, one_or_more(content)))

    def _take(self, given: object) -> str:
        if isinstance(given, str):
            return as_text(given, "content")
        part = as_object(given, "a part")
        name = _type_of(part)
        kind = KINDS.get(name)
        if kind == "text":
            return self.words(_held(part, "text", "value", "content", name))
        if kind == "results":
            result = said("tool", self.words(part.get("content")))
            if "tool_use_id" in part:
                result["tool_call_id"] = part["tool_use_id"]
            self.results.append(result)
        elif kind == "calls":
            self.calls.append(_call(part.get("value") or part))
        elif is_ignored(name, self._ignore) or name == "redacted_thinking":
            pass
        elif kind == "reasoning":
            self.reasons.append(self.words(_held(part, "text", "value", "content", name)))
        elif kind in MEDIA:
            raise InputError(unreadable(f"a part of the type {name!r}", name))
        else:
            raise InputError(
                f"a part has the type {name[:40]!r}, which gpudrop does not know; "
                f"to leave such parts out, give --ignore {name[:40]}"
            )
        return ""


def unreadable(what: str, name: str) -> str:
    kind = KINDS[name]
    return f"{what} holds {kind}, and the model takes only text; to learn the rest, give --ignore {kind}"


def _type_of(part: Mapping[str, Any]) -> str:
    if part.get("type") is None and part.keys() - {"type"} == {"text"}:
        return "text"
    return str(part.get("type")).lower()


def _held(part: Mapping[str, Any], *names: str) -> object:
    for name in names:
        if part.get(name) is not None:
            return part[name]
    raise missing(names[0], part)


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    speaker = as_text(turn["from"], "from").strip().lower()
    message = {name: one for name, one in turn.items() if name not in ("from", "value")}
    message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if speaker == "function_call":
        message["function_call"] = _field(turn, "value")
    elif "value" in turn:
        message["content"] = turn["value"]
    return message


def _calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    """They are taken out of the message. `function_call` is the older way to make one."""
    calls, older = message.pop("tool_calls", None), message.pop("function_call", None)
    if calls:
        return list(map(_call, as_list(calls, "tool_calls")))
    return list(map(_call, one_or_more(older or [])))


def _call(given: object) -> dict[str, Any]:
    call = as_object(unpacked(given), "a call")
    if "function" in call:
        function = dict(as_object(unpacked(call["function"]), "a call's function"))
    else:
        function = {name: value for name, value in call.items() if name not in ("id", "type", "input")}
        if "input" in call:
            function["arguments"] = call["input"]
        call = {name: call[name] for name in ("id",) if name in call} | {"type": "function"}
    arguments = unpacked(function.get("arguments") or {})
    if isinstance(arguments, dict):
        function["arguments"] = arguments
    return call | {"function": function}


def _without(messages: list[Message], ignore: Collection[str]) -> list[Message]:
    """An answer that only called goes whole. Words on either side of a call become one answer."""
    roles = [role for kind, some in _ROLES_OF.items() if kind in ignore for role in some]
    kept: list[Message] = []
    called = False
    for message in messages:
        if message["role"] in roles:
            continue
        rest = {name: value for name, value in message.items() if not is_ignored(name, ignore)}
        rest |= {name: message[name] for name in ("role", "content") if name in message}
        if message["role"] == "assistant":
            if "reasoning" in ignore and "</think>" in rest.get("content", ""):
                rest["content"] = rest["content"].rpartition("</think>")[2].lstrip()
            if called and kept and kept[-1]["role"] == "assistant":
                earlier = kept.pop()
                words = filter(None, (earlier.get("content"), rest.get("content")))
                rest = {**earlier, **rest, "content": "\n\n".join(words)}
        called = "tool_calls" in message and "tool_calls" not in rest
        if not rest.get("tool_calls"):
            rest.setdefault("content", "")
        if not (called and is_empty(rest)):
            kept.append(rest)
    return kept


def is_empty(message: Message) -> bool:
    words = message.get("content", "")
    return (not words or words.isspace()) and not (
        message.get("tool_calls") or message.get("reasoning_content")
    )


def as_text(value: object, name: str) -> str:
    """A number, a list or an object is written as JSON, and a date or a decimal as Python prints it."""
    if isinstance(value, str):
        text = value
    elif isinstance(value, bytes):
        raise InputError(f"the field {name!r} holds bytes, and not text")
    elif isinstance(value, dict | list | int | float):
        text = json.dumps(value, ensure_ascii=False, default=str)
    else:
        text = str(value)
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"the field {name!r} is longer than {MOST_CHARACTERS:,} characters; split it")
    return check_characters(text)


def as_object(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be an object with named fields, not {type_name(value)}")
    return value


def as_list(value: object, name: str) -> list[Any]:
    value = unpacked(value)
    if not isinstance(value, list):
        raise InputError(f"the field {name!r} must be a list, not {type_name(value)}")
    return value


def one_or_more(value: object) -> list[Any]:
    value = unpacked(value)
    if isinstance(value, list):
        return value
    return [value]


def unpacked(value: object) -> object:
    """A table's cell, or a column of mixed shapes, holds a list or an object as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            if not is_too_deep(parsed):
                return parsed
    return value


def type_name(value: object) -> str:
    return _TYPES.get(type(value), type(value).__name__)


def missing(name: str, names: Collection[str]) -> InputError:
    return InputError(f"the field {name!r} is missing ({listed(names)})")


def listed(names: Collection[str]) -> str:
    return f"it has {', '.join(repr(name[:40]) for name in list(names)[:12]) or 'no fields'}"


def _field(fields: Mapping[str, Any], name: str) -> object:
    if name not in fields:
        raise missing(name, fields)
    return fields[name]
