"""Conversations as text, by a chat template. Templates come with models, so they run in Jinja's sandbox."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from gpudrop.data.tokenizer import Conventions
from gpudrop.errors import InputError

Message = Mapping[str, Any]
Span = tuple[int, int]

# For a tokenizer that has no template of its own.
PLAIN = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_MOST_CHARACTERS = 2**25
_MARK = "\ufdd0here\ufdd1"  # between code points that Unicode keeps for a program's own use


class ChatTemplate:
    """It renders as in transformers, but has no `strftime_now`: the date must not change a run's tokens."""

    def __init__(self, conventions: Conventions) -> None:
        import jinja2.ext
        import jinja2.sandbox

        class Generation(jinja2.ext.Extension):
            """`{% generation %}` marks an answer, and renders as its body."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: Any) -> Any:
                next(parser.stream)
                return parser.parse_statements(("name:endgeneration",), drop_needle=True)

        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, Generation]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        names = {**conventions.specials, "raise_exception": _refuse, "tools": None, "documents": None}
        try:
            self._template = sandbox.from_string(conventions.template or PLAIN, globals=names)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"the chat template is not valid: {error}") from None

    def render(self, messages: Sequence[Message], *, for_answer: bool = False) -> str:
        """`for_answer` adds what comes before the assistant's next words."""
        parts, length = [], 0
        try:
            for part in self._template.generate(messages=messages, add_generation_prompt=for_answer):
                if (length := length + len(part)) > _MOST_CHARACTERS:
                    _refuse(f"it writes more than {_MOST_CHARACTERS:,} characters")
                parts.append(part)
        except Exception as error:  # a template is a program, and can fail as any can
            raise InputError(f"the chat template failed: {error}") from None
        return "".join(parts)

    def with_answers(self, messages: Sequence[Message], reach: int) -> tuple[str, list[Span]]:
        """The text, and where in it the assistant speaks, up to the first answer that lies past `reach`."""
        text, spans = self.render(messages), []
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                before = self.render(messages[:index], for_answer=True) if index else ""
                through = text if index == len(messages) - 1 else self.render(messages[: index + 1])
                if index and text.startswith(before) and text.startswith(through):
                    start, end = len(before), len(through)
                else:
                    start, end = self._place_of(index, messages, text)
                spans.append((start, len(text[:end].rstrip())))
                if end > reach:
                    break
        return text, spans

    def _place_of(self, index: int, messages: Sequence[Message], text: str) -> Span:
        """Where an answer lies in the `text`, found by putting a mark in its place.

        This is for a first message, as few templates can render none, and for templates that write a turn in one
        way when it is the last and in another when it is not.
        """
        marked = [*messages[:index], {**messages[index], "content": _MARK}, *messages[index + 1 :]]
        head, _, tail = self.render(marked).partition(_MARK)
        closing = self.render(marked[: index + 1]).partition(_MARK)[2]
        start = _shared(head, text)
        end = len(text) - _shared(tail[::-1], text[start:][::-1])
        return start, end + _shared(closing, text[end:])


def _shared(part: str, whole: str) -> int:
    """The length of the beginning that two texts have in common."""
    return bisect_left(range(1, len(part) + 1), True, key=lambda size: not whole.startswith(part[:size]))


def _refuse(message: str) -> NoReturn:
    raise InputError(message)
