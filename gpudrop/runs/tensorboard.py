"""A run's figures as TensorBoard events."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec import UNSET

from gpudrop.base.checks import AnyPath
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import Run
from gpudrop.checkpoints.journal import Metrics, speed
from gpudrop.runs.callback import Callback


class TensorBoard(Callback):
    """Writes each update's figures to `folder`, by default `tensorboard/` in the run."""

    def __init__(self, folder: AnyPath | None = None) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError:
            raise InputError(
                "TensorBoard is not installed; from gpudrop's folder run `pip install '.[tensorboard]'`"
            ) from None
        self._folder, self._event, self._open = folder, Event, EventFileWriter
        self._closing = ExitStack()
        self._last: Metrics | None = None

    def on_start(self, run: Run, step: int) -> None:
        self._writer = self._open(str(Path(self._folder or run.folder / "tensorboard")), flush_secs=10)
        self._closing.callback(self._writer.close)
        self._last = None
        # This makes TensorBoard drop what a killed run logged past its last snapshot.
        self._write(step + 1, session_log={"status": "START"})

    def on_update(self, metrics: Metrics) -> None:
        figures = {
            name: getattr(metrics, name) for name in ("loss", "val_loss", "grad_norm", "lr", "loss_scale")
        }
        figures["tokens_per_second"] = None if self._last is None else speed(self._last, metrics)
        values = [{"tag": tag, "simple_value": value} for tag, value in figures.items() if value is not None]
        if (before := metrics.val_loss_before) is not UNSET:
            self._write(metrics.step - 1, summary={"value": [{"tag": "val_loss", "simple_value": before}]})
        self._write(metrics.step, summary={"value": values})
        self._last = metrics

    def on_end(self) -> None:
        self._closing.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, **content))
