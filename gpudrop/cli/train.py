"""`gpudrop train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import gpudrop as gd
from gpudrop.cli import terminal
from gpudrop.cli.options import StopAfter, with_settings

EXAMPLE = "gpudrop train book.txt --out runs/book --steps 2000"


@with_settings
def command(
    data: Annotated[list[Path] | None, typer.Argument(metavar="DATA", help="Text files.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new or empty folder for the run. By default a fresh one in runs/.")
    ] = None,
    stop_after: StopAfter = None,
    **settings: Any,
) -> None:
    """Train a decoder on text files.

    With no data it trains on the manual that comes with Python, and ends with a sample.
    """
    from gpudrop.cli.display import Display

    display = Display(settings["device"] or "auto")
    run = display.follow(
        lambda: gd.train(data or (), out=out, stop_after=stop_after, callbacks=[display], **settings)
    )
    if not data and stop_after is None:
        used = run.record.settings
        terminal.result("\nA sample of what it learned:\n")
        terminal.stream(
            gd.sample(
                run, max_tokens=300, temperature=0.7, seed=used.seed, device=used.device, dtype=used.dtype
            )
        )
