"""What a person sees of a run while it trains."""

from collections import deque

from gpudrop.cli import terminal
from gpudrop.cli.meter import Meter
from gpudrop.runs.folder import Run
from gpudrop.runs.journal import Metrics
from gpudrop.runs.loop import Callback

_SPEED_UPDATES = 20  # the speed is taken over this many


class Display(Callback):
    def __init__(self, meter: Meter, device: str) -> None:
        self._meter, self._device = meter, device
        self._recent: deque[tuple[int, float]] = deque(maxlen=_SPEED_UPDATES)
        self._run: Run | None = None
        self._last: Metrics | None = None

    def on_start(self, run: Run) -> None:
        self._run = run
        record, settings = run.record, run.record.settings
        source = f"{len(settings.data)} file{'s' * (len(settings.data) > 1)}"
        terminal.note_device(self._device)
        terminal.note(
            f"Model:  {settings.model}, {record.config.parameter_count:,} parameters, {settings.dtype}\n"
            f"Data:   {source if settings.data else 'the manual that comes with Python'}, "
            f"{record.training.tokens:,} tokens to train on and "
            f"{record.validation.tokens if record.validation else 0:,} to validate\n"
            f"Run:    {run.folder}, {settings.steps:,} updates of "
            f"{settings.every} x {settings.batch} x {settings.context} tokens"
        )
        self._meter.start(settings.steps or 0)

    def on_update(self, metrics: Metrics) -> None:
        self._recent.append((metrics.tokens - (self._last.tokens if self._last else 0), metrics.seconds))
        self._last = metrics
        tokens, seconds = map(sum, zip(*self._recent, strict=True))
        self._meter.show(
            metrics.step,
            f"loss {_figure(metrics.loss)}  rate {metrics.lr:.2e}  "
            f"gradient norm {_figure(metrics.grad_norm)}  {tokens / seconds:,.0f} tokens/s",
        )
        if metrics.val_loss is not None:
            terminal.note(f"Validation loss after update {metrics.step:,}: {metrics.val_loss:.4f}")

    def summary(self) -> str:
        """Where the run got to."""
        if self._run is None or self._last is None:
            return "Nothing was saved, as no update was made."
        last = self._last
        validation = "" if last.val_loss is None else f", validation loss {last.val_loss:.4f}"
        return f"Saved {self._run.folder} after update {last.step:,}: loss {_figure(last.loss)}{validation}"


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.4f}"
