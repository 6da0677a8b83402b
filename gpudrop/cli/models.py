"""The commands that use a model: `eval`, `sample`, `chat`, `generate` and `export`."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import chain, takewhile
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import gpudrop as gd
from gpudrop.base.errors import InputError
from gpudrop.cli import terminal
from gpudrop.cli.options import (
    FIELD_FLAGS,
    LOADING_FLAGS,
    READING_FLAGS,
    SAMPLING_FLAGS,
    TEMPLATING,
    Base,
    Device,
    Json,
    Model,
    with_flags,
)
from gpudrop.flags import DEFAULT_ANSWER_TOKENS, DEFAULT_SAMPLE_TOKENS

_END = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
_KEYS = (
    f"Ctrl-C stops an answer, /clear starts a new chat, and {_END} or /exit leaves. "
    "End a line with \\ to type more."
)


@with_flags(*READING_FLAGS, *TEMPLATING, *LOADING_FLAGS)
def evaluate(
    model: Model,
    data: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="DATA", help="Files, folders or globs. By default the run's validation split."
        ),
    ] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Measure a model's loss and perplexity on some data."""

    def announce() -> None:
        reading.stop()
        terminal.note_device(flags["device"])

    with terminal.ReadingMeter() as reading, terminal.Meter("Token", announce) as meter:
        score = gd.score(model, data or (), progress=meter.follow, reading=reading.show_bytes, **flags)
    if json:
        terminal.json_result(score)
    else:
        sources = (f"  DATA {n:<8}{terminal.figure(loss)}\n" for n, loss in enumerate(score.by_source, 1))
        terminal.result(
            f"loss           {score.loss:.4f}\n{''.join(sources)}"
            f"perplexity     {score.perplexity:.4f}\n"
            f"bits per byte  {terminal.figure(score.bits_per_byte)}\n"
            f"targets        {score.targets:,}"
        )


@with_flags(*SAMPLING_FLAGS, *TEMPLATING, *LOADING_FLAGS)
def sample(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The text to continue. By default a new line.")] = "",
    max_tokens: Annotated[
        int, typer.Option(help="The most tokens to generate. An end token stops it sooner.")
    ] = DEFAULT_SAMPLE_TOKENS,
    chat: Annotated[
        bool, typer.Option("--chat", help="Take the prompt as a user's message, and print the answer.")
    ] = False,
    **flags: Any,
) -> None:
    """Print a prompt and the text that a model writes after it."""
    pieces = gd.sample(model, prompt, max_tokens=max_tokens, chat=chat, **flags)
    terminal.note_device(flags["device"])
    if not chat:
        pieces = chain([prompt], pieces)
    terminal.stream(pieces)


@with_flags(*SAMPLING_FLAGS, *TEMPLATING, *LOADING_FLAGS)
def chat(
    model: Model,
    system: Annotated[
        str | None, typer.Option(help="The system message. By default the template's own.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens in one answer.")] = DEFAULT_ANSWER_TOKENS,
    **flags: Any,
) -> None:
    """Talk to a model, which remembers the conversation.

    From a pipe, each line is a message, /clear or /exit, and only the answers are printed.
    """
    conversation = gd.chat(model, system=system, max_tokens=max_tokens, **flags)
    terminal.note_device(flags["device"])
    if sys.stdin is not None and sys.stdin.isatty():
        _talk(conversation)
    else:
        for line in takewhile(lambda line: line != "/exit", _piped()):
            _answer(conversation, line)


def _answer(conversation: "gd.Conversation", message: str) -> None:
    if message == "/clear":
        conversation.clear()
    elif message:
        terminal.stream(conversation.say(message))


def _talk(conversation: "gd.Conversation") -> None:
    with suppress(ImportError):  # Windows has none, as its console edits and recalls lines by itself
        import_module("readline")
    terminal.note(_KEYS)
    while True:
        try:
            message = _typed()
            if message == "/exit":
                return
            _answer(conversation, message)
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
        raise InputError("standard input is not UTF-8 text; convert it to UTF-8") from None


