"""`gpudrop eval`."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Annotated, cast

import msgspec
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
from gpudrop.flags import (
    COMPLETION_FIELD_HELP,
    CONTEXT_HELP,
    DEFAULT_ANSWER_TOKENS,
    DEFAULT_SAMPLE_TOKENS,
    ENCODING_HELP,
    PROMPT_FIELD_HELP,
    TEXT_FIELD_HELP,
)


def evaluate(
    model: Model,
    data: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="DATA", help="Files, folders or globs. By default the run's validation split."
        ),
    ] = None,
    text_field: Annotated[str | None, typer.Option(help=TEXT_FIELD_HELP)] = None,
    prompt_field: Annotated[str | None, typer.Option(help=PROMPT_FIELD_HELP)] = None,
    completion_field: Annotated[str | None, typer.Option(help=COMPLETION_FIELD_HELP)] = None,
    encoding: Annotated[str | None, typer.Option(help=ENCODING_HELP)] = None,
    context: Annotated[int | None, typer.Option(help=CONTEXT_HELP)] = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: Device = "auto",
    dtype: Dtype = None,
    code: Code = None,
    quantize: Quantize = None,
    offload: Offload = "auto",
    host_memory: HostMemory = None,
) -> None:
    """Measure a model's loss over every target of some data."""

    def show(done: int, total: int) -> None:
        if done:
            meter.show(done)
        elif not meter.started:
            reading.stop()
            terminal.note_device(device)
            meter.start(total)

    with terminal.ReadingMeter() as reading, terminal.Meter("Target") as meter:
        score = gd.score(
            model,
            data or (),
            text_field=text_field,
            prompt_field=prompt_field,
            completion_field=completion_field,
            encoding=encoding,
            context=context,
            device=device,
            dtype=dtype,
            code=code,
            quantize=quantize,
            offload=offload,
            host_memory=host_memory,
            progress=show,
            reading=reading.show_bytes,
        )
    if json:
        terminal.result(msgspec.json.encode(score).decode())
    else:
        terminal.result(
            f"loss           {score.loss:.4f}\n"
            f"perplexity     {score.perplexity:.4f}\n"
            f"bits per byte  {terminal.figure(score.bits_per_byte)}\n"
            f"targets        {score.targets:,}"
        )


def sample(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The text to go on from. By default a new line.")] = "",
    max_tokens: Annotated[
        int, typer.Option(help="The most tokens to make. An end token stops it sooner.")
    ] = DEFAULT_SAMPLE_TOKENS,
    temperature: Temperature = 1.0,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = 0,
    chat: Annotated[
        bool, typer.Option("--chat", help="Take the prompt as a user's message, and print the answer.")
    ] = False,
    device: Device = "auto",
    dtype: Dtype = None,
    code: Code = None,
    quantize: Quantize = None,
    offload: Offload = "auto",
    host_memory: HostMemory = None,
) -> None:
    """Print a prompt and the text that a model writes after it."""
    pieces = gd.sample(
        model,
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        chat=chat,
        device=device,
        dtype=dtype,
        code=code,
        quantize=quantize,
        offload=offload,
        host_memory=host_memory,
    )
    terminal.note_device(device)
    terminal.stream(pieces if chat else chain([prompt], pieces))


_KEYS = (
    "Ctrl-C stops an answer, /clear starts anew, and Ctrl-D or /exit leaves. A line that ends in \\ goes on."
)


def chat(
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


def _talk(conversation: "gd.Conversation") -> None:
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


def export(
    model: Model,
    folder: Annotated[
        Path, typer.Argument(metavar="OUT", help="A new or empty folder, or a new file that ends in .gguf.")
    ],
    dtype: Annotated[
        str, typer.Option(help="float32 keeps the weights as they are; bfloat16 or float16 halves the file.")
    ] = "float32",
    format: Annotated[
        str | None,
        typer.Option(
            help="transformers and gguf merge any adapter; peft writes it by itself. "
            "By default transformers, unless OUT ends in .gguf."
        ),
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(help="q8_0 or q4_0: a GGUF file's matrices in 8.5 or 4.5 bits a weight.")
    ] = None,
    validate: Annotated[
        bool,
        typer.Option(
            help="After rounding, merging or quantizing a run's weights, measure the validation loss."
        ),
    ] = True,
    device: Device = "auto",
) -> None:
    """Write a model and its tokenizer for transformers, PEFT or llama.cpp."""

    def show(done: int, total: int) -> None:
        if done:
            meter.show(done)
        elif not meter.started:
            terminal.note(
                f"Wrote {folder}. Measuring its validation loss, which Ctrl-C or --no-validate skips."
            )
            meter.start(total)

    def report(written: float, own: float) -> None:
        meter.stop()
        terminal.note(
            f"Validation loss: {written:.4f} as exported, {own:.4f} in the run ({written - own:+z.4f})"
        )

    with terminal.Meter("Target") as meter:
        path = gd.export(
            model,
            folder,
            dtype=dtype,
            format=format,
            quantize=quantize,
            validate=report if validate else None,
            device=device,
            progress=show,
        )
    terminal.result(str(path))
