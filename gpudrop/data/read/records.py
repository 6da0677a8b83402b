"""What a record holds: a text, a prompt and its completion, or a chat.

`layout_of` tells from the names of a record's fields which of them hold what, and `content` reads a record by that.
A file's first record settles the layout for all.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.data.chat.messages import REASONING, Chat, Message
from gpudrop.data.read.formats import MOST_CHARACTERS, is_too_deep
from gpudrop.data.read.text import check_characters

# The usual names of each part, in the order in which they are looked for.
_CHATS = ("messages", "conversations", "conversation")
_INSTRUCTIONS = ("instruction", "question", "query", "problem")
_PROMPTS = ("prompt", *_INSTRUCTIONS, "input")
_ANSWERS = ("completion", "output", "response", "answer", "solution")
_BESIDE_A_CHAT = ("tools",)
_BESIDE_AN_INSTRUCTION = ("system", "system_prompt", "history", "input", "context", "tools")
_USUAL = {"text", *_CHATS, *_PROMPTS, *_ANSWERS, *_BESIDE_AN_INSTRUCTION}

MOST_MESSAGES = 1024
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"
)
# 0 or false in any of these keeps a message from being learned.
_SWITCHES = ("weight", "train", "training", "loss")
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}
_KINDS |= dict.fromkeys((int, float), "a number")


class Form(StrEnum):
    """What a file holds. All but the first two are records."""

    TEXT = "text"
    TOKENS = "tokens"
    DOCUMENTS = "documents"
    COMPLETIONS = "completions"  # the answer goes straight on from its prompt
    INSTRUCTIONS = "instructions"  # the prompt is a user's turn
    PAIRS = "pairs"  # instructions if the tokenizer has a chat template, and else completions
    CHATS = "chats"


_MAY_BE_MEANT = {
    Form.INSTRUCTIONS: ((*_PROMPTS, *_ANSWERS), "choose with --prompt-field and --completion-field"),
    Form.CHATS: (("system",), "make it the first message"),
}


class Fields(NamedTuple):
    """Those that a person names."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    ignore: tuple[str, ...] = ()

    @property
    def named(self) -> dict[str, str]:
        parts = {"text": self.text, "prompt": self.prompt, "completion": self.completion}
        return {part: name for part, name in parts.items() if name}

    def may_use(self, name: str) -> bool:
        return _folded(name) in _USUAL or _folded(name) in map(_folded, self.named.values())


class Layout(NamedTuple):
    """Every record has the `needed` fields. `optional` gives this file's spelling of each that it may have besides."""

    form: Form
    needed: tuple[str, ...] = ()
    optional: dict[str, str] = {}  # noqa: RUF012
    ignore: tuple[str, ...] = ()

    @property
    def fields(self) -> tuple[str, ...]:
        return (*self.needed, *self.optional.values())

    def __str__(self) -> str:
        return f"{self.form} in {' and '.join(map(repr, self.needed))}" if self.needed else str(self.form)


class Completion(NamedTuple):
    prompt: str
    completion: str

    def as_chat(self) -> Chat:
        return Chat([_said("user", self.prompt), _said("assistant", self.completion)], answers=(1,))


Content = str | Completion | Chat


def layout_of(names: Collection[str], asked: Fields) -> Layout:
    """A name may have capitals, and spaces round it."""
    spelt = {_folded(name): name for name in names} | {name: name for name in names}

    def find(usual: Collection[str], named: str | None = None) -> str | None:
        if named is None:
            return next((spelt[name] for name in usual if name in spelt), None)
        found = spelt.get(named) or spelt.get(_folded(named))
        if found is None:
            raise _missing(named, names)
        return found

    def layout(form: Form, *needed: str, beside: Collection[str] = ()) -> Layout:
        optional = {name: spelt.get(name, name) for name in beside}
        return Layout(form, needed, {name: one for name, one in optional.items() if one not in needed})

    text, chat = find(["text"], asked.text), find(_CHATS)
    prompt, answer = find(_PROMPTS, asked.prompt), find(_ANSWERS, asked.completion)
    if not (asked.prompt or asked.completion):
        # Sets of chats and of completions often have a `text` as well. It wins over the other layouts.
        if text and (asked.text or ("messages" not in spelt and "completion" not in spelt)):
            return layout(Form.DOCUMENTS, text)
        if chat and _folded(chat) == "messages":
            return layout(Form.CHATS, chat, beside=_BESIDE_A_CHAT)
        if chat and "completion" not in spelt:
            return layout(Form.CHATS, chat, beside=("system", *_BESIDE_A_CHAT))
    if prompt is None or answer is None:
        raise _unknown(names, prompt, answer)
    if (_folded(prompt), _folded(answer)) == ("prompt", "completion"):
        return layout(Form.COMPLETIONS, prompt, answer, beside=_BESIDE_A_CHAT)
    if _folded(prompt) in _INSTRUCTIONS or (_folded(prompt) in _PROMPTS and _folded(answer) in _ANSWERS):
        # An Alpaca set whose first record has only an `input` has instructions further on.
        beside = list(_BESIDE_AN_INSTRUCTION)
        if _folded(prompt) == "input":
            beside.append("instruction")
        return layout(Form.INSTRUCTIONS, prompt, answer, beside=beside)
    return layout(Form.PAIRS, prompt, answer)


