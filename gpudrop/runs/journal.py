"""`metrics.jsonl`: one line an update."""

from pathlib import Path

import msgspec

from gpudrop.errors import InputError


class Metrics(msgspec.Struct, frozen=True, kw_only=True):
    """One update. A figure that was not measured, or is not finite, is None."""

    step: int
    epoch: int
    loss: float | None
    grad_norm: float | None
    lr: float
    tokens: int  # the targets trained on so far
    dropout_cursor: int
    fingerprint: str  # of the weights after the update
    skipped: bool
    loss_scale: float | None
    seconds: float  # of this update, without its evaluation
    val_loss: float | None = None


class Journal:
    """Each line is handed to the system whole, so a reader or a killed process never waits on a buffer."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.last_step = 0

    def append(self, metrics: Metrics) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(msgspec.json.encode(metrics) + b"\n")
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}") from error
        self.last_step = metrics.step
