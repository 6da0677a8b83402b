"""`gpudrop data`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

import gpudrop as gd
from gpudrop.cli import terminal
from gpudrop.cli.options import Config, with_data_settings
from gpudrop.flags import DEFAULT_PREVIEWS

if TYPE_CHECKING:
    from gpudrop.data.preview import Preview
    from gpudrop.data.summary import DataSummary
    from gpudrop.runs.setup.inspection import Inspection

EXAMPLE = "gpudrop data chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct"

_OPEN, _CLOSE = "«", "»"


@with_data_settings
def command(
    data: Annotated[list[Path] | None, typer.Argument(metavar="DATA", help="As for train.")] = None,
    config: Config = None,
    examples: Annotated[int, typer.Option(help="How many of the first records to show.")] = DEFAULT_PREVIEWS,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    # So that any `train` command can be looked at by changing its first word.
    code: Annotated[Path | None, typer.Option(hidden=True)] = None,
    from_run: Annotated[Path | None, typer.Option("--from", hidden=True)] = None,
    out: Annotated[Path | None, typer.Option(hidden=True)] = None,
    stop_after: Annotated[int | None, typer.Option(hidden=True)] = None,
    profile: Annotated[bool, typer.Option("--profile", hidden=True)] = False,
    **settings: Any,
) -> None:
    """Show what a run would learn from some data, without training.

    It takes the other flags of train as well.
    """
    from gpudrop.cli.meter import ReadingMeter

    with ReadingMeter() as meter:
        found = gd.inspect_data(
            data or (),
            config=config,
            examples=examples,
            reading=meter.show_bytes,
            code=code,
            from_run=from_run,
            **settings,
        )
    terminal.result(_json(found) if json else "\n".join(_lines(found)))


def summary_lines(summary: "DataSummary") -> list[str]:
    layouts = (f"{name}{f' ({files:,} files)' * (files > 1)}" for name, files in summary.layouts.items())
    left_out = f", and {summary.records_left_out:,} left out" * bool(summary.records_left_out)
    cut = _some(summary.targets_cut, "target") if summary.targets_cut else "nothing"
    return terminal.columns(
        [
            ("layout", "; ".join(layouts)),
            ("records", f"{summary.records - summary.records_left_out:,}{left_out}"),
            (
                "tokens",
                f"{summary.tokens:,}, with {summary.targets:,} targets ({summary.targets / summary.tokens:.0%})",
            ),
            ("lengths", ", ".join(f"{name} {length:,}" for name, length in summary.lengths.items())),
            ("cut off", f"{cut}, by the context of {summary.context:,}"),
            ("padding", f"{summary.padding:.1%} of {_some(summary.rows, 'row')}"),
        ]
    )


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _lines(found: "Inspection") -> Iterator[str]:
    if found.examples:
        yield f"What lies between {_OPEN} and {_CLOSE} is learned.\n"
    for example in found.examples:
        yield f"{example.source}, line {example.line:,}{', as far as one row goes' * example.is_cut}:"
        yield from (f"  {line}" for line in _marked(example).split("\n"))
        yield ""
    yield "Summary:"
    yield from summary_lines(found)
    yield from (f"\nWarning: {warning}" for warning in found.warnings)
    if found.problem:
        yield f"\n`train` would refuse this: {found.problem}"


def _marked(example: "Preview") -> str:
    """What follows the last target is not trained on."""
    text, done = "", 0
    for start, end in example.spans:
        text, done = f"{text}{example.text[done:start]}{_OPEN}{example.text[start:end]}{_CLOSE}", end
    return text or "(no target)"


def _json(found: "Inspection") -> str:
    examples = [{"text": example.text, "targets": example.targets} for example in found.examples]
    return msgspec.json.encode(msgspec.structs.asdict(found) | {"examples": examples}).decode()
