"""`metrics.jsonl`: one line an update."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict, replace

from gpudrop.base.disk import failing_to, write_whole
from gpudrop.base.errors import InputError
from gpudrop.base.records import Difference, differences

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Metrics(msgspec.Struct, frozen=True, kw_only=True):
    """One update. A figure that was not measured, or is not finite, is None."""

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

    def unvalidated(self) -> "Metrics":
        return replace(self, val_loss=None, val_loss_before=UNSET)


Journal = dict[int, Metrics]  # by step, in order

_decode = msgspec.json.Decoder(Metrics).decode


def read_journal(path: Path, *, through: int | None = None) -> Journal:
    """A last line that a crash cut short is left out, and whatever follows update `through` is never parsed."""
    with failing_to("read", path):
        raw = path.read_bytes() if path.is_file() else b""
    lines = (
        raw.decode(json.detect_encoding(raw), "replace").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    )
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
            if number == len(lines):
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
    write_whole(path, msgspec.json.Encoder().encode_lines(lines))


def append_line(path: Path, metrics: Metrics) -> None:
    """The line is handed to the system at once, so a reader or a killed process never waits on a buffer."""
    with failing_to("write", path), path.open("ab") as file:
        file.write(msgspec.json.encode(metrics) + b"\n")


def disagreements(first: Metrics, second: Metrics) -> list[Difference]:
    """How two accounts of an update differ, apart from its time and a validation that only one of them made."""
    return [
        found
        for found in differences(asdict(first), asdict(second))
        if found.name != "seconds" and not (found.name.startswith("val_") and {None, UNSET} & {*found[1:]})
    ]


def validations(journal: Journal, first: int = 0) -> dict[int, float]:
    """The validation loss after each update that has one, from the `first` on. Update 0 is the start."""
    losses: dict[int, float] = {}
    for step, line in journal.items():
        if line.val_loss_before is not UNSET:
            losses[step - 1] = line.val_loss_before
        if line.val_loss is not None:
            losses[step] = line.val_loss
    return {step: loss for step, loss in losses.items() if step >= first}


def tokens_of(before: Metrics, after: Metrics) -> int:
    """Those that an update took, given the one before it. Of plain text, all but a document's first are targets."""
    return after.tokens - before.tokens if after.inputs is UNSET else after.inputs


def speed(before: Metrics, after: Metrics) -> float | None:
    """The tokens a second of an update, given the one before it."""
    follows = after.step == before.step + 1 and after.seconds > 0
    return tokens_of(before, after) / after.seconds if follows else None
