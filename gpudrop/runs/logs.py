"""`--log`: the journal's figures and samples, for TensorBoard and for Weights & Biases."""

import time
import uuid
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from gpudrop.base import disk
from gpudrop.base.checks import AnyPath
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import TENSORBOARD, WANDB, Run
from gpudrop.checkpoints.journal import Metrics, speed
from gpudrop.flags import FLAGS
from gpudrop.runs.callbacks import Callback


def logs_of(names: str | None) -> list[Callback]:
    kinds: dict[str, type[Callback]] = {"tensorboard": TensorBoard, "wandb": WandB}
    return [kinds[name]() for name in (names or "").split(",") if name]


class _Log(Callback, ABC):
    """What was measured before an update belongs to the step before it."""

    _last: Metrics | None = None

    def on_update(self, metrics: Metrics) -> None:
        line = metrics.line()
        names = ("loss", "val_loss", "val_loss_before", "grad_norm", "lr", "loss_scale", *metrics.figures)
        figures = {name: line.get(name) for name in names}
        if self._last is not None:
            figures["tokens_per_second"] = speed(self._last, metrics)
        for step, when in ((metrics.step - 1, "_before"), (metrics.step, "")):
            values = {
                name.removesuffix("_before"): value
                for name, value in figures.items()
                if value is not None and name.endswith("_before") == bool(when)
            }
            for number, (prompt, answer) in enumerate(line.get(f"val_samples{when}", {}).items(), 1):
                values[f"sample/{number}"] = f"{prompt}\n\n{answer}"
            if values:
                self._log(step, values)
        self._last = metrics

    @abstractmethod
    def _log(self, step: int, values: dict[str, Any]) -> None: ...


class TensorBoard(_Log):
    """Writes each update's figures to `folder`, by default `tensorboard/` in the run."""

    def __init__(self, folder: AnyPath | None = None) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError:
            raise InputError(
                'TensorBoard is not installed; from gpudrop\'s folder run `pip install ".[tensorboard]"`'
            ) from None
        self._folder, self._event, self._open = folder, Event, EventFileWriter

    def on_start(self, run: Run, step: int) -> None:
        self._writer = self._open(str(Path(self._folder or run.folder / TENSORBOARD)), flush_secs=10)
        self._last = None
        # This makes TensorBoard drop what a killed run logged past its last snapshot.
        self._write(step + 1, session_log={"status": "START"})

    def on_save(self, step: int) -> None:
        self._writer.flush()  # a resume will not log these updates again

    def on_end(self) -> None:
        self._writer.close()

    def _log(self, step: int, values: dict[str, Any]) -> None:
        summaries: list[dict[str, Any]] = []
        for name, value in values.items():
            if isinstance(value, str):
                text = {"dtype": "DT_STRING", "string_val": [value.encode()]}
                summaries.append(
                    {"tag": name, "tensor": text, "metadata": {"plugin_data": {"plugin_name": "text"}}}
                )
            else:
                summaries.append({"tag": name, "simple_value": value})
        self._write(step, summary={"value": summaries})

    def _write(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, **content))


class WandB(_Log):
    """One W&B run for each of ours, whose id lies in the folder. The rest is as W&B's own settings say."""

    def __init__(self) -> None:
        try:
            import wandb
        except ImportError:
            raise InputError(
                'W&B is not installed; from gpudrop\'s folder run `pip install ".[wandb]"`'
            ) from None
        self._wandb = wandb

    def on_start(self, run: Run, step: int) -> None:
        path, settings = run.folder / WANDB / "id", run.record.settings
        with disk.failing_to("use", path):
            if not path.exists():
                disk.make_folder(path.parent)
                disk.write_whole(path, uuid.uuid4().hex.encode())
            identity = path.read_text("ascii", "replace")
        try:
            self._run = self._wandb.init(
                id=identity,
                resume="allow",
                reinit="create_new",  # beside any that the caller has
                dir=run.folder,
                project=self._wandb.setup().settings.project or "gpudrop",
                name=run.folder.absolute().name,
                config={name: getattr(settings, name) for name, row in FLAGS.items() if row.place},
                settings=self._wandb.Settings(console="off"),
            )
        except self._wandb.Error as error:
            raise InputError(f"W&B cannot start: {error}") from error
        # W&B's own step cannot go back, as a resume after a kill does. What that repeats has the same figures.
        self._run.define_metric("*", step_metric="update")

    def on_end(self) -> None:
        self._run.finish()

    def _log(self, step: int, values: dict[str, Any]) -> None:
        self._run.log(values | {"update": step})
