"""`gpudrop sample`."""

from itertools import chain
from typing import Annotated

import typer

import gpudrop as gd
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
from gpudrop.flags import DEFAULT_SAMPLE_TOKENS

EXAMPLE = 'gpudrop sample runs/book --prompt "Once upon" --temperature 0.8'


def command(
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
