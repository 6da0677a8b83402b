"""The files of one snapshot. With its weights in `Decoder.save`'s form, its folder is also a saved model."""

import hashlib
from operator import getitem
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from gpudrop.backend import dtypes
from gpudrop.backend.array import Shape
from gpudrop.base.disk import encode_json, failing_to, read_json
from gpudrop.base.errors import SnapshotError
from gpudrop.base.records import Strict
from gpudrop.checkpoints.journal import Count
from gpudrop.checkpoints.record import Facts, Record
from gpudrop.model import files
from gpudrop.model.architecture import Architecture
from gpudrop.model.tensors import TensorFile, Tensors, write_tensors
from gpudrop.optim.optimizers import OptimizerState
from gpudrop.training.snapshot import Snapshot
from gpudrop.training.updater import LossScale

OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"
CHECKSUMS = "SHA256SUMS"
_CHECKED = (files.FILE, OPTIMIZER, STATE)


class _Optimizer(Strict, frozen=True):
    settings: dict[str, Any]
    steps: Count
    powers: tuple[Annotated[float, Meta(ge=0, le=1)], ...]


class _LossScale(Strict, frozen=True):
    value: Annotated[float, Meta(ge=1, le=2.0**64)]
    clean_updates: Count


class _Progress(Strict, frozen=True, kw_only=True):
    """The fields of a `Snapshot` that JSON holds as they are."""

    phase: str | None = None
    run: str
    settings: dict[str, Any]
    updates: tuple[Count, ...]
    updates_remaining: Count | None
    targets: Count
    dropout_cursor: int | None = None
    start_cursor: int
    words_drawn: int
    data: str | None
    data_cursor: Count
    batches: Count


class _State(_Progress, frozen=True, kw_only=True):
    optimizers: tuple[_Optimizer, ...]
    loss_scale: _LossScale | None
    record: Facts  # so that a later change to `run.json` can be shown


def write_snapshot(folder: Path, snapshot: Snapshot, model: Architecture, record: Record) -> None:
    """Each tensor goes from the device to the disk before the next is read. The caller makes the folder last."""
    dtype = dtypes.wide(dtypes.parse(record.settings.dtype))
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
    scale = snapshot.loss_scale
    state = _State(
        **_progress(snapshot),
        optimizers=tuple(_Optimizer(dict(o.settings), o.steps, o.powers) for o in snapshot.optimizers),
        loss_scale=None if scale is None else _LossScale(scale.value, scale.clean_updates),
        record=record.fixed(),
    )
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


def recorded_facts(folder: Path) -> Facts:
    """`Record.fixed` as it was when the snapshot was written."""
    return read_json(folder / STATE, _State).record


def read_snapshot(folder: Path) -> Snapshot:
    state, moments = read_json(folder / STATE, _State), _read_moments(folder / OPTIMIZER)
    scale = state.loss_scale
    return Snapshot(
        **_progress(state),
        parameters=files.read(folder).weights,
        optimizers=tuple(
            OptimizerState(o.settings, o.steps, o.powers, moments.get(str(index), {}))
            for index, o in enumerate(state.optimizers)
        ),
        loss_scale=None if scale is None else LossScale(scale.value, scale.clean_updates),
    )


def _progress(holder: Snapshot | _State) -> dict[str, Any]:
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
