"""The arguments and flags that commands share."""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, get_args

import msgspec
import typer

from gpudrop.runs.settings import DEVICE_HELP, DTYPE_HELP, Settings, flag

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="The folder of a run, or of a saved model.")]
Device = Annotated[str, typer.Option(help=DEVICE_HELP)]
Dtype = Annotated[str | None, typer.Option(help=DTYPE_HELP)]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's `**settings` into one flag for each described field of `Settings`."""
    signature = inspect.signature(command)
    own = [parameter for parameter in signature.parameters.values() if parameter.name != "settings"]
    flags = list(_flags())
    command.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
    return command


def _flags() -> Iterator[inspect.Parameter]:
    for field in msgspec.structs.fields(Settings):
        match get_args(field.type):
            case (kind, msgspec.Meta(description=description)):
                yield inspect.Parameter(
                    field.name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=field.default,
                    annotation=Annotated[kind, typer.Option(flag(field.name), help=description)],
                )
