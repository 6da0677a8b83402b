"""What a person sees of a run while it trains, and when it stops."""

import itertools
import textwrap
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean

from msgspec import UNSET

from gpudrop.base.errors import GpudropError, NonFiniteError
from gpudrop.base.phases import phase
from gpudrop.checkpoints.folder import JOURNAL, RECORD, Run, run_tokenizer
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
from gpudrop.model.architecture import Architecture
from gpudrop.parallel.launch import launched
from gpudrop.runs.callbacks import Callback
from gpudrop.runs.untrained import named
from gpudrop.training.peak import peak_tokens_a_second

_SPEED_UPDATES = 20  # the speed is taken over this many


class Display(Callback):
    def __init__(self, device: str | None, code: object = None) -> None:
        self._reading, self._meter = ReadingMeter(), Meter("Update")
        self._reference = Meter("Reference scores for pair")
        self._recent: deque[Metrics] = deque(maxlen=_SPEED_UPDATES + 1)
        self._device, self._code = device, code
        self._run: Run | None = None
        self._saved = 0
        self._data = self._objective = ""
        self._sources: list[str] = []  # the names of those of a mix
        self._peak = 0.0  # tokens a second, if that is known

    def follow(self, training: Callable[[], Run]) -> Run:
        """Run `training`, which has this among its callbacks, and say how it ended."""
        try:
            with (
                phase("Preparing the run"),
                terminal.never_silent(),
                self._reading,
                self._reference,
                self._meter,
            ):
                run = training()
        except (KeyboardInterrupt, SystemExit):
            terminal.note(f"Interrupted. {self._summary() if self._run else 'Nothing was changed.'}")
            raise
        except GpudropError as error:
            # A branch that failed before its first update has been discarded.
            is_kept = self._run is not None and (self._run.folder / RECORD).exists()
            if self._saved and is_kept and not isinstance(error, NonFiniteError):
                terminal.note(self._summary())
            raise
        with suppress(terminal.OutputError):  # the result is the run, and that is saved
            terminal.result(self._summary() if self._run else f"{run.folder} has already got that far")
        self._note_lack_of_signal()
        steps = run.record.settings.steps or 0
        if self._run is None and steps in Snapshots(run).steps():
            longer = run.command("train --from", "--steps", 2 * steps, code=self._code)
            terminal.note(f"To train it further: {longer}")
        return run

    @property
    def finished(self) -> bool:
        return self._run is not None and self._saved == self._run.record.settings.steps

    def on_read(self, done: int, total: int) -> None:
        self._reading.show_bytes(done, total)

    def on_data(self, summary: DataSummary) -> None:
        # Of plain text, the count of its tokens says all.
        if summary.layouts.keys() - {Form.TEXT, Form.TOKENS}:
            self._data = "".join(f"      {line}\n" for line in summary_lines(summary))

    def on_prepare(self, done: int, total: int) -> None:
        self._reading.stop()
        self._reference.follow(done, total)

    def on_start(self, run: Run, step: int) -> None:
        self._reading.stop()
        self._reference.stop()
        self._run, self._saved = run, step
        record, settings = run.record, run.record.settings
        self._objective = record.recipe.objective.kind or ""
        if settings.mix:
            self._sources = _sources(record)
            shares = [float(share) for share in settings.mix.split(",")]
            for name, share in zip(self._sources, shares, strict=True):
                self._data += f"        {share / sum(shares):.1%} from {name}\n"
        terminal.note_device(self._device or settings.device)
        ranks = launched().size
        if ranks == 2 and cut_blocks(settings.cut):
            terminal.note(f"Shared: by 2 processes, with blocks {settings.cut} on the second")
        elif ranks > 1:
            terminal.note(f"Shared: by {ranks} processes, with --lanes {settings.lanes}")
        terminal.note(
            f"Model:  {_model(record)}\n{_rows(run)}Data:   {_data(record)}\n{self._data}Run:    {_updates(run, step)}"
        )
        # The count of FLOPs is that of the built-in decoder, with every weight trained.
        if not (record.code or settings.freeze or record.adaptation):
            device = record.environment_of(step + 1).get("device", "")
            peak = peak_tokens_a_second(device, settings.dtype, record.config, settings.context or 0)
            self._peak = ranks * (peak or 0)
        self._meter.start(settings.steps or 0, step)

    def on_update(self, metrics: Metrics) -> None:
        if metrics.val_loss_before is not UNSET:
            terminal.note(self._validation(metrics, "_before"))
        _show_samples(metrics.val_samples_before or {})
        self._recent.append(metrics)
        pairs = list(itertools.pairwise(self._recent))
        seconds = sum(after.seconds for _, after in pairs)
        own = [
            f"{name} {_short(value)}  "
            for name, value in metrics.unvalidated().figures.items()
            if "/" not in name
        ]
        rate = f"rate {metrics.lr:.2e}"
        figures = "".join(own)
        if _has_no_signal(metrics):
            figures += rate
        else:
            figures += f"loss {terminal.figure(metrics.loss)}  {rate}  "
            figures += f"gradient norm {terminal.figure(metrics.grad_norm)}"
        if seconds:
            speed = sum(itertools.starmap(tokens_of, pairs)) / seconds
            figures += f"  {speed:,.0f} tokens/s"
            if self._peak:
                figures += f"  {speed / self._peak:.0%} of peak"
        self._meter.show(metrics.step, figures)
        if metrics.val_loss is not None:
            terminal.note(self._validation(metrics))
        _show_samples(metrics.val_samples or {})

    def on_save(self, step: int) -> None:
        self._saved = step

    def _note_lack_of_signal(self) -> None:
        shares = [metrics.figures.get("no_signal") or 0 for metrics in self._recent]
        if shares and fmean(shares) > 0.5:
            terminal.note(
                f"In the last {terminal.counted(len(shares), 'update')}, {fmean(shares):.0%} of the prompts gave no "
                "signal to learn from: all the answers to each scored the same. The task may be too easy or too hard."
            )

    def _judged(self, loss: float) -> tuple[str, str]:
        """What a validation measures, and its figure."""
        if self._objective == "grpo":
            return "reward", f"{-loss:.4f}"
        return "loss", f"{loss:.4f}"

    def _validation(self, metrics: Metrics, when: str = "") -> str:
        """`when` is "_before" for the one before the update."""
        what, *parts = self._judged(metrics.line()[f"val_loss{when}"])
        for key, value in metrics.figures.items():
            if key == "val_accuracy_before" and metrics.step == 1 and self._objective == "dpo":
                continue  # DPO starts from its reference, so every pair is a tie
            name = key.removeprefix("val_").removesuffix("_before")
            if key == f"val_{name}{when}" and name != what:
                if name.startswith(f"{what}/"):
                    parts.append(f"{self._sources[int(name.partition('/')[2]) - 1]} {terminal.figure(value)}")
                else:
                    parts.append(f"{name} {_short(value)}")
        return f"Validation {what} {when[1:] or 'after'} update {metrics.step:,}: {', '.join(parts)}"

    def _summary(self) -> str:
        """What is on the disk, and how to go on if the run is not finished."""
        assert self._run is not None
        folder = self._run.folder
        if not self._recent or self._recent[-1].step != self._saved:
            text = f"The last snapshot of {folder} is from after update {self._saved:,}"
        else:
            last = self._recent[-1]
            text = f"Saved {folder} after update {last.step:,}: "
            if _has_no_signal(last):
                text += "no signal in that update"
            else:
                text += f"loss {terminal.figure(last.loss)}"
            if last.val_loss is not None:
                text += ", validation {} {}".format(*self._judged(last.val_loss))
                # There is one for the start if the run began from weights that had been trained.
                start = self._run.record.start.updates
                before = validations(read_journal(folder / JOURNAL, through=start + 1)).get(start)
                if before is not None:
                    text += f", from {self._judged(before)[1]} at the start"
        worse = Snapshots(self._run).worse_than_best(self._saved)
        if worse:
            text += f"\n{worse[0].upper()}{worse[1:]}"
        if self.finished:
            return text
        if Snapshots(self._run).has_lost_patience(self._saved):
            stale = terminal.counted(self._run.record.settings.patience or 0, "validation")
            command = self._run.command("resume", "--patience", 0, code=self._code)
            return f"{text}\nIt stopped early, as {stale} in a row did not improve. To go on: {command}"
        return f"{text}\nTo go on: {self._run.command('resume', code=self._code)}"


