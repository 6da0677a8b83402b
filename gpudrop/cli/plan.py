"""`gpudrop plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

import gpudrop as gd
from gpudrop.cli import terminal
from gpudrop.cli.options import Code, Config, From, with_settings

if TYPE_CHECKING:
    from gpudrop.runs.setup.plan import Plan

EXAMPLE = "gpudrop plan --model laptop --tokens-per-update 32768 --memory 2GB"


@with_settings
def command(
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
    terminal.result(msgspec.json.encode(plan).decode() if json else "\n".join(_lines(plan)))


def _lines(plan: "Plan") -> list[str]:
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
