"""`metrics.jsonl`: one line an update."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict, replace

from gpudrop.base import disk
from gpudrop.base.errors import InputError
from gpudrop.base.records import Difference, differences
from gpudrop.training.passes import Evaluation

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Metrics(msgspec.Struct, frozen=True, kw_only=True):
    """One update. A figure that was not measured, or is not finite, is None.

    `figures` are the objective's, which a line has beside the rest. Those of a validation are named as its loss is.
    """

    step: Count
    epoch: int
    loss: float | None
    grad_norm: float | None
    lr: float
    tokens: Count  # the targets trained on so far
    inputs: Count | UnsetType = UNSET  # with examples: this update's tokens, whether targets or not
    dropout_cursor: int
    fingerprint: str  # of the weights after the update
    skipped: bool
    loss_scale: float | None
    seconds: float  # of this update, without its evaluation
    val_loss: float | None = None
    val_loss_before: float | UnsetType = UNSET  # in the first update from weights that were trained elsewhere
    val_samples: dict[str, str] | UnsetType = UNSET  # the answer to each `--sample-prompt`
    val_samples_before: dict[str, str] | UnsetType = UNSET
    figures: dict[str, float | None] = {}

    def validated(self, found: Evaluation | None, when: str = "") -> "Metrics":
        """`when` is "_before" for a validation that came before the update."""
        if found is None:
            return self
        theirs = {f"val_{name}{when}": finite(value) for name, value in found.figures.items()}
        return replace(self, **{f"val_loss{when}": found.loss}, figures=self.figures | theirs)

    def unvalidated(self) -> "Metrics":
        kept = {name: value for name, value in self.figures.items() if not name.startswith("val_")}
        return replace(self, val_loss=None, val_loss_before=UNSET, figures=kept)

    def line(self) -> dict[str, Any]:
        """As the journal has it."""
        fields = {name: value for name, value in asdict(self).items() if value is not UNSET}
        figures: dict[str, Any] = fields.pop("figures")
        return fields | figures


Journal = dict[int, Metrics]  # by step, in order

_FIELDS = frozenset(Metrics.__struct_fields__)
_decode_fields = msgspec.json.Decoder(Metrics).decode


def _decode(line: str) -> Metrics:
    metrics = _decode_fields(line)
    for name, value in msgspec.json.decode(line).items():
        if name not in _FIELDS and isinstance(value, float | None):
            metrics.figures[name] = value
    return metrics


def finite(value: float) -> float | None:
    if math.isfinite(value):
        return float(value)
    return None


def check_figures(names: Iterable[str]) -> None:
    for name in names:
        if name in _FIELDS or name.startswith("val_") or name.endswith("_before"):
            raise InputError(
                f"the journal has a use of its own for {name!r}, so give that figure another name"
            )


def read_journal(path: Path, *, through: int | None = None) -> Journal:
    """Whatever follows update `through` is never parsed. Without one, a tail that a crash tore is left out."""
    with disk.failing_to("read", path):
        if not path.is_file():
            return {}
        raw = path.read_bytes()
    text = raw.decode(json.detect_encoding(raw), "replace")
    if through is None:
        text = text.partition("\0")[0]  # a power cut can leave zeros in place of what was not synced
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    journal: Journal = {}
    last = 0
    for number, line in enumerate(lines, 1):
        if through is not None and last >= through:
            break
        if not line.strip():
            continue
        try:
            metrics = _decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            if number == len(lines):  # it was cut short
                break
            raise InputError(f"{path}, line {number}: {error}; mend that line or remove it") from error
        if metrics.step <= last:
            raise InputError(
                f"{path}, line {number}: update {metrics.step:,} is out of order; remove that line"
            )
        last = metrics.step
        if through is None or last <= through:
            journal[last] = metrics
    return journal


def write_journal(path: Path, lines: Iterable[Metrics]) -> None:
    disk.write_whole(path, msgspec.json.Encoder().encode_lines(line.line() for line in lines))


def append_line(path: Path, metrics: Metrics) -> None:
    """The line lasts through a power cut once the next snapshot does."""
    disk.append(path, msgspec.json.encode(metrics.line()) + b"\n")


def disagreements(first: Metrics, second: Metrics) -> list[Difference]:
    """How two accounts of an update differ, apart from its time, its samples and a validation that only one made."""
    kept = []
    for found in differences(first.line(), second.line()):
        is_lone_validation = found.name.startswith("val_") and None in found[1:]
        if not found.name.startswith(("seconds", "val_samples")) and not is_lone_validation:
            kept.append(found)
    return kept


def validations(journal: Journal, first: int = 0) -> dict[int, float]:
    """The validation loss after each update that has one, from the `first` on. Update 0 is the start."""
    losses: dict[int, float] = {}
    for step, line in journal.items():
        if line.val_loss_before is not UNSET:
            losses[step - 1] = line.val_loss_before
        if line.val_loss is not None:
            losses[step] = line.val_loss
    return {step: loss for step, loss in losses.items() if step >= first}


def stale_validations(journal: Journal, first: int) -> int:
    """How many have followed the best, among those from update `first` on."""
    losses = list(validations(journal, first).values())
    if not losses:
        return 0
    return len(losses) - 1 - losses.index(min(losses))


def tokens_of(before: Metrics, after: Metrics) -> int:
    """Those that an update took, given the one before it. Of plain text, all but a document's first are targets."""
    if after.inputs is UNSET:
        return after.tokens - before.tokens
    return after.inputs


def speed(before: Metrics, after: Metrics) -> float | None:
    """The tokens a second of an update, given the one before it."""
    if after.step != before.step + 1 or after.seconds <= 0:
        return None
    return tokens_of(before, after) / after.seconds
