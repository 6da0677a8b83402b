"""`gpudrop report`."""

from pathlib import Path
from typing import Annotated

import typer

import gpudrop as gd
from gpudrop.cli import terminal

EXAMPLE = "gpudrop report runs/book runs/book-dropout --out both.png"


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="The folders of runs.")],
    out: Annotated[
        Path | None,
        typer.Option(help="A PNG, SVG or PDF file. By default report.png: in the run, or here for several."),
    ] = None,
) -> None:
    """Draw the loss, validation loss, gradient norm, rate and speed of some runs as one picture."""
    terminal.result(str(gd.report(*runs, out=out)))