def _has_no_signal(metrics: Metrics) -> bool:
    """Of GRPO: the answers to each prompt all scored the same, so the update had no loss."""
    return metrics.figures.get("no_signal") == 1


def _show_samples(answers: dict[str, str]) -> None:
    for prompt, answer in answers.items():
        terminal.note(textwrap.indent(prompt, "  > ") + "\n" + textwrap.indent(answer or "(nothing)", "    "))


def _short(value: float | None) -> str:
    if value is None:
        return terminal.figure(value)
    return f"{value:.3g}"


def _model(record: Record) -> str:
    settings = record.settings
    if record.code:
        text = f"{settings.model} built by {record.code.name}, {record.code.parameters:,} parameters"
    else:
        text = f"{settings.model}, {record.config.parameter_count:,} parameters"
    if record.adaptation:
        if record.adaptation.quantization:
            text += " in " + record.adaptation.quantization.kind.replace("nf4", "NF4")
        if not record.code:  # the count that `plan` gives
            whole = Architecture(record.config, adapter=record.adaptation.adapter).parameter_count
            text += f", and {whole:,}"
        text += f" with adapters of rank {record.adaptation.adapter.rank}"
    elif settings.freeze:
        text += f" with {' and '.join(settings.freeze)} frozen"
    return f"{text}, {settings.dtype}"


