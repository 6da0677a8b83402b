"""The `gpudrop` command: arguments in, text out. Each command has a module, which imports the rest when run."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import typer

from gpudrop.base.errors import GpudropError
from gpudrop.cli import (
    chat,
    data,
    diff,
    doctor,
    evaluate,
    export,
    plan,
    replay,
    report,
    resume,
    sample,
    terminal,
    train,
)
from gpudrop.cli.streams import outlasting_the_streams
from gpudrop.cli.topics import CommandWithTopics
from gpudrop.parallel.launch import launched, lead
from gpudrop.version import __version__

REFUSED = 2  # the status of a usage error too
UNREAD = 141  # as a shell reports a program that SIGPIPE ended

app = typer.Typer(
    help="Train decoders on the GPU that you own, in runs that replay bit for bit.",
    epilog="Start with `gpudrop train`, which needs no data and takes about a minute.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS = {
    "train": train,
    "resume": resume,
    "plan": plan,
    "data": data,
    "eval": evaluate,
    "sample": sample,
    "chat": chat,
    "replay": replay,
    "diff": diff,
    "export": export,
    "report": report,
    "doctor": doctor,
}
for name, module in COMMANDS.items():
    summary = module.command.__doc__ and module.command.__doc__.splitlines()[0]  # or it would be cut short
    example = f"\b\nExample:\n  {module.EXAMPLE}"
    app.command(name, cls=CommandWithTopics, short_help=summary, epilog=example)(module.command)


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
    with outlasting_the_streams(), _refusing(quietly=launched().rank > 0):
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