def has_layout(names: Collection[str], asked: Fields) -> bool:
    try:
        layout_of(names, asked)
    except InputError:
        return False
    return True


def passed_over(names: Collection[str], layout: Layout) -> str | None:
    """A hint, if a layout that was found unasked leaves out a field that may have been meant."""
    others = [name for name in names if name not in layout.fields]
    if layout.form == Form.DOCUMENTS and has_layout(others, Fields()):
        first, *rest = layout_of(others, Fields()).needed
        fix = "take that field out"
        if rest:
            fix = f"give --prompt-field {first!r} --completion-field {rest[0]!r}"
        return f"is read by its field 'text', all of which is learned; to learn only the answers, {fix}"
    meant, fix = _MAY_BE_MEANT.get(layout.form, ((), ""))
    for name in others:
        if _folded(name) in meant:
            return f"is read as {layout}, and its field {name!r} is not used; {fix}"
    return None


def _unknown(names: Collection[str], prompt: str | None, answer: str | None) -> InputError:
    if prompt or answer:
        part = "completion" if prompt else "prompt"
        return InputError(
            f"{_missing(part, names)}; name it with --{part}-field, or a field of plain text with --text-field"
        )
    return InputError(
        f"the record has no 'text', 'prompt' and 'completion', or 'messages' ({_listed(names)}); name its fields "
        "with --prompt-field and --completion-field, or one of plain text with --text-field"
    )


def _missing(name: str, names: Collection[str]) -> InputError:
    return InputError(f"the field {name!r} is missing ({_listed(names)})")


def _listed(names: Collection[str]) -> str:
    return f"it has {', '.join(repr(name[:40]) for name in list(names)[:12]) or 'no fields'}"


def _folded(name: str) -> str:
    return name.strip().lower()


def content(record: object, layout: Layout) -> Content:
    """An `InputError` says what is wrong with the record, and the caller adds where it is."""
    fields = as_object(record, "a record")
    fields = {name: value for name, value in fields.items() if _folded(name) not in layout.ignore}
    found = _content(fields, layout)
    if not isinstance(found, Chat):
        return found
    options = _unpacked(fields.get("chat_template_kwargs"))
    if options:
        found = found._replace(options=as_object(options, "chat_template_kwargs"))
    if layout.ignore:
        return _without(found, layout.ignore)
    return found


def _without(chat: Chat, ignore: Collection[str]) -> Chat:
    roles, names = set(), set()
    if "system" in ignore:
        roles |= {"system", "developer"}
    if "calls" in ignore:
        roles |= {"tool", "ipython"}
        names |= {"tool_calls", "function_call"}
    if "reasoning" in ignore:
        names |= set(REASONING)
    messages: list[Message] = []
    answers = []
    for number, message in enumerate(chat.messages):
        kept = {name: value for name, value in message.items() if name not in names}
        if message["role"] in roles or not (kept == message or kept.get("content") or kept.get("tool_calls")):
            continue
        if number in chat.answers:
            answers.append(len(messages))
        messages.append(kept)
    return chat._replace(messages=messages, answers=tuple(answers))


