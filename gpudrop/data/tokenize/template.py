"""Chats as text, by a tokenizer's template. It runs in processes of its own, which have limits, one for each core."""

import json
import os
import pickle
import re
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Self, TypeVar, cast

from gpudrop.backend.dtypes import HostArray
from gpudrop.base.errors import InputError
from gpudrop.data.chat.messages import (
    DEFAULT,
    DONE,
    NEXT,
    OUT_OF_TIME,
    Chat,
    Message,
    Source,
    Task,
    TemplateError,
    Written,
)
from gpudrop.data.chat.sandbox import STAND_IN
from gpudrop.data.tokenize.tokenizer import Tokenizer

# For a tokenizer that has no template of its own.
PLAIN = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_TASK_CHARACTERS = 2**18
_MOST_PROCESSES = 16  # more would only wait for the one that reads the file

Item = TypeVar("Item")


class ChatError(InputError):
    """The template failed on the chat of this `line`."""

    line = 0


class ChatTemplate:
    """Its processes start as they are needed, and end when its `with` block does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        conventions = tokenizer.conventions
        self._tokenizer, self._name = tokenizer, tokenizer.template_name
        self._source = Source(
            {DEFAULT: PLAIN} | conventions.templates,
            conventions.specials | conventions.template_options,
            tokenizer.stop_texts,
            tokenizer.added_texts,
        )
        self._workers: list[_Worker] = []

    def render(self, messages: Sequence[Message], *, for_answer: bool = False) -> str:
        """`for_answer` adds what comes before the assistant's next words."""
        with self:
            worker = self._worker(0).given([0], Task([Chat(list(messages))], for_answer=for_answer))
            return worker.results()[0][1].examples[0].text

    def prompt_texts(self, chats: Sequence[Sequence[Message]]) -> list[str]:
        """The text after which the assistant speaks, for each of a few chats."""
        with self:
            task = Task([Chat(list(messages)) for messages in chats], for_answer=True)
            results = self._worker(0).given([0] * len(chats), task).results()
            return [written.examples[0].text for _, written in results]

    def prompt(self, messages: Sequence[Message]) -> HostArray:
        """The ids after which the assistant speaks."""
        return self.prompts([(0, Chat(list(messages)))])[0]

    def prompts(self, chats: Iterable[tuple[int, Chat]]) -> list[HostArray]:
        """The same for chats that come with their lines."""
        found = []
        with self:
            for batch in batched(chats, _size, _TASK_CHARACTERS):
                lines, some = zip(*batch, strict=True)
                for _, written in self._worker(0).given(lines, Task(list(some), for_answer=True)).results():
                    text, _, cuts = written.examples[0]
                    found.append(self._tokenizer.encode_in_parts(text, cuts)[0])
        return found

    def with_answers(self, chats: Iterable[tuple[int, Chat]], reach: int) -> Iterator[tuple[int, Written]]:
        """Chats come and go with their lines. No more than `reach` characters of an example are given."""
        busy: deque[_Worker] = deque()
        cores = min(_cores(), _MOST_PROCESSES)
        for number, batch in enumerate(batched(chats, _size, _TASK_CHARACTERS)):
            # The first batch goes alone, so that a template that is out of bounds is so in one process only.
            done = []
            if len(busy) == cores or number == 1:
                done = busy.popleft().results()
            lines, some = zip(*batch, strict=True)
            busy.append(self._worker(max(number - 1, 0) % cores).given(lines, Task(list(some), reach)))
            yield from done
        while busy:
            yield from busy.popleft().results()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._workers:
            self._workers.pop().end()

    def _worker(self, number: int) -> "_Worker":
        if number == len(self._workers):
            self._workers.append(_Worker(self._source, self._name))
        return self._workers[number]


class _Worker:
    """`multiprocessing` would either fork a process that holds a GPU, or run the user's script again."""

    def __init__(self, source: Source, name: str) -> None:
        self._name = name
        self._lines: Sequence[int] = ()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpudrop.data.chat.worker"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                # Ctrl-C is for the caller to handle. Each system has its own way to say so.
                start_new_session=True,
                creationflags=getattr(
                    subprocess, "CREATE_NO_WINDOW", 0
                ),  # and with that, a console of its own
            )
        except OSError as error:
            raise InputError(f"cannot start a process for {name}: {error.strerror}") from error
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self._send(source)

    def given(self, lines: Sequence[int], task: Task) -> Self:
        self._lines = lines
        self._send(task)
        return self

    def results(self) -> list[tuple[int, Written]]:
        done = 0
        while (sign := self._replies.read(1)) == NEXT:
            done += 1
        if sign == DONE:
            results = pickle.load(self._replies)
        else:
            results = self._why_it_ended()
        if isinstance(results, TemplateError):
            error = ChatError(f"{self._name} {results}")
            error.line = self._lines[min(done, len(self._lines) - 1)]
            raise error
        return list(zip(self._lines, results, strict=True))

    def end(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()

    def _send(self, request: Source | Task) -> None:
        with suppress(OSError):  # `results` tells why the process has ended
            pickle.dump(request, self._requests)
            self._requests.flush()

    def _why_it_ended(self) -> TemplateError:
        self.end()
        if self._process.returncode == OUT_OF_TIME:
            return TemplateError("takes too long over one chat, and may loop for ever")
        return TemplateError(f"ended the process that ran it, with status {self._process.returncode}")


def assignment(name: str, value: object) -> str:
    """The statement by which a template sets a name to a value of JSON's."""
    return f"{{%- set {name} = {_literal(value)} %}}"


def _literal(value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(name)}: {_literal(one)}" for name, one in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def batched(items: Iterable[Item], size: Callable[[Item], int], enough: int) -> Iterator[list[Item]]:
    """A batch ends with the item that makes their sizes `enough`."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item)
        if total >= enough:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _size(record: tuple[int, Chat]) -> int:
    """Even a short chat is some work."""
    return 2**11 + sum(len(message.get("content", "")) for message in record[1].messages)


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


_TAG = re.compile(r"\s*(<[^<>\s]{1,40}>)")


def end_of_turn(tokenizer: Tokenizer) -> str | None:
    """The tag with which the template closes an answer, unless the model's files list it as an end token."""
    if tokenizer.conventions.template is None:
        return None
    turns = [("user", "?"), ("assistant", STAND_IN), ("user", "?")]
    with suppress(ChatError):  # a template that fails says so when it is needed
        text = ChatTemplate(tokenizer).render([{"role": role, "content": said} for role, said in turns])
        tag = _TAG.match(text.partition(STAND_IN)[2])
        if tag and tag[1] not in tokenizer.stop_texts:
            return tag[1]
    return None