@with_flags(*SAMPLING_FLAGS, *FIELD_FLAGS, *TEMPLATING, *LOADING_FLAGS)
def generate(
    model: Model,
    data: Annotated[list[Path], typer.Argument(metavar="DATA", help="Files, folders or globs of prompts.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.jsonl",
            help="Write the records to this new file, each with its answer in `generated`. "
            "After a stop, the same command continues it.",
        ),
    ] = None,
    reward: Annotated[
        str | None,
        typer.Option(
            metavar="exact|FILE.py",
            help="Score the answers: `exact` compares each with the record's own "
            "answer, and a file has functions named reward*.",
        ),
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens in one answer.")] = DEFAULT_ANSWER_TOKENS,
    rows: Annotated[
        int | None,
        typer.Option(help="How many answers to generate at once. By default as many as fit, up to 64."),
    ] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Answer a file of prompts, many at a time, and score the answers."""
    if out is None and reward is None:
        raise InputError("the answers would be neither saved nor scored; give --out FILE.jsonl, or --reward")
    with terminal.Meter("Answer", partial(terminal.note_device, flags["device"])) as meter:
        made = gd.generate(
            model,
            data,
            out=out,
            reward=reward,
            max_tokens=max_tokens,
            rows=rows,
            progress=meter.follow,
            **flags,
        )
    counts = {"answers": len(made.records), "tokens": made.tokens, "cut_short": made.cut_short}
    if json:
        terminal.json_result(counts | {"reward": made.reward, "rewards": made.rewards})
        return
    lines = {name.replace("_", " "): f"{count:,}" for name, count in counts.items()}
    if reward is not None:
        lines["reward"] = terminal.figure(made.reward)
    if len(made.rewards) > 1:
        lines |= {f"  {name}": terminal.figure(mean) for name, mean in made.rewards.items()}
    terminal.result("\n".join(f"{name:{max(map(len, lines))}}  {value}" for name, value in lines.items()))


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
            help="transformers or gguf, with any adapter merged in; or peft, for the adapter "
            "alone. By default transformers, unless OUT ends in .gguf."
        ),
    ] = None,
    quantize: Annotated[
        str | None,
        typer.Option(
            help="For a GGUF file: q8_0 or q4_0. Other types, such as q4_k_m, need llama.cpp installed."
        ),
    ] = None,
    validate: Annotated[
        bool,
        typer.Option(
            help="After rounding, merging or quantizing a run's weights, measure the validation loss."
        ),
    ] = True,
    device: Device = "auto",
    base: Base = None,
) -> None:
    """Write a model and its tokenizer for transformers, PEFT, llama.cpp or Ollama."""
    from gpudrop.checkpoints.folder import find_run
    from gpudrop.checkpoints.snapshots import folder_of

    def announce() -> None:
        terminal.note(f"Wrote {folder}. Measuring its validation loss, which Ctrl-C or --no-validate skips.")

    def report(how: str, written: float, own: float) -> None:
        meter.stop()
        terminal.note(f"Validation loss: {written:.4f} {how}, {own:.4f} in the run ({written - own:+z.4f})")

    with terminal.Meter("Token", announce) as meter:
        path = gd.export(
            model,
            folder,
            dtype=dtype,
            format=format,
            quantize=quantize,
            validate=partial(report, "as exported") if validate else None,
            validate_16_bit=partial(report, "on the 16-bit base") if validate else None,
            device=device,
            base=base,
            progress=meter.follow,
            ollama=lambda commands: terminal.note("\n  ".join(["To run it in Ollama:", *commands])),
        )
    run = find_run(folder_of(model))
    if validate and run is not None and run.record.validation and run.record.recipe.objective.kind == "grpo":
        terminal.note(
            "A GRPO run holds out only prompts and has no validation loss to compare. "
            "`gpudrop generate --reward` scores a model."
        )
    terminal.result(str(path))
