"""The arguments and flags that commands share, and how `--help` lists them."""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
import typer
from typer.core import TyperCommand

from gpudrop.base.checks import flag
from gpudrop.base.errors import InputError
from gpudrop.flags import FLAGS, QUANTIZE_HELP, Settings

Command = Callable[..., None]

_MOST_USED = "model", "out", "lora", "quantize", "epochs", "steps", "lr", "batch", "context", "sample_prompt"

# Typer shows a value by its Python type.
_VALUES = {"<int>": "N", "<float>": "X", "<str>": "TEXT", "<list[str]>": "TEXT", "<path>": "PATH"}

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A run (RUN@best for its best snapshot), a model's folder or a Hugging Face id.",
    ),
]
Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.toml",
        help="Read settings from a file, by the names of these flags; its "
        "[shape] resizes a preset. Flags override it.",
    ),
]
_CODE_HELP = (
    "A Python file whose `build(config)` makes a model of your own. Later commands need "
    "it again, as gpudrop runs no code that you do not name."
)
Code = Annotated[Path | None, typer.Option(metavar="FILE.py", help=_CODE_HELP)]
OwnObjective = Annotated[
    Path | None,
    typer.Option(metavar="FILE.py", help="The file of the run's own objective, if it has one."),
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run.")]
From = Annotated[
    Path | None,
    typer.Option(
        "--from",
        metavar="RUN",
        help="Start a new run where RUN, RUN@best or a snapshot left off, with its optimizer state, data and "
        "settings. Other flags override those. --steps includes the updates already made.",
    ),
]
StopAfter = Annotated[
    int | None,
    typer.Option(help="Save and stop after this update, so that `resume` can finish the run later."),
]
Data = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="PATH...", help="Where the run's data files are, if they have moved. Keep their order."
    ),
]
MoreData = Annotated[list[Path] | None, typer.Argument(metavar="--data PATH", hidden=True)]
Device = Annotated[str, typer.Option(help=FLAGS["device"].help)]
Base = Annotated[str | None, typer.Option(metavar="PATH", help=FLAGS["base"].help)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def _flag(name: str, kind: Any, default: object, help: str, **option: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(flag(name), help=help, **option)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _own(name: str, kind: type, help: str, otherwise: int) -> inspect.Parameter:
    """A setting for sampling, which a model may come with."""
    return _flag(name, kind | None, None, f"{help} By default the model's own, or else {otherwise}.")


# Groups of flags for `with_flags`. Each flag is a keyword of the function that its command calls.
FIELD_FLAGS = (
    _flag("text_field", str | None, None, FLAGS["text_field"].help),
    _flag("prompt_field", str | None, None, FLAGS["prompt_field"].help),
    _flag("completion_field", str | None, None, FLAGS["completion_field"].help),
    _flag("ignore", list[str] | None, None, FLAGS["ignore"].help),
    _flag("encoding", str | None, None, FLAGS["encoding"].help),
)
READING_FLAGS = (
    *FIELD_FLAGS,
    _flag(
        "objective",
        str | None,
        None,
        "sft, which is the default: of a pair, the chosen answer is scored.",
        hidden=True,
    ),
    _flag("context", int | None, None, FLAGS["context"].help),
)
SAMPLING_FLAGS = (
    _own("temperature", float, "Lower is less random; 0 takes the likeliest token.", 1),
    _own("top_k", int, "Choose among this many of the likeliest tokens; 0 for all.", 0),
    _own("top_p", float, "Choose among the likeliest tokens whose probabilities add up to this.", 1),
    _own("min_p", float, "Leave out tokens whose probability is below this times the highest.", 0),
    _own("repetition_penalty", float, "Above 1, tokens that are already in the text become less likely.", 1),
    _flag("seed", int, 0, "The same seed gives the same text."),
)
TEMPLATING = (
    _flag("chat_template", Path | None, None, FLAGS["chat_template"].help, metavar="FILE"),
    _flag("template_option", list[str] | None, None, FLAGS["template_option"].help, metavar="NAME=VALUE"),
)
LOADING_FLAGS = (
    _flag("device", str, "auto", FLAGS["device"].help),
    _flag("dtype", str | None, None, FLAGS["dtype"].help),
    _flag("code", Path | None, None, _CODE_HELP, metavar="FILE.py"),
    _flag("base", str | None, None, FLAGS["base"].help, metavar="PATH"),
    _flag("quantize", str | None, None, QUANTIZE_HELP),
    _flag("offload", str, "auto", FLAGS["offload"].help, show_default=False),
    _flag("host_memory", str | None, None, FLAGS["host_memory"].help),
)


def moved_data(data: list[Path] | None, more: list[Path] | None) -> list[Path]:
    """A flag takes one value, so the further paths of `--data A B` arrive as arguments."""
    if more and not data:
        raise InputError(f"name one run, and {more[0]} is a second; paths of data go after --data")
    return [*(data or ()), *(more or ())]


def with_flags(*added: inspect.Parameter) -> Callable[[Command], Command]:
    """Give a command these flags, which reach it as its `**` keywords."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [one for one in signature.parameters.values() if one.kind != one.VAR_KEYWORD]
        command.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in (*own, *added)}
        return command

    return decorate


def settings_flags(
    shown: Callable[[str], bool] = lambda name: True, *, defaults: bool = True
) -> Iterator[inspect.Parameter]:
    """One for each row of the table, which is None unless it is given, as a default yields to a profile.

    The help has those whose names are `shown`, and may give their `defaults`.
    """
    for field in msgspec.structs.fields(Settings):
        kind, row = get_args(field.type)
        if row.topic is None:
            continue
        description = row.help
        if not defaults:
            description = description.partition(" By default")[0]
        elif field.default is not None:
            description += f"  [default: {field.default}]"
        if kind == float | str:
            kind = str
        yield _flag(
            field.name, kind, None, description, rich_help_panel=row.topic, hidden=not shown(field.name)
        )


class CommandWithTopics(TyperCommand):
    """Its `--help` lists its flags by topic, which Typer does only in its boxed style. `train` begins with a few."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        topics: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Most used": [], "Options": []}
        rest = {parameter.name: parameter for parameter in self.get_params(ctx)}
        most_used = [rest.pop(name) for name in _MOST_USED if self.name == "train"]
        for parameter in (*most_used, *rest.values()):
            record = parameter.get_help_record(ctx)
            if record is None:
                continue
            words = [_VALUES.get(word, word) for word in record[0].split()]
            topic = getattr(parameter, "rich_help_panel", None) or "Options"
            if parameter in most_used:
                topic = "Most used"
            elif parameter.param_type_name == "argument":
                topic, words = "Arguments", words[:1]
            topics.setdefault(topic, []).append((" ".join(words), record[1]))
        for topic, records in topics.items():
            if records:
                with formatter.section(topic):
                    formatter.write_dl(records)
