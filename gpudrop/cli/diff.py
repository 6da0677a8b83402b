"""`gpudrop diff`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import gpudrop as gd
from gpudrop.cli import terminal
from gpudrop.flags import DEFAULT_DIFF_SECONDS

EXAMPLE = "gpudrop diff runs/book runs/book-again"
DIFFERENT = 1


def command(
    first: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run.")],
    second: Annotated[Path, typer.Argument(metavar="OTHER", help="The folder of another.")],
    max_seconds: Annotated[
        float, typer.Option(help="The most to spend on each run's updates, to find the first tensor.")
    ] = DEFAULT_DIFF_SECONDS,
    code: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.py", help="The runs' code: one file for both, or one for each."),
    ] = None,
) -> None:
    """Show how two runs differ, and where they part. Exit with 0 if they are the same, and 1 if not."""
    comparison = gd.diff(first, second, max_seconds=max_seconds, code=code or ())
    terminal.result("\n".join(_lines(comparison, first, second)))
    if not comparison.same:
        raise typer.Exit(DIFFERENT)


def _lines(comparison: gd.Comparison, first: Path, second: Path) -> Iterator[str]:
    heading = ("", first, second)
    for title, found in (("Settings", comparison.settings), ("Circumstances", comparison.circumstances)):
        if found:
            yield f"{title} that differ:"
            yield from terminal.columns([heading, *found])
    if comparison.fork is not None:
        yield f"The runs fork after update {comparison.fork:,}."
    fewer, more = sorted(comparison.updates)
    if comparison.step is not None:
        yield f"The runs part at update {comparison.step:,}:"
        yield from terminal.columns([heading, *comparison.figures])
    elif fewer < more:
        longer = first if comparison.updates[0] == more else second
        yield f"The runs agree through update {fewer:,}, and {longer} goes on to update {more:,}."
    else:
        yield f"The runs {'are the same' if comparison.same else 'agree'} through their last update, {more:,}."
    if tensor := comparison.tensor:
        yield (
            f"The first tensor that differs is {tensor.name}: {tensor.differing:,} of {tensor.size:,} "
            f"elements, by up to {tensor.largest:.3g}."
        )
