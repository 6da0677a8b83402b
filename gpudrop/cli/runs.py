"""The commands that look into runs: `replay`, `diff` and `report`."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import gpudrop as gd
from gpudrop.cli import terminal
from gpudrop.cli.options import Base, Code, Data, MoreData, OwnObjective, Run, moved_data
from gpudrop.flags import DEFAULT_DIFF_SECONDS

DIFFERENT = 1  # the status of a replay that does not match, and of two runs that are not the same


def replay(
    run: Run,
    step: Annotated[int, typer.Option(help="The update to look at.")],
    more: MoreData = None,
    data: Data = None,
    code: Code = None,
    base: Base = None,
    objective: OwnObjective = None,
    device: Annotated[str | None, typer.Option(help="auto, cuda or cpu. By default the run's.")] = None,
) -> None:
    """Compute an update again, check it against the run's log, and show what went into it."""
    with terminal.Meter("Update") as meter:
        replay = gd.replay(
            run,
            step,
            data=moved_data(data, more),
            code=code,
            base=base,
            objective=objective,
            device=device,
            progress=meter.follow,
        )
    sections = (
        "\n".join(lines(replay))
        for lines in (_batch, _samples, _worst_tokens, _gradient_norms, _tickets, _verdict)
    )
    terminal.result("\n\n".join(filter(None, sections)))
    if replay.mismatch:
        raise typer.Exit(DIFFERENT)


def _batch(replay: "gd.Replay") -> Iterator[str]:
    if replay.passages:
        yield "Batch (microbatch.row, file:line, text)"
    yield from terminal.columns(
        (f"{piece.microbatch}.{piece.row}", f"{piece.source}:{piece.line}", repr(piece.text))
        for piece in replay.passages
    )


def _samples(replay: "gd.Replay") -> Iterator[str]:
    if replay.samples:
        yield "Prompts (file:line, text) and their answers (reward, advantage, text)"
    groups = itertools.groupby(replay.samples, lambda pair: (pair[1].source, pair[1].line, pair[0]))
    for (source, line, prompt), group in groups:
        yield f"{source}:{line}  {prompt!r}"
        for _, one in group:
            cut = "" if one.ended else "  (cut short)"
            yield f"  {terminal.figure(one.reward):>8}  {one.advantage:+.3f}  {one.text!r}{cut}"


def _worst_tokens(replay: "gd.Replay") -> Iterator[str]:
    if replay.worst_tokens:
        yield "Worst tokens (loss, file:line, token, the text before it)"
        yield from terminal.columns(
            (f"{token.loss:.4f}", f"{token.source}:{token.line}", repr(token.text), repr(token.before))
            for token in replay.worst_tokens
        )


def _gradient_norms(replay: "gd.Replay") -> Iterator[str]:
    yield "Gradient norms, before clipping"
    yield from terminal.columns((name, f"{norm:.4g}") for name, norm in replay.gradient_norms.items())


def _tickets(replay: "gd.Replay") -> Iterator[str]:
    issued = [(number, ticket) for number, tickets in enumerate(replay.tickets, 1) for ticket in tickets]
    if not issued:
        yield "Dropout masks: none, as dropout is off"
        return
    first = issued[0][1]
    yield f"Dropout masks (seed {first.seed}, key {first.key:#018x})"
    yield from terminal.columns(
        (
            f"microbatch {number}",
            "" if t.layer is None else f"block {t.layer}",
            f"{t.site}",
            f"p {t.p:g}",
            f"shape {t.shape}",
            f"random numbers {t.start:,} to {t.end - 1:,}",
        )
        for number, t in issued
    )


def _verdict(replay: "gd.Replay") -> Iterator[str]:
    metrics, overflow, mismatch = replay.metrics, replay.overflow, replay.mismatch
    if metrics is None:
        yield f"Update {replay.step:,} fails on values that are NaN or infinite."
    else:
        figures = (
            f"loss {terminal.figure(metrics.loss)}, gradient norm {terminal.figure(metrics.grad_norm)}, "
            f"rate {metrics.lr:.2e}, weights' fingerprint {metrics.fingerprint}"
        )
        if metrics.skipped:
            figures += ", skipped"
        yield f"Update {replay.step:,}: {figures}"
    if overflow:
        yield (
            f"The first non-finite value is in `{overflow.output}` of the op {overflow.op}: "
            f"{', '.join([f'microbatch {overflow.microbatch}', *overflow.place])}."
        )
        if overflow.inherited:
            yield f"The weights were not finite before it began, so replay update {replay.step - 1:,} too."
    checked = replay.step - (not replay.journalled)
    if mismatch:
        yield f"Update {mismatch.step:,} does not match the journal:"
        yield from terminal.columns([("", "journal", "replay"), *mismatch.differences])
    elif checked > replay.start + 1:
        yield f"Updates {replay.start + 1:,} to {checked:,} match the journal."
    elif checked > replay.start:
        yield f"Update {checked:,} matches the journal."
    if not replay.journalled:
        yield f"The journal has no line for update {replay.step:,}."


def diff(
    first: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run.")],
    second: Annotated[
        Path, typer.Argument(metavar="OTHER", help="The folder of the run to compare it with.")
    ],
    max_seconds: Annotated[
        float,
        typer.Option(
            help="The most time to spend replaying each run, to find the first tensor that differs."
        ),
    ] = DEFAULT_DIFF_SECONDS,
    code: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.py", help="The runs' code: one file for both, or one for each."),
    ] = None,
    objective: OwnObjective = None,
) -> None:
    """Show how two runs differ, and from which update.

    The exit status is 0 if they are the same, and 1 if not.
    """
    comparison = gd.diff(first, second, max_seconds=max_seconds, code=code or (), objective=objective)
    terminal.result("\n".join(_diff_lines(comparison, first, second)))
    if not comparison.same:
        raise typer.Exit(DIFFERENT)


def _diff_lines(comparison: "gd.Comparison", first: Path, second: Path) -> Iterator[str]:
    heading = ("", first, second)
    for title, found in (("Settings", comparison.settings), ("Circumstances", comparison.circumstances)):
        if found:
            yield f"{title} that differ:"
            yield from terminal.columns([heading, *found])
    if comparison.fork is not None:
        yield f"The runs fork after update {comparison.fork:,}."
    fewer, more = sorted(comparison.updates)
    if comparison.step is not None:
        yield f"The runs first differ at update {comparison.step:,}:"
        yield from terminal.columns([heading, *comparison.figures])
    elif fewer < more:
        longer = first if comparison.updates[0] == more else second
        yield f"The runs agree through update {fewer:,}, and {longer} goes on to update {more:,}."
    elif comparison.same:
        yield f"The runs are the same through their last update, {more:,}."
    else:
        yield f"The runs agree through their last update, {more:,}."
    tensor = comparison.tensor
    if tensor:
        yield (
            f"The first tensor that differs is {tensor.name}: {tensor.differing:,} of {tensor.size:,} "
            f"elements, by up to {tensor.largest:.3g}."
        )


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="The folders of runs.")],
    out: Annotated[
        Path | None,
        typer.Option(
            help="A PNG, SVG or PDF file. By default report.png, in the run's folder, or here for several runs."
        ),
    ] = None,
) -> None:
    """Draw the loss, validation loss, gradient norm, learning rate and speed of some runs as one picture."""
    terminal.result(str(gd.report(*runs, out=out)))
