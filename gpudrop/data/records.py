"""What a record of JSON or Parquet holds: a text, a prompt and its completion, or a conversation."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from gpudrop import checks
from gpudrop.data.chat import Message
from gpudrop.data.jsonl import MOST_CHARACTERS
from gpudrop.data.tokenizer import check_characters
from gpudrop.errors import InputError

MOST_MESSAGES = 1024
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}


class Form(StrEnum):
    """What a file holds. The last three are records."""

    TEXT = "text"
    TOKENS = "tokens"
    DOCUMENTS = "documents"
    COMPLETIONS = "completions"
    CHATS = "chats"


# In the order in which they are looked for, since a set of chats often has a `prompt` or a `text` as well.
FIELDS = {
    "messages": Form.CHATS,
    "completion": Form.COMPLETIONS,
    "text": Form.DOCUMENTS,
    "prompt": Form.COMPLETIONS,
}


class Completion(NamedTuple):
    prompt: str
    completion: str


Content = str | Completion | list[Message]


def form_of(record: object, text_field: str | None) -> Form:
    """A file's first record settles it for all."""
    fields = _object(record, "a record")
    forms = [Form.DOCUMENTS] if text_field else [form for name, form in FIELDS.items() if name in fields]
    if not forms:
        raise InputError(
            f"the record has no 'text', 'prompt' and 'completion', or 'messages' ({_listed(fields)}); "
            "give it those fields, or name one that holds text with --text-field"
        )
    return forms[0]


def content(record: object, form: Form, text_field: str | None) -> Content:
    fields = _object(record, "a record")
    if form == Form.DOCUMENTS:
        return _text(fields, text_field or "text")
    if form == Form.COMPLETIONS:
        return Completion(_text(fields, "prompt"), _text(fields, "completion"))
    messages = _field(fields, "messages", list)
    if len(messages) > MOST_MESSAGES:
        raise InputError(f"the record has {len(messages):,} messages, and the most is {MOST_MESSAGES:,}")
    return [_message(message, number) for number, message in enumerate(messages, 1)]


def _message(message: object, number: int) -> Message:
    try:
        given = dict(_object(message, "it"))
        if isinstance(parts := given.get("content"), list):
            given["content"] = "".join(_text(_object(part, "a part"), "text") for part in parts)
        # A role that is misspelt would keep an answer from being learned, and nobody would know.
        role = checks.one_of("the role", _text(given, "role")[:40].strip().lower(), _ROLES)
        fields = {name: value for name, value in given.items() if value is not None}  # as Parquet fills gaps
        return fields | {"role": role, "content": _text(given, "content")}
    except InputError as error:
        raise InputError(f"in message {number}, {error}") from None


def _text(fields: Mapping[str, Any], name: str) -> str:
    text = _field(fields, name, str)
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"the field {name!r} is longer than {MOST_CHARACTERS:,} characters; split it")
    return check_characters(text)


def _field(fields: Mapping[str, Any], name: str, kind: type) -> Any:
    if name not in fields:
        raise InputError(f"the field {name!r} is missing ({_listed(fields)})")
    if not isinstance(fields[name], kind):
        raise InputError(f"the field {name!r} must be {_KINDS[kind]}, not {_kind(fields[name])}")
    return fields[name]


def _object(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be an object with named fields, not {_kind(value)}")
    return value


def _kind(value: object) -> str:
    return "a number" if type(value) in (int, float) else _KINDS.get(type(value), type(value).__name__)


def _listed(fields: Mapping[str, Any]) -> str:
    return f"it has {', '.join(repr(name[:40]) for name in list(fields)[:12]) or 'no fields'}"
