"""What goes to a template's process, and what comes back."""

import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Message = Mapping[str, Any]
Span = tuple[int, int]

# Its names, of which the first that is there counts.
REASONING = ("reasoning_content", "thinking", "reasoning")
DEFAULT, TOOL_USE = "default", "tool_use"  # the names of templates that transformers chooses between
NEXT, DONE = b".", b"!"  # the process has done a chat; its results follow

if sys.platform == "win32":
    OUT_OF_TIME = 1  # the status of a process that the clock ended
else:
    OUT_OF_TIME = -signal.SIGPROF


class Chat(NamedTuple):
    """`answers` are the indices of the messages to learn. Each of the `notes` follows "3 records" in a warning."""

    messages: list[Message]
    tools: list[Any] | None = None
    answers: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    options: dict[str, Any] | None = None  # a record's `chat_template_kwargs`


class Rendered(NamedTuple):
    """An example or a prompt as text, where in it the `answers` lie, and the `cuts` that no token may span."""

    text: str
    answers: Sequence[Span] = ()
    cuts: Sequence[int] = ()


class Part(NamedTuple):
    """A `kind` of thing in a chat, by its name for `--ignore`, and the index of its message, or None for a tool."""

    kind: str
    message: int | None


class Written(NamedTuple):
    """What a template makes of a record, and the parts of it that are `dropped`."""

    examples: list[Rendered]
    notes: tuple[str, ...] = ()
    dropped: tuple[Part, ...] = ()


class Source(NamedTuple):
    """The templates by name, what they are `given`, and the texts of the tokens that end an answer or were added."""

    templates: dict[str, str]
    given: dict[str, Any]
    stops: tuple[str, ...]
    added: tuple[str, ...]


class Task(NamedTuple):
    """With a `reach`, the examples in so many characters of each chat are wanted, and else only its text."""

    chats: list[Chat]
    reach: int | None = None
    for_answer: bool = False


class TemplateError(Exception):
    """The message follows the template's name, as in "failed: ..."."""


class LimitError(TemplateError):
    """No other chat should be tried on a template that does this."""
