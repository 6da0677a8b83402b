"""What goes to a template's process, and what comes back."""

import signal
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

Message = Mapping[str, Any]
Span = tuple[int, int]

# Its names, of which the first that is there counts.
REASONING = ("reasoning_content", "thinking", "reasoning")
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
    """A record as text, and where in it the `answers` lie."""

    text: str
    answers: list[Span]
    notes: tuple[str, ...] = ()


class Source(NamedTuple):
    """A template, the `specials` that it may name, and the texts of the tokens that end an answer."""

    text: str
    specials: dict[str, str]
    stops: tuple[str, ...]


class Task(NamedTuple):
    """With a `reach`, the answers in so many characters of each chat are wanted too."""

    chats: list[Chat]
    reach: int | None = None
    for_answer: bool = False


class TemplateError(Exception):
    """The message follows the template's name, as in "failed: ..."."""


class LimitError(TemplateError):
    """No other chat should be tried on a template that does this."""
