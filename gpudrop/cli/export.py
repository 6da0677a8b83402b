"""`gpudrop export`."""

from pathlib import Path
from typing import Annotated

import typer

import gpudrop as gd
from gpudrop.cli import terminal
from gpudrop.cli.options import Device, Model

EXAMPLE = "gpudrop export runs/book book.gguf --quantize q8_0"


def command(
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
    from gpudrop.cli.meter import Meter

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

    with Meter("Target") as meter:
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
