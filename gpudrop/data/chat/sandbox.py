"""A template in Jinja's sandbox, with the names and filters that transformers gives it.

It is a stranger's program, so the system also holds its process to a time and a size.
"""

import faulthandler
import json
import signal
import sys
from bisect import bisect_left
from collections.abc import Iterator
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

from gpudrop.data.chat.messages import DEFAULT, TOOL_USE, Chat, LimitError, Source, TemplateError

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
        self._environment = environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.intercepted_binops = frozenset({"*", "**"})  # or Jinja would work them out as it compiles
        environment.filters["tojson"] = _to_json
        self._compiled: dict[str, jinja2.Template] = {}

    def allow(self, characters: int) -> None:
        """Let it write what a chat of so many characters can need."""
        self._most_characters = CHARACTERS + CHARACTERS_A_CHARACTER * characters

    def render(self, chat: Chat, *, for_answer: bool = False) -> str:
        """`for_answer` adds what comes before the assistant's next words."""
        name, failed = DEFAULT, "failed"
        if chat.tools is not None and TOOL_USE in self.source.templates:
            name, failed = TOOL_USE, f"has a form for tools, {TOOL_USE}, which failed"
        given = {"tools": chat.tools, **(chat.options or {}), "add_generation_prompt": for_answer}
        pieces, length = [], 0
        _start_the_clock(len(chat.messages))
        template = self._compiled.get(name) or self._compile(name)
        try:
            for piece in template.generate(given, messages=chat.messages):
                length += len(piece)
                if length > self._most_characters:
                    raise LimitError(f"writes more than {self._most_characters:,} characters")
                pieces.append(piece)
        except Exception as error:
            raise _failure(failed, error) from None
        return "".join(pieces)

    def attempt(self, chat: Chat, *, for_answer: bool = False) -> str | None:
        """A template may refuse a chat of our making."""
        try:
            return self.render(chat, for_answer=for_answer)
        except LimitError:
            raise
        except TemplateError:
            return None

    def stand_ins(self, *roles: str, for_answer: bool = False) -> list[str]:
        """What the template writes before, between and after messages of these roles. Nothing, if it refuses them."""
        chat = Chat([{"role": role, "content": STAND_IN} for role in roles])
        text = self.attempt(chat, for_answer=for_answer)
        if text is None:
            return []
        return text.split(STAND_IN)

    @cached_property
    def missing_header(self) -> str:
        """For a template that has no generation prompt, what it writes between a question and its answer."""
        if "add_generation_prompt" in self.source.templates[DEFAULT]:
            return ""
        asked, answered = self.stand_ins("user"), self.stand_ins("user", "assistant", "user")
        if len(asked) < 2 or len(answered) < 2:
            return ""
        header = answered[1][shared(asked[1], answered[1]) :]
        return header if header.strip() else ""  # a lone space belongs to the answer's first word

    def _compile(self, name: str) -> jinja2.Template:
        try:
            template = self._environment.from_string(self.source.templates[name])
        except Exception as error:
            raise _failure("is not valid", error) from None
        names = {"raise_exception": _refuse, "strftime_now": _Clock(name="strftime_now"), "documents": None}
        # Jinja's own chain of mappings is slow to copy, which it is for each rendering.
        template.globals = {**self._environment.globals, **names, **self.source.given}
        self._compiled[name] = template
        return template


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
    """`{% generation %}` changes nothing, as all that a model must write after its prompt is learned."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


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
        faulthandler.dump_traceback_later(5 * seconds, exit=True)  # time of day, which a busy machine uses up
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # processor time, which a busy machine does not use up


def _stop_the_clock() -> None:
    if sys.platform == "win32":
        faulthandler.cancel_dump_traceback_later()
    else:
        signal.setitimer(signal.ITIMER_PROF, 0)
