"""What a person sees of a run while it trains, and when it stops."""

import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from msgspec import UNSET

from gpudrop.base.errors import GpudropError, NonFiniteError
from gpudrop.checkpoints.folder import JOURNAL, Run
from gpudrop.checkpoints.journal import Metrics, read_journal, tokens_of, validations
from gpudrop.checkpoints.record import Record
from gpudrop.checkpoints.snapshots import Snapshots
from gpudrop.cli import terminal
from gpudrop.cli.planning import summary_lines
from gpudrop.cli.terminal import Meter, ReadingMeter
from gpudrop.data.read.files import Manual
from gpudrop.data.read.records import Form
from gpudrop.data.summary import DataSummary
from gpudrop.flags import cut_blocks
from gpudrop.parallel.launch import launched
from gpudrop.runs.callback import Callback
from gpudrop.training.peak import peak_tokens_a_second

_SPEED_UPDATES = 20  # the speed is taken over this many


class Display(Callback):
    def __init__(self, device: str | None, code: object = None) -> None:
        self._reading, self._meter, self._device = ReadingMeter(), Meter("Update"), device
        self._recent: deque[Metrics] = deque(maxlen=_SPEED_UPDATES + 1)
        self._code = code
        self._run: Run | None = None
        self._saved = 0
        self._data = ""
        self._peak: float | None = None

    def follow(self, training: Callable[[], Run]) -> Run:
        """Run `training`, which has this among its callbacks, and say how it ended."""
        try:
            with self._reading, self._meter:
                run = training()
        except (KeyboardInterrupt, SystemExit):
            terminal.note(f"Interrupted. {self._summary() if self._run else 'Nothing was changed.'}")
            raise
        except GpudropError as error:
            if self._saved and not isinstance(error, NonFiniteError):
                terminal.note(self._summary())
            raise
        with suppress(terminal.OutputError):  # the result is the run, and that is saved
            terminal.result(self._summary() if self._run else f"{run.folder} has already got that far")
        if self._run is None and (steps := run.record.settings.steps or 0) in Snapshots(run).steps():
            longer = run.command("train --from", "--steps", 2 * steps, code=self._code)
            terminal.note(f"To train it further: {longer}")
        return run

    @property
    def finished(self) -> bool:
        return self._run is not None and self._saved == self._run.record.settings.steps

    def on_read(self, done: int, total: int) -> None:
        self._reading.show_bytes(done, total)

    def on_data(self, summary: DataSummary) -> None:
        if summary.layouts.keys() - {
            Form.TEXT,
            Form.TOKENS,
        }:  # of plain text, the count of its tokens says all
            self._data = "".join(f"      {line}\n" for line in summary_lines(summary))

    def on_start(self, run: Run, step: int) -> None:
        self._reading.stop()
        self._run, self._saved = run, step
        record, settings = run.record, run.record.settings
        source = f"{len(settings.data)} file{'s' * (len(settings.data) > 1)}"
        terminal.note_device(self._device or settings.device)
        if (ranks := launched().size) > 1:
            cut = cut_blocks(settings.cut) if ranks == 2 else None
            sharing = (
                f"cut at blocks {settings.cut}"
                if cut
                else f"sharing the lanes of an update ({settings.lanes})"
            )
            terminal.note(f"Ranks:  {ranks}, {sharing}")
        terminal.note(
            f"Model:  {_model(record)}, {settings.dtype}\n"
            f"Data:   {source if settings.data else Manual.path}, {record.training.tokens:,} tokens to train on and "
            f"{record.validation.tokens if record.validation else 0:,} to validate\n"
            f"{self._data}Run:    {run.folder}, {settings.steps:,} update{'s' * (settings.steps != 1)} of "
            f"{settings.every} x {settings.batch} x {settings.context} tokens, recompute {settings.recompute}"
            + (f", going on after update {step:,}" if step else ", from the start" * bool(record.parent))
            + (f" of {record.parent.address}" if record.parent and step == record.start.updates else "")
        )
        device = record.environment_of(step + 1).get("device", "")
        peak = peak_tokens_a_second(device, settings.dtype, record.config, settings.context or 0)
        # The count of FLOPs is that of the built-in decoder, with every weight trained.
        self._peak = None if record.code or settings.freeze or record.adaptation else peak and peak * ranks
        self._meter.start(settings.steps or 0, step)

    def on_update(self, metrics: Metrics) -> None:
        if metrics.val_loss_before is not UNSET:
            terminal.note(f"Validation loss before update {metrics.step:,}: {metrics.val_loss_before:.4f}")
        self._recent.append(metrics)
        pairs = list(itertools.pairwise(self._recent))
        seconds = sum(after.seconds for _, after in pairs)
        speed = sum(itertools.starmap(tokens_of, pairs)) / seconds if seconds else 0
        self._meter.show(
            metrics.step,
            f"loss {terminal.figure(metrics.loss)}  rate {metrics.lr:.2e}  "
            f"gradient norm {terminal.figure(metrics.grad_norm)}"
            + (f"  {speed:,.0f} tokens/s" if seconds else "")
            + (f"  {speed / self._peak:.0%} of peak" if seconds and self._peak else ""),
        )
        if metrics.val_loss is not None:
            terminal.note(f"Validation loss after update {metrics.step:,}: {metrics.val_loss:.4f}")

    def on_save(self, step: int) -> None:
        self._saved = step

    def _summary(self) -> str:
        """What is on the disk, and how to go on if the run is not finished."""
        assert self._run is not None
        folder, last = self._run.folder, self._recent[-1] if self._recent else None
        if last is None or last.step != self._saved:
            text = f"The last snapshot of {folder} is from after update {self._saved:,}"
        else:
            validation = "" if last.val_loss is None else f", validation loss {last.val_loss:.4f}"
            text = f"Saved {folder} after update {last.step:,}: loss {terminal.figure(last.loss)}{validation}"
            if validation and (before := self._first_validation()) is not None:
                text += f", from {before:.4f} at the start"
        if worse := Snapshots(self._run).worse_than_best(self._saved):
            text += f"\n{worse[0].upper()}{worse[1:]}"
        if self.finished:
            return text
        return f"{text}\nTo go on: {self._run.command('resume', code=self._code)}"

    def _first_validation(self) -> float | None:
        """Of weights that the run began from, if they had been trained."""
        assert self._run is not None
        start = self._run.record.start.updates
        return validations(read_journal(self._run.folder / JOURNAL, through=start + 1)).get(start)


def _model(record: Record) -> str:
    settings, code = record.settings, record.code
    size = f"{code.parameters if code else record.config.parameter_count:,} parameters"
    frozen = f" with {' and '.join(settings.freeze)} frozen" if settings.freeze else ""
    if adapted := record.adaptation:
        frozen = f"{' in NF4' * bool(adapted.quantization)} with adapters of rank {adapted.adapter.rank}"
    return f"{settings.model}{f' built by {code.name}' if code else ''}, {size}{frozen}"
