"""`gpudrop doctor`."""

from typing import Annotated

import msgspec
import typer

import gpudrop as gd
from gpudrop.cli import terminal

EXAMPLE = "gpudrop doctor --all"


def command(
    all_forms: Annotated[bool, typer.Option("--all", help="Check every dtype and head size.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check the GPU, its libraries and the kernels, and say how to mend what is missing."""
    from gpudrop.cli.meter import Meter

    with Meter("Check") as meter:
        diagnosis = gd.doctor(
            all_forms=all_forms, progress=lambda done, total: meter.show(done) if done else meter.start(total)
        )
    if json:
        terminal.result(msgspec.json.encode(diagnosis).decode())
    else:
        for name, fact in diagnosis.facts.items():
            terminal.result(f"{name:9}{fact}")
        if diagnosis.passed:
            terminal.result(f"{'kernels':9}{len(diagnosis.passed)} match NumPy and repeat their bits")
        for problem in diagnosis.problems:
            terminal.result(f"Problem: {problem}")
    if diagnosis.problems:
        raise typer.Exit(1)
