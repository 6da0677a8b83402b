"""Which fields of a file's records hold what. Its first record settles that for all."""

from collections.abc import Collection
from enum import StrEnum
from typing import NamedTuple

from gpudrop.base.errors import InputError

# The usual names of each part, in the order in which they are looked for.
_CHATS = ("messages", "conversations", "conversation")
_INSTRUCTIONS = ("instruction", "question", "query", "problem")
_PROMPTS = ("prompt", *_INSTRUCTIONS, "input")
_ANSWERS = ("completion", "output", "response", "answer", "solution")
_BESIDE_A_CHAT = ("tools",)
_BESIDE_AN_INSTRUCTION = ("system", "system_prompt", "history", "input", "context", "tools")
_USUAL = {"text", *_CHATS, *_PROMPTS, *_ANSWERS, *_BESIDE_AN_INSTRUCTION}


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

    def may_use(self, name: str) -> bool:
        return _folded(name) in _USUAL or _folded(name) in (_folded(one) for one in self if one)


class Layout(NamedTuple):
    """Every record has the `needed` fields. `optional` gives this file's spelling of each that it may have besides."""

    form: Form
    needed: tuple[str, ...] = ()
    optional: dict[str, str] = {}  # noqa: RUF012

    @property
    def fields(self) -> tuple[str, ...]:
        return (*self.needed, *self.optional.values())

    def __str__(self) -> str:
        return f"{self.form} in {' and '.join(map(repr, self.needed))}" if self.needed else str(self.form)


def layout_of(names: Collection[str], asked: Fields) -> Layout:
    """A name may have capitals, and spaces round it."""
    spelt = {_folded(name): name for name in names} | {name: name for name in names}

    def find(usual: Collection[str], named: str | None = None) -> str | None:
        if named is None:
            return next((spelt[name] for name in usual if name in spelt), None)
        if (found := spelt.get(named) or spelt.get(_folded(named))) is None:
            raise missing(named, names)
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
        beside = _BESIDE_AN_INSTRUCTION + ("instruction",) * (_folded(prompt) == "input")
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
        fix = (
            f"give --prompt-field {first!r} --completion-field {rest[0]!r}" if rest else "take that field out"
        )
        return f"is read by its field 'text', all of which is learned; to learn only the answers, {fix}"
    meant, fix = _MAY_BE_MEANT.get(layout.form, ((), ""))
    unused = next((name for name in others if _folded(name) in meant), None)
    return unused and f"is read as {layout}, and its field {unused!r} is not used; {fix}"


def missing(name: str, names: Collection[str]) -> InputError:
    return InputError(f"the field {name!r} is missing ({_listed(names)})")


def _listed(names: Collection[str]) -> str:
    return f"it has {', '.join(repr(name[:40]) for name in list(names)[:12]) or 'no fields'}"


def _unknown(names: Collection[str], prompt: str | None, answer: str | None) -> InputError:
    if prompt or answer:
        part = "completion" if prompt else "prompt"
        return InputError(
            f"{missing(part, names)}; name it with --{part}-field, or a field of plain text with --text-field"
        )
    return InputError(
        f"the record has no 'text', 'prompt' and 'completion', or 'messages' ({_listed(names)}); name its fields "
        "with --prompt-field and --completion-field, or one of plain text with --text-field"
    )


def _folded(name: str) -> str:
    return name.strip().lower()
