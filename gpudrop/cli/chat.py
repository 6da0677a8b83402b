"""`gpudrop chat`."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Annotated, cast

import typer

import gpudrop as gd
from gpudrop.base.errors import InputError
from gpudrop.cli import terminal
from gpudrop.cli.options import (
    Code,
    Device,
    Dtype,
    HostMemory,
    Model,
    Offload,
    Quantize,
    Seed,
    Temperature,
    TopK,
    TopP,
)
from gpudrop.flags import DEFAULT_ANSWER_TOKENS

EXAMPLE = 'gpudrop chat HuggingFaceTB/SmolLM2-135M-Instruct --system "Answer in one sentence."'

_KEYS = (
    "Ctrl-C stops an answer, /clear starts anew, and Ctrl-D or /exit leaves. A line that ends in \\ goes on."
)


def command(
    model: Model,
    system: Annotated[
        str | None, typer.Option(help="The system message. By default the template's own.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens of one answer.")] = DEFAULT_ANSWER_TOKENS,
    temperature: Temperature = 1.0,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = 0,
    device: Device = "auto",
    dtype: Dtype = None,
    code: Code = None,
    quantize: Quantize = None,
    offload: Offload = "auto",
    host_memory: HostMemory = None,
) -> None:
    """Talk to a model, which remembers the conversation.

    From a pipe, each line is a message, and only the answers are printed.
    """
    conversation = gd.chat(
        model,
        system=system,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        device=device,
        dtype=dtype,
        code=code,
        quantize=quantize,
        offload=offload,
        host_memory=host_memory,
    )
    terminal.note_device(device)
    if sys.stdin is not None and sys.stdin.isatty():
        _talk(conversation)
    else:
        for line in _piped():
            terminal.stream(conversation.say(line))


def _talk(conversation: gd.Conversation) -> None:
    with suppress(ImportError):  # Windows has none, as its console edits and recalls lines by itself
        import_module("readline")
    terminal.note(_KEYS)
    while True:
        try:
            match message := _typed():
                case "/exit":
                    return
                case "/clear":
                    conversation.clear()
                case _ if message:
                    terminal.stream(conversation.say(message))
        except KeyboardInterrupt:
            terminal.note("")
        except EOFError:
            terminal.note("")
            return
        except (InputError, UnicodeError) as error:  # one bad message must not cost the conversation
            terminal.note(f"Error: {error}")


def _typed() -> str:
    lines = [_line("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], _line(". ")
    return "\n".join(lines).strip()


def _line(prompt: str) -> str:
    """The prompt stays out of answers that go to a file."""
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()


def _piped() -> Iterator[str]:
    """Each line as it comes, so that a program can wait for an answer before it writes the next."""
    if sys.stdin is None:
        return
    source = cast(io.BufferedReader, sys.stdin.buffer)
    encoding = "utf-16" if source.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        yield from filter(None, map(str.strip, io.TextIOWrapper(source, encoding)))
    except UnicodeError:
        raise InputError("standard input is not UTF-8 text; save it as that") from None