def _rows(run: Run) -> str:
    adaptation = run.record.adaptation
    if adaptation is None or not adaptation.adapter.new_rows:
        return ""
    tokens = named(adaptation.adapter.tokens, run_tokenizer(run))
    return f"        The adapter also trains the embeddings of {tokens}\n"


def _data(record: Record) -> str:
    files = record.settings.data
    source = terminal.counted(len(files), "file") if files else Manual.path
    held_out = record.validation.tokens if record.validation else 0
    return f"{source}, {record.training.tokens:,} tokens to train on and {held_out:,} to validate"


def _sources(record: Record) -> list[str]:
    names, first = [], 0
    for count in record.recipe.data.counts:
        names.append(record.sources[first].name)
        if count > 1:
            names[-1] += f" and {count - 1:,} more"
        first += count
    return names


def _updates(run: Run, step: int) -> str:
    settings, parent = run.record.settings, run.record.parent
    batch, tokens = settings.batch or 1, terminal.counted(settings.context or 0, "token")
    text = f"{run.folder}, {terminal.counted(settings.steps or 0, 'update')}"
    if settings.generations:  # the answers decide how many rows an update has
        text += f" in microbatches of {terminal.counted(batch, 'row')} of {tokens}"
    else:
        text += f" of {terminal.counted(settings.every * batch, 'row')} of {tokens}"
        if settings.every > 1:
            text += f" in {settings.every:,} microbatches"
    text += f", recompute {settings.recompute}"
    if settings.generations:
        prompts = terminal.counted(settings.every * batch, "prompt")
        text += f", by GRPO with {settings.generations} answers of up to {settings.max_tokens:,} tokens to {prompts}"
    if settings.objective == "dpo":
        text += f", by DPO with beta {settings.dpo_beta:g}"
    if settings.eval_every and run.record.validation:
        text += f", validating every {settings.eval_every:,}"
    if step:
        text += f", going on after update {step:,}"
    elif parent:
        text += ", from the start"
    if parent and step == run.record.start.updates:
        text += f" of {parent.address}"
    return text
