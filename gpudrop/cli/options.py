"""The arguments and flags that commands share."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
import typer
from typer.core import TyperCommand

from gpudrop.base.checks import flag
from gpudrop.base.errors import InputError
from gpudrop.flags import (
    CHANGEABLE,
    DATA_TOPIC,
    DEVICE_HELP,
    DTYPE_HELP,
    HOST_MEMORY_HELP,
    OFFLOAD_HELP,
    QUANTIZE_HELP,
    Settings,
)

Command = Callable[..., None]

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, RUN@best, a model's folder or a Hugging Face id.")
]
Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.toml", help="Settings by the names of these flags, and a [shape]. Flags win over it."
    ),
]
CODE_HELP = (
    "A Python file whose `build(config)` makes a model of your own. It is never run unless it is given."
)
Code = Annotated[Path | None, typer.Option(metavar="FILE.py", help=CODE_HELP)]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run.")]
From = Annotated[
    Path | None,
    typer.Option(
        "--from",
        metavar="RUN",
        help="Go on from a run, RUN@best or a snapshot, with its state, data and settings. "
        "Other flags change things from there on, and --steps counts its updates too.",
    ),
]
StopAfter = Annotated[
    int | None, typer.Option(help="Save and stop after this update. The schedule stays as it is.")
]
Data = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH...", help="Where the run's data files are now, in their first order."),
]
MoreData = Annotated[list[Path] | None, typer.Argument(metavar="--data PATH", hidden=True)]
Device = Annotated[str, typer.Option(help=DEVICE_HELP)]
Temperature = Annotated[float, typer.Option(help="Lower is tamer; 0 takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(help="Choose among this many of the likeliest tokens.")]
TopP = Annotated[
    float | None, typer.Option(help="Choose among the fewest tokens that have this probability.")
]
Seed = Annotated[int, typer.Option(help="The same seed gives the same text.")]
Quantize = Annotated[str | None, typer.Option(help=QUANTIZE_HELP)]
Offload = Annotated[str, typer.Option(help=OFFLOAD_HELP, show_default=False)]
HostMemory = Annotated[str | None, typer.Option(help=HOST_MEMORY_HELP)]
Dtype = Annotated[str | None, typer.Option(help=DTYPE_HELP)]


def moved_data(data: list[Path] | None, more: list[Path] | None) -> list[Path]:
    """A flag takes one value, so the further paths of `--data A B` arrive as arguments."""
    if more and not data:
        raise InputError(f"name one run, and {more[0]} is a second; paths of data go after --data")
    return [*(data or ()), *(more or ())]


def with_settings(command: Command) -> Command:
    """Turn a command's `**settings` into one flag for each described field of `Settings`."""
    return _with_flags(command, _flags(defaults=True))


def with_data_settings(command: Command) -> Command:
    """The same, with only those that decide the tokens shown in the help."""
    return _with_flags(
        command, _flags(defaults=True, shown=lambda name, topic: name == "model" or topic == DATA_TOPIC)
    )


def with_changes(command: Command) -> Command:
    """The same for a resume. The settings that it cannot change are hidden, and are there to be refused with advice."""
    return _with_flags(command, _flags(defaults=False, shown=lambda name, topic: name in CHANGEABLE))


def _with_flags(command: Command, flags: Iterable[inspect.Parameter]) -> Command:
    signature = inspect.signature(command)
    parameters = [*(own for own in signature.parameters.values() if own.name != "settings"), *flags]
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _flags(
    *, defaults: bool, shown: Callable[[str, str], bool] = lambda name, topic: True
) -> Iterator[inspect.Parameter]:
    """Each is None unless it is given, since a default yields to a profile. The help may show the `defaults`."""
    for field in msgspec.structs.fields(Settings):
        match get_args(field.type):
            case (kind, msgspec.Meta(title=str(topic), description=str(description))):
                if not defaults:
                    description = description.partition(" By default")[0]
                elif field.default is not None:
                    description += f"  [default: {field.default}]"
                yield inspect.Parameter(
                    field.name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=None,
                    annotation=Annotated[
                        str if kind == float | str else kind,
                        typer.Option(
                            flag(field.name),
                            help=description,
                            rich_help_panel=topic,
                            hidden=not shown(field.name, topic),
                        ),
                    ],
                )


class CommandWithTopics(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        topics: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                topics.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(record)
        for topic, records in topics.items():
            if records:
                with formatter.section(topic):
                    formatter.write_dl(records)
