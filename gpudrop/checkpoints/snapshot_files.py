"""The files of one snapshot. With its weights in `Decoder.save`'s form, its folder is also a saved model."""

import dataclasses
import hashlib
from operator import getitem
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from gpudrop.backend import dtypes
from gpudrop.backend.array import Shape
from gpudrop.base.disk import encode_json, failing_to, read_json
from gpudrop.base.errors import SnapshotError
from gpudrop.base.records import Json, Strict, blaming, decode
from gpudrop.checkpoints.journal import Count
from gpudrop.checkpoints.migrations import VERSION, state_of_today
from gpudrop.checkpoints.record import Record
from gpudrop.model import files
from gpudrop.model.architecture import Architecture
from gpudrop.model.tensors import TensorFile, Tensors, write_tensors
from gpudrop.optim.optimizers import OptimizerState
from gpudrop.training.recipe import Recipe
from gpudrop.training.snapshot import Snapshot
from gpudrop.training.updater import LossScale

OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"
CHECKSUMS = "SHA256SUMS"
_CHECKED = (files.FILE, OPTIMIZER, STATE)


class _Optimizer(Strict, frozen=True):
    steps: Count
    powers: tuple[Annotated[float, Meta(ge=0, le=1)], ...]


class _LossScale(Strict, frozen=True):
    value: Annotated[float, Meta(ge=1, le=2.0**64)]
    clean_updates: Count


class _Progress(Strict, frozen=True, kw_only=True):
    """The fields of a `Snapshot` that JSON holds as they are."""

    phase: str | None = None
    run: str
    updates: tuple[Count, ...]
    targets: Count
    dropout_cursor: int | None = None
    start_cursor: int
    words_drawn: int
    data_cursor: Count
    batches: Count


class State(_Progress, frozen=True, kw_only=True):
    """What `state.json` holds. It has the `recipe`, so that a later change to `run.json` can be shown."""

    version: int = VERSION
    recipe: Recipe
    optimizer: _Optimizer
    loss_scale: _LossScale | None


def write_snapshot(folder: Path, snapshot: Snapshot, model: Architecture, record: Record) -> None:
    """Each tensor goes from the device to the disk before the next is read. The caller makes the folder last."""
    dtype = dtypes.wide(dtypes.parse(record.recipe.model.dtype))
    files.write(
        folder / files.FILE,
        model,
        Tensors.of(snapshot.parameters),
        dtype,
        record.adaptation.base if record.adaptation else None,
    )
    homes = {
        f"{index}/{kind}/{name}": (Tensors.of(buffer), name)
        for index, optimizer in enumerate(snapshot.optimizers)
        for kind, buffer in optimizer.buffers.items()
        for name in buffer
    }
    shapes = {key: buffer.shapes[name] for key, (buffer, name) in homes.items()}
    with failing_to("write", folder / OPTIMIZER):
        write_tensors(folder / OPTIMIZER, Tensors(shapes, lambda key: getitem(*homes[key])), dtype)
    state = _state_of(snapshot, record.recipe)
    (folder / STATE).write_bytes(encode_json(state))
    (folder / CHECKSUMS).write_bytes(b"".join(_checksum_line(folder, name) for name in _CHECKED))


def damage(folder: Path) -> str | None:
    """What is wrong with a snapshot's files, or None if they are as they were written.

    A file that is there but cannot be read raises, as the fault may be the drive's and may pass.
    """
    with failing_to("read", folder):
        if missing := [name for name in (*_CHECKED, CHECKSUMS) if not (folder / name).is_file()]:
            return f"{missing[0]} is missing"
        with (folder / CHECKSUMS).open("rb") as sums:
            for name in _CHECKED:
                line = _checksum_line(folder, name)
                if sums.read(len(line)) != line:
                    return f"{name} does not match {CHECKSUMS}"
    return None


def seal(folder: Path) -> str:
    """A hash of a whole snapshot."""
    return _checksum_line(folder, CHECKSUMS)[:32].decode()


def read_state(folder: Path, recipe: Recipe) -> State:
    """`recipe` is the run's as it is now, which only a migration needs."""
    stored = read_json(folder / STATE, Json)
    with blaming(folder / STATE):
        return decode(state_of_today(stored, msgspec.to_builtins(recipe)), State)


def read_snapshot(folder: Path, recipe: Recipe, like: Snapshot) -> Snapshot:
    """No trainer's settings are stored, as they follow from the recipe. They are those of a new trainer's, `like`."""
    state = read_state(folder, recipe)
    moments = _read_moments(folder / OPTIMIZER).get("0", {})
    optimizer = OptimizerState(
        like.optimizers[0].settings, state.optimizer.steps, state.optimizer.powers, moments
    )
    scale = None
    if state.loss_scale is not None:
        scale = LossScale(state.loss_scale.value, state.loss_scale.clean_updates)
    return dataclasses.replace(
        like,
        **_progress(state),
        parameters=files.read(folder).weights,
        optimizers=(optimizer,),
        loss_scale=scale,
    )


def _state_of(snapshot: Snapshot, recipe: Recipe) -> State:
    (optimizer,) = snapshot.optimizers
    scale = None
    if snapshot.loss_scale is not None:
        scale = _LossScale(snapshot.loss_scale.value, snapshot.loss_scale.clean_updates)
    return State(
        **_progress(snapshot),
        recipe=recipe,
        optimizer=_Optimizer(optimizer.steps, optimizer.powers),
        loss_scale=scale,
    )


def _progress(holder: Snapshot | State) -> dict[str, Any]:
    return {name: getattr(holder, name) for name in _Progress.__struct_fields__}


def _read_moments(path: Path) -> dict[str, dict[str, Tensors]]:
    """By optimizer, then by buffer."""
    file = TensorFile(path)
    shapes: dict[str, dict[str, dict[str, Shape]]] = {}
    for key in file:
        if key.count("/") < 2 or file.dtypes[key].itemsize < 4:
            raise SnapshotError(f"{path} is damaged: {key!r} is not an optimizer's buffer")
        index, kind, name = key.split("/", 2)
        shapes.setdefault(index, {}).setdefault(kind, {})[name] = file.shapes[key]

    def buffer(index: str, kind: str) -> Tensors:
        return Tensors(shapes[index][kind], lambda name: file[f"{index}/{kind}/{name}"])

    return {index: {kind: buffer(index, kind) for kind in kinds} for index, kinds in shapes.items()}


def _checksum_line(folder: Path, name: str) -> bytes:
    """As `sha256sum` writes it."""
    with failing_to("read", folder / name), (folder / name).open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n".encode()
