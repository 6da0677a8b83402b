"""The commands that look ahead, before anything is trained: `plan`, `data` and `doctor`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

import gpudrop as gd
from gpudrop.cli import options, terminal
from gpudrop.flags import DATA, DEFAULT_PREVIEWS, FLAGS, RECORDS

if TYPE_CHECKING:
    from gpudrop.data.summary import DataSummary, Preview
    from gpudrop.runs.plan import Inspection, Plan


_OPEN, _CLOSE = "«", "»"
_PARTS = {"moments": "the optimizer's state", "workspace": "temporary buffers"}


@options.with_flags(*options.settings_flags())
def plan(
    data: Annotated[
        list[Path] | None, typer.Argument(metavar="DATA", help="As for train. The files need not exist yet.")
    ] = None,
    from_run: options.From = None,
    config: options.Config = None,
    code: options.Code = None,
    ranks: Annotated[
        int | None, typer.Option(help="Plan for this many processes, with one GPU each.")
    ] = None,
    json: options.Json = False,
    # So that any `train` command can be planned by changing its first word.
    out: Annotated[Path | None, typer.Option(hidden=True)] = None,
    stop_after: Annotated[int | None, typer.Option(hidden=True)] = None,
    **settings: Any,
) -> None:
    """Show a run's memory, and whether it fits, without a GPU.

    With no GPU here it plans for an 8 GB card, unless --device is cpu.
    """
    with terminal.waiting("Planning the run"):
        plan = gd.plan(data or (), config=config, ranks=ranks, code=code, from_run=from_run, **settings)
    if json:
        terminal.json_result(plan)
    else:
        terminal.result("\n".join(_plan_lines(plan)))


def _has_no_card(plan: "Plan") -> bool:
    """Whether it is for a GPU that is not here, with a budget that is not the 8 GB card's."""
    from gpudrop.memory.budget import CORE_8GB, DESIGN_CARD, Budget

    usual = Budget.of(DESIGN_CARD).total, CORE_8GB.total
    return plan.device == DESIGN_CARD.name and plan.budget_bytes not in usual


def _plan_lines(plan: "Plan") -> Iterator[str]:
    heading = f"{plan.parameters:,} parameters"
    if plan.trainable < plan.parameters:
        heading += f", of which {plan.trainable:,} train,"
    heading += f" in {plan.dtype}, planned for the "
    heading += "--memory budget" if _has_no_card(plan) else plan.device
    if plan.ranks > 1:
        heading += f" of each of {plan.ranks} processes"
    chosen = [
        f"--{name} {getattr(plan, name)}" for name in ("context", "batch", "every", "lanes", "recompute")
    ]
    if plan.offload:
        chosen.append(f"--offload {','.join(plan.offload)}")
    yield from (heading, " ".join(chosen), "", *terminal.columns(_plan_rows(plan)), "")
    for verdict in (plan.problem or "it fits", plan.idle, plan.hint):
        if verdict:
            yield f"{verdict[0].upper()}{verdict[1:]}."


def _plan_rows(plan: "Plan") -> Iterator[tuple[str, str, str]]:
    from gpudrop.memory.budget import DESIGN_CARD, GB, Budget, size

    def row(name: str, nbytes: int, remark: str = "") -> tuple[str, str, str]:
        return name, f"{size(nbytes):>11}", remark

    for part, nbytes in plan.parts.items():
        remark = _PARTS.get(part, "")
        if part in plan.limits:
            remark = f"of {size(plan.limits[part])}"
        elif plan.limits:
            remark = f"of {size(plan.limits['state'])}, shared by the first three"
        yield row(part.replace("kv_", "KV "), nbytes, remark)
    yield row("peak", plan.peak_bytes, f"in {plan.peak_at}")
    remark = ""
    if _has_no_card(plan):
        more = 8 - Budget.of(DESIGN_CARD).total / GB
        remark = f"a card needs about {more:.1f} GB more than its budget, the allowance included"
    yield row("budget", plan.budget_bytes, remark)
    if plan.allowance_bytes:
        yield row(
            "allowance", plan.allowance_bytes, "on top of the budget, for the CUDA context and libraries"
        )
    yield "", "", ""
    if plan.offload or plan.host_bytes:
        parts = ", ".join(f"{part} {size(nbytes)}" for part, nbytes in plan.host_parts.items() if nbytes)
        yield row("host", plan.host_bytes, f"of {size(plan.host_budget_bytes)} of RAM: {parts or 'nothing'}")
        if plan.modelled is not None:
            model = plan.modelled
            time = (
                f"or more for an update, {model.waiting:.0%} of it waiting for transfers; estimated for "
                f"{model.flops / 1e12:,.0f} TFLOP/s and {model.transfer_bytes / 1e9:.0f} GB/s each way"
            )
            yield row("transfers", plan.transfer_bytes, "to and from the GPU in each update")
            yield "time", f"{model.seconds:,.2f} s".rjust(11), time
        yield "", "", ""
    remark = ""
    if plan.mask_bytes["explicit"]:
        remark = f"made again when needed; storing them would take {size(plan.mask_bytes['explicit'])}"
    yield row("dropout masks", plan.mask_bytes["fused"], remark)
    if plan.ranks > 1:
        yield row("traffic", plan.traffic_bytes, "sent by the busiest process in each update")
    yield row("snapshots", plan.disk_bytes, "of disk, at most")
    yield row("host peak", plan.host_estimate_bytes, "of RAM, estimated, if the run is on the CPU")


