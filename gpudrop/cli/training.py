"""The commands that train: `train` and `resume`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import gpudrop as gd
from gpudrop.cli import options, terminal
from gpudrop.flags import FLAGS


@options.with_flags(*options.settings_flags())
def train(
    data: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="DATA",
            help="Files, folders, globs or hf://datasets/owner/name: text, JSONL, CSV, Parquet or token ids.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new or empty folder for the run. By default a fresh one in runs/.")
    ] = None,
    from_run: options.From = None,
    config: options.Config = None,
    code: options.Code = None,
    stop_after: options.StopAfter = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="At the end, show where an update's time goes.")
    ] = False,
    **settings: Any,
) -> None:
    """Fine-tune a model on your data, or train one from scratch.

    With no data it trains on the manual that comes with Python, and ends with a sample.
    """
    from gpudrop.cli.display import Display
    from gpudrop.runs.callbacks import Profile
    from gpudrop.runs.config_file import with_config

    given = with_config(config, code=code, from_run=from_run, **settings)
    if "from_run" not in given:
        given.setdefault("device", "auto")
    display = Display(given.get("device"), given.get("code"))
    tables: list[str] = []
    callbacks: list[gd.Callback] = [display]
    if profile or given.get("profile"):
        callbacks.append(Profile(tables.append))
    run = display.follow(
        lambda: gd.train(
            data or (),
            out=out,
            from_run=from_run,
            config=config,
            stop_after=stop_after,
            callbacks=callbacks,
            code=code,
            profile=False,  # its tables would come before the summary
            **settings,
        )
    )
    used = run.record.settings
    with suppress(terminal.OutputError):
        for table in tables:
            terminal.result(f"\n{table}")
        if not used.data and display.finished:
            terminal.result("\nA sample of what it learned:\n")
            text = gd.sample(
                run,
                temperature=0.7,
                seed=used.seed,
                device=used.device,
                dtype=used.dtype,
                code=given.get("code"),
            )
            terminal.stream(text)


# The settings that it cannot change are hidden, and are there to be refused with advice.
@options.with_flags(
    *options.settings_flags(
        lambda name: FLAGS[name].changeable or name in ("objective", "reward"), defaults=False
    )
)
def resume(
    run: options.Run,
    more: options.MoreData = None,
    data: options.Data = None,
    code: options.Code = None,
    stop_after: options.StopAfter = None,
    allow_drift: Annotated[
        bool,
        typer.Option(
            "--allow-drift",
            help="Go on even if the device, a library or the way the data is read has changed. The results "
            "are then no longer identical to those of an uninterrupted run.",
        ),
    ] = False,
    **settings: Any,
) -> None:
    """Continue a run from its last snapshot, with exactly the results of an uninterrupted run.

    Settings that you leave out keep the run's values.
    """
    from gpudrop.cli.display import Display

    display = Display(settings["device"], code)
    display.follow(
        lambda: gd.resume(
            run,
            data=options.moved_data(data, more),
            code=code,
            stop_after=stop_after,
            allow_drift=allow_drift,
            callbacks=[display],
            **settings,
        )
    )
