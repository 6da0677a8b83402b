"""`gpudrop plan`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

import gpudrop as gd
from gpudrop.cli import terminal
from gpudrop.cli.options import Code, Config, From, with_data_settings, with_settings
from gpudrop.flags import DEFAULT_PREVIEWS

if TYPE_CHECKING:
    from gpudrop.runs.setup.plan import Plan


@with_settings
def plan(
    data: Annotated[
        list[Path] | None, typer.Argument(metavar="DATA", help="As for train. It need not be there yet.")
    ] = None,
    from_run: From = None,
    config: Config = None,
    code: Code = None,
    ranks: Annotated[int | None, typer.Option(help="Plan one of this many processes.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    # So that any `train` command can be planned by changing its first word.
    out: Annotated[Path | None, typer.Option(hidden=True)] = None,
    stop_after: Annotated[int | None, typer.Option(hidden=True)] = None,
    **settings: Any,
) -> None:
    """Show a run's memory, and whether it fits, without a GPU.

    With no GPU here it plans for an 8 GB card, unless --device is cpu.
    """
    plan = gd.plan(data or (), config=config, ranks=ranks, code=code, from_run=from_run, **settings)
    terminal.result(msgspec.json.encode(plan).decode() if json else "\n".join(_plan_lines(plan)))


def _plan_lines(plan: "Plan") -> list[str]:
    from gpudrop.memory.budget import size

    def row(name: str, nbytes: int, remark: str = "") -> tuple[str, str, str]:
        return name, f"{size(nbytes):>11}", remark

    def limit(part: str) -> str:
        if part in plan.limits:
            return f"of {size(plan.limits[part])}"
        return f"of {size(plan.limits['state'])}, shared by the first three" if plan.limits else ""

    masks, chosen = plan.mask_bytes, ("context", "batch", "every", "lanes", "recompute")
    explicit = size(masks["explicit"])
    allowance = row("allowance", plan.allowance_bytes, "besides, for the CUDA context and libraries")
    traffic = row("traffic", plan.traffic_bytes, "that the busiest rank sends in an update")
    trained = f", of which {plan.trainable:,} train," if plan.trainable < plan.parameters else ""
    verdicts = plan.problem or "it fits", plan.idle, plan.hint
    offload = []
    if plan.offload:
        parts = ", ".join(f"{part} {size(nbytes)}" for part, nbytes in plan.host_parts.items() if nbytes)
        offload.append(
            row("host", plan.host_bytes, f"of {size(plan.host_budget_bytes)}: {parts or 'nothing'}")
        )
        if plan.modelled is not None:
            model = plan.modelled
            time = (
                f"at least, for an update, and {model.waiting:.0%} of it waiting; a model, at "
                f"{model.flops / 1e12:,.0f} TFLOP/s and {model.transfer_bytes / 1e9:.0f} GB/s each way"
            )
            offload.append(row("transfers", plan.transfer_bytes, "both ways, in an update"))
            offload.append(("time", f"{model.seconds:,.2f} s".rjust(11), time))
        offload.append(("", "", ""))
    rows = [
        *(row(part.replace("kv_", "KV "), nbytes, limit(part)) for part, nbytes in plan.parts.items()),
        row("peak", plan.peak_bytes, f"in {plan.peak_at}"),
        row("budget", plan.budget_bytes),
        *([allowance] if plan.allowance_bytes else []),
        ("", "", ""),
        *offload,
        row(
            "mask data",
            masks["fused"],
            f"fused, as in training; explicit masks would hold {explicit}",
        ),
        *([traffic] if plan.ranks > 1 else []),
        row("snapshots", plan.disk_bytes, "of disk, at most"),
        row("host peak", plan.host_estimate_bytes, "an estimate, for a run on the CPU"),
    ]
    return [
        f"{plan.parameters:,} parameters{trained} in {plan.dtype}, planned for the {plan.device}"
        + (f" of each of {plan.ranks} ranks" if plan.ranks > 1 else ""),
        " ".join(f"--{name} {getattr(plan, name)}" for name in chosen)
        + f" --offload {','.join(plan.offload)}" * bool(plan.offload),
        "",
        *terminal.columns(rows),
        "",
        *(f"{text[0].upper()}{text[1:]}." for text in verdicts if text),
    ]


if TYPE_CHECKING:
    from gpudrop.data.summary import DataSummary, Preview
    from gpudrop.runs.setup.inspection import Inspection


_OPEN, _CLOSE = "«", "»"


@with_data_settings
def data(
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
    with terminal.ReadingMeter() as meter:
        found = gd.inspect_data(
            data or (),
            config=config,
            examples=examples,
            reading=meter.show_bytes,
            code=code,
            from_run=from_run,
            **settings,
        )
    terminal.result(_json(found) if json else "\n".join(_data_lines(found)))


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


def _data_lines(found: "Inspection") -> Iterator[str]:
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


def doctor(
    all_forms: Annotated[bool, typer.Option("--all", help="Check every dtype and head size.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check the GPU, its libraries and the kernels, and say how to mend what is missing."""
    with terminal.Meter("Check") as meter:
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
