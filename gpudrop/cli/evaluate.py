"""`gpudrop eval`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

import gpudrop as gd
from gpudrop.cli import terminal
from gpudrop.cli.options import Code, Device, Dtype, HostMemory, Model, Offload, Quantize
from gpudrop.flags import (
    COMPLETION_FIELD_HELP,
    CONTEXT_HELP,
    ENCODING_HELP,
    PROMPT_FIELD_HELP,
    TEXT_FIELD_HELP,
)

EXAMPLE = "gpudrop eval runs/book other.txt --json"


def command(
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
    from gpudrop.cli.meter import Meter, ReadingMeter

    def show(done: int, total: int) -> None:
        if done:
            meter.show(done)
        elif not meter.started:
            reading.stop()
            terminal.note_device(device)
            meter.start(total)

    with ReadingMeter() as reading, Meter("Target") as meter:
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