# The help shows only the settings that decide the tokens.
@options.with_flags(
    *options.settings_flags(lambda name: name == "model" or FLAGS[name].topic in (DATA, RECORDS))
)
def data(
    data: Annotated[list[Path] | None, typer.Argument(metavar="DATA", help="As for train.")] = None,
    config: options.Config = None,
    examples: Annotated[int, typer.Option(help="How many of the first records to show.")] = DEFAULT_PREVIEWS,
    json: options.Json = False,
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
    settings |= {"config": config, "code": code, "from_run": from_run}
    with terminal.ReadingMeter() as meter:
        found = gd.inspect_data(data or (), examples=examples, reading=meter.show_bytes, **settings)
    if json:
        shown = [{"text": example.text, "targets": example.targets} for example in found.examples]
        terminal.json_result(msgspec.structs.asdict(found) | {"examples": shown})
    else:
        terminal.result("\n".join(_data_lines(found)))


def summary_lines(summary: "DataSummary") -> list[str]:
    layouts = []
    for name, files in summary.layouts.items():
        if files > 1:
            name += f" ({files:,} files)"
        layouts.append(name)
    records = f"{summary.records - summary.records_left_out:,}"
    if summary.examples_added:
        examples = summary.records - summary.records_left_out + summary.examples_added
        records = (
            f"{summary.records:,}, which make {examples:,} examples, as the template rewrites earlier turns"
        )
    if summary.records_left_out:
        records += f", and {summary.records_left_out:,} left out"
    cut = terminal.counted(summary.targets_cut, "target") if summary.targets_cut else "nothing"
    share = summary.targets / summary.tokens
    rows = {
        "layout": "; ".join(layouts),
        "records": records,
        "tokens": f"{summary.tokens:,}, with {summary.targets:,} targets to learn ({share:.0%})",
        "lengths": ", ".join(f"{name} {length:,}" for name, length in summary.lengths.items()),
        "cut off": f"{cut}, by the context of {summary.context:,}",
        "padding": f"{summary.padding:.1%} of {terminal.counted(summary.rows, 'row')}",
    }
    if not summary.targets:  # prompts, whose answers are yet to be sampled
        rows = {name: rows[name] for name in ("layout", "records", "lengths")}
    return terminal.columns(rows.items())


def _data_lines(found: "Inspection") -> Iterator[str]:
    if found.examples and found.targets:
        yield f"What lies between {_OPEN} and {_CLOSE} is learned.\n"
    for example in found.examples:
        place = f"{example.source}, line {example.line:,}"
        if example.is_cut:
            place += ", cut off at the context"
        yield f"{place}:"
        text = _marked(example) if found.targets else example.text  # a prompt, whose answer is yet to come
        yield from (f"  {line}" for line in text.split("\n"))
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
        text += f"{example.text[done:start]}{_OPEN}{example.text[start:end]}{_CLOSE}"
        done = end
    return text or "(nothing to learn)"


def doctor(
    all_forms: Annotated[bool, typer.Option("--all", help="Check every dtype and head size.")] = False,
    json: options.Json = False,
) -> None:
    """Check the GPU, its libraries and the kernels, and say how to fix what is missing."""
    from gpudrop.backend.select import why_no_cuda

    with terminal.Meter("Check") as meter:
        diagnosis = gd.doctor(all_forms=all_forms, progress=meter.follow)
    if json:
        terminal.json_result(diagnosis)
    else:
        for name, fact in diagnosis.facts.items():
            terminal.result(f"{name:9}{fact}")
        if diagnosis.passed:
            terminal.result(
                f"{'kernels':9}{len(diagnosis.passed)} match NumPy, and give identical results when run again"
            )
        for problem in diagnosis.problems:
            terminal.result(f"Problem: {problem}")
        if why_no_cuda():
            terminal.result("Without a GPU that it can use, gpudrop will train on the CPU.")
    if diagnosis.problems:
        raise typer.Exit(1)
