"""A template in Jinja's sandbox, with the names and filters that transformers gives it.

It is a stranger's program, so the system also holds its process to a time and a size.
"""

import faulthandler
import json
import signal
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from gpudrop.data.chat.messages import Chat, LimitError, Message, Source, TemplateError

TODAY = datetime(2025, 1, 1)  # the real date would change a run's tokens

STAND_IN = "8160724315049276"  # for a whole message

# Each is for one rendering, and grows with the chat.
SECONDS, SECONDS_A_MESSAGE = 1.0, 0.005
CHARACTERS, CHARACTERS_A_CHARACTER = 2**20, 8
BYTES, BYTES_A_CHARACTER = 2**27, 64


class Sandbox:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._most_characters = CHARACTERS
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.intercepted_binops = frozenset({"*", "**"})  # or Jinja would work them out as it compiles
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": _Clock(name="strftime_now"), "documents": None}
        _start_the_clock(0)
        try:
            tree = environment.parse(source.text)
            self._names = {name.name for name in tree.find_all(nodes.Name)}
            self._template = environment.from_string(tree)
        except Exception as error:
            raise _failure("is not valid", error) from None
        # Jinja's own chain of mappings is slow to copy, which it is for each rendering.
        self._template.globals = {**environment.globals, **source.specials, **names}

    @property
    def has_generation_marks(self) -> bool:
        return _Generation.BOUNDS in self._names

    def allow(self, characters: int) -> None:
        """Let it write what a chat of so many characters can need."""
        self._most_characters = CHARACTERS + CHARACTERS_A_CHARACTER * characters

    def pieces(self, chat: Chat, *, for_answer: bool = False, bounds: Sequence[str] = ("", "")) -> list[str]:
        """The text, as the template's statements write it.

        `for_answer` adds what comes before the assistant's next words. The `bounds` go round each generation block.
        """
        given = {"tools": chat.tools, "add_generation_prompt": for_answer, _Generation.BOUNDS: bounds}
        pieces, length = [], 0
        _start_the_clock(len(chat.messages))
        try:
            for piece in self._template.generate(given, messages=chat.messages):
                length += len(piece)
                if length > self._most_characters:
                    raise LimitError(f"writes more than {self._most_characters:,} characters")
                pieces.append(piece)
        except Exception as error:
            raise _failure("failed", error) from None
        if for_answer:
            pieces.append(self._missing_header)
        return pieces

    def render(self, chat: Chat, *, for_answer: bool = False) -> str:
        return "".join(self.pieces(chat, for_answer=for_answer))

    @cached_property
    def _missing_header(self) -> str:
        """For a template that has no generation prompt, what it writes between a question and its answer."""
        if "add_generation_prompt" in self._names:
            return ""
        turns: list[Message] = [{"role": role, "content": STAND_IN} for role in ("user", "assistant", "user")]
        try:
            closing, between = (self.render(Chat(some)).split(STAND_IN)[1] for some in (turns[:1], turns))
        except LimitError:
            raise
        except (TemplateError, IndexError):
            return ""
        header = between[shared(closing, between) :]
        return header if header.strip() else ""  # a lone space belongs to the answer's first word


@contextmanager
def limited(characters: int) -> Iterator[None]:
    """The process may grow by what chats of so many characters can need. Only Linux keeps to such a limit."""
    with ExitStack() as lifting:
        lifting.callback(_stop_the_clock)
        if sys.platform == "linux":
            import resource

            before = resource.getrlimit(resource.RLIMIT_AS)
            held = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
            wanted = held + BYTES + BYTES_A_CHARACTER * characters
            if before[0] == resource.RLIM_INFINITY or wanted < before[0]:
                resource.setrlimit(resource.RLIMIT_AS, (wanted, before[1]))
                lifting.callback(resource.setrlimit, resource.RLIMIT_AS, before)
        try:
            yield
        except MemoryError:
            raise LimitError(f"takes more than {BYTES >> 20} MB of memory") from None


def shared(part: str, whole: str) -> int:
    """The length of the beginning that two texts have in common."""
    if whole.startswith(part):
        return len(part)
    return bisect_left(range(1, len(part) + 1), True, key=lambda size: not whole.startswith(part[:size]))


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks what the assistant says."""

    tags = {"generation"}  # noqa: RUF012
    BOUNDS = "generation_bounds"

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        bounds = (nodes.Getitem(nodes.Name(self.BOUNDS, "load"), nodes.Const(n), "load") for n in (0, 1))
        opening, closing = (nodes.Output([bound]).set_lineno(line) for bound in bounds)
        return [opening, *body, closing]


class _Clock(jinja2.Undefined):
    """It can be called, and yet is not defined, so that a template with a fixed date of its own uses that."""

    def __call__(self, pattern: str) -> str:  # type: ignore[override]
        return TODAY.strftime(pattern)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name)


def _failure(what: str, error: Exception) -> Exception:
    """A template is a program, and can fail as any can."""
    if isinstance(error, LimitError | MemoryError):
        return error
    return TemplateError(f"{what}: {str(error)[:1000]}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _start_the_clock(messages: int) -> None:
    """Anew for each rendering. It ends the process from outside the interpreter, which may be stuck in one long sum."""
    seconds = SECONDS + SECONDS_A_MESSAGE * messages
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # processor time, which a busy machine does not use up


def _stop_the_clock() -> None:
    if sys.platform == "win32":
        faulthandler.cancel_dump_traceback_later()
    else:
        signal.setitimer(signal.ITIMER_PROF, 0)