def _content(fields: dict[str, Any], layout: Layout) -> Content:
    if layout.form == Form.DOCUMENTS:
        return _text(fields, *layout.needed)
    beside = {name: fields[spelt] for name, spelt in layout.optional.items() if fields.get(spelt)}
    if layout.form == Form.CHATS:
        return _chat([], _list(fields, *layout.needed), beside)
    prompt, answer = layout.needed
    both_are_messages = _holds_messages(fields.get(prompt)) and _holds_messages(fields.get(answer))
    if isinstance(fields.get(prompt), list) or both_are_messages:
        if isinstance(fields.get(answer), str) and not _holds_messages(fields[answer]):
            turns = [_said("assistant", _text(fields, answer))]
        else:
            turns = _list(fields, answer)
        return _chat(_list(fields, prompt), turns, beside)
    pair = Completion(_text(fields, prompt), _text(fields, answer))
    if layout.form != Form.INSTRUCTIONS:
        return pair
    given = {name: _text(beside, name) for name in ("instruction", "input", "context") if name in beside}
    parts = [given.pop("instruction", ""), pair.prompt, *given.values()]
    asked = _said("user", "\n\n".join(filter(str.strip, parts)))
    return _chat([], [*_history(beside), asked, _said("assistant", pair.completion)], beside)


def as_object(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be an object with named fields, not {_kind(value)}")
    return value


def _chat(prompt: list[Any], turns: list[Any], beside: Mapping[str, Any]) -> Chat:
    """No message of the `prompt` is learned."""
    count = len(prompt) + len(turns)
    if count > MOST_MESSAGES:
        raise InputError(f"the record has {count:,} messages, and the most is {MOST_MESSAGES:,}")
    messages = [_message(message, number) for number, message in enumerate([*prompt, *turns], 1)]
    system = [_said("system", _text(beside, name)) for name in ("system", "system_prompt") if name in beside]
    if all(message["role"] != "system" for message in messages[:1]):
        messages = [*system[:1], *messages]
    answers = [n for n in range(len(messages) - len(turns), len(messages)) if _is_learned(messages[n])]

    notes = []
    if any(messages[n].get("weight", 1) not in (1, "1") for n in answers):
        notes.append("have a weight that is neither 0 nor 1, which counts as 1")
    tools = list(map(_unpacked, _one_or_more(beside.get("tools", []))))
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
        if "from" in given and "role" not in given:
            given = _from_sharegpt(given)
        fields = {name: value for name, value in given.items() if value is not None}
        # A role that is misspelt would keep an answer from being learned, and nobody would know.
        role = _text(given, "role")[:40].strip().lower()
        if role == "function":
            role = "tool"
        fields["role"] = checks.one_of("the role", role, _ROLES)
        calls = _calls(fields)
        if calls:
            fields["tool_calls"] = calls
        reasons = [fields[name] for name in REASONING if isinstance(fields.get(name), str)]
        if reasons:
            fields["reasoning_content"] = reasons[0]
            fields.setdefault("thinking", reasons[0])
        if isinstance(fields.get("content"), list):
            fields["content"] = "".join(_text(as_object(one, "a part"), "text") for one in fields["content"])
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
    functions = _one_or_more(message.get("function_call") or [])
    return [{"type": "function", "function": as_object(one, "a call")} for one in functions]


def _history(beside: Mapping[str, Any]) -> Iterator[Message]:
    if "history" not in beside:
        return
    for pair in _list(beside, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError("the field 'history' must be a list of pairs, each a question and its answer")
        yield from map(_said, ("user", "assistant"), pair)


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def _unpacked(value: object) -> object:
    """A table's cell, or a column of mixed shapes, holds a list or an object as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            if not is_too_deep(parsed):
                return parsed
    return value


def _one_or_more(value: object) -> list[Any]:
    value = _unpacked(value)
    if isinstance(value, list):
        return value
    return [value]


def _text(fields: Mapping[str, Any], name: str) -> str:
    text = _of_kind(str, name, _field(fields, name))
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"the field {name!r} is longer than {MOST_CHARACTERS:,} characters; split it")
    return check_characters(text)


def _list(fields: Mapping[str, Any], name: str) -> list[Any]:
    return list(_of_kind(list, name, _unpacked(_field(fields, name))))


def _field(fields: Mapping[str, Any], name: str) -> object:
    if name not in fields:
        raise _missing(name, fields)
    return fields[name]


def _of_kind(kind: type, name: str, value: object) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"the field {name!r} must be {_KINDS[kind]}, not {_kind(value)}")
    return value


def _kind(value: object) -> str:
    return _KINDS.get(type(value), type(value).__name__)
