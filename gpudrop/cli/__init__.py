"""The `gpudrop` command: arguments in, text out. A command imports what is heavy only when it is run."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import typer

from gpudrop.base.errors import GpudropError
from gpudrop.cli import models, planning, runs, terminal, training
from gpudrop.cli.options import Command, CommandWithTopics
from gpudrop.parallel.launch import launched, lead
from gpudrop.version import __version__

REFUSED = 2  # the status of a usage error too
UNREAD = 141  # as a shell reports a program that SIGPIPE ended

app = typer.Typer(
    help="Train and fine-tune language models on your own GPU, in runs that repeat exactly.",
    epilog="Start with `gpudrop train`, which needs no data and takes about a minute.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
# Each with the example that ends its help.
COMMANDS: dict[str, tuple[Command, str]] = {
    "train": (training.train, "gpudrop train book.txt --out runs/book --steps 2000"),
    "resume": (training.resume, "gpudrop resume runs/book"),
    "plan": (planning.plan, "gpudrop plan --model laptop --tokens-per-update 32768 --memory 2GB"),
    "data": (planning.data, "gpudrop data chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct"),
    "eval": (models.evaluate, "gpudrop eval runs/book other.txt --json"),
    "sample": (models.sample, 'gpudrop sample runs/book --prompt "Once upon" --temperature 0.8'),
    "chat": (
        models.chat,
        'gpudrop chat HuggingFaceTB/SmolLM2-135M-Instruct --system "Answer in one sentence."',
    ),
    "generate": (
        models.generate,
        "gpudrop generate Qwen/Qwen3-4B chats.jsonl --out answers.jsonl --reward exact",
    ),
    "replay": (runs.replay, "gpudrop replay runs/book --step 1200"),
    "diff": (runs.diff, "gpudrop diff runs/book runs/book-again"),
    "export": (models.export, "gpudrop export runs/book book.gguf --quantize q8_0"),
    "report": (runs.report, "gpudrop report runs/book runs/book-dropout --out both.png"),
    "doctor": (planning.doctor, "gpudrop doctor --all"),
}
for name, (command, example) in COMMANDS.items():
    summary = (command.__doc__ or "").partition("\n")[0]  # or it would be cut short
    app.command(name, cls=CommandWithTopics, short_help=summary, epilog=f"\b\nExample:\n  {example}")(command)


def _show_version(asked: bool) -> None:
    if asked:
        terminal.result(f"gpudrop {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Under a launcher, rank 0 runs the command and the other ranks serve it in silence."""
    words = sys.argv[1:] if arguments is None else list(arguments)
    with terminal.outlasting_the_streams(), _refusing(quietly=launched().rank > 0):
        lead(partial(_run, words), arguments=words)


def _run(words: list[str]) -> None:
    with _refusing(), terminal.showing_warnings():  # within `lead`, which may have to end the process
        app(words, prog_name="gpudrop")


@contextmanager
def _refusing(*, quietly: bool = False) -> Iterator[None]:
    try:
        yield
    except terminal.UnreadError:
        sys.exit(UNREAD)
    except (GpudropError, MemoryError) as error:
        if not quietly:
            terminal.note(f"Error: {str(error) or 'this machine is out of memory'}")
        sys.exit(REFUSED)
