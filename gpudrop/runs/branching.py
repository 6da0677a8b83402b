"""A branch's way back to its parent: for its first state, and for the updates that came before."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import Run, find_run
from gpudrop.checkpoints.record import Parent
from gpudrop.checkpoints.snapshots import Snapshots
from gpudrop.checkpoints.state import damage, read_snapshot, seal
from gpudrop.model.tensors import Tensors
from gpudrop.optim.optimizers import OptimizerState
from gpudrop.training.snapshot import Snapshot

_log = logging.getLogger(__name__)


def maker(run: Run, step: int) -> Run:
    """The run that made an update: this one, or one that it descends from."""
    while (parent := run.record.parent) is not None and step <= parent.start.updates:
        run = _open(parent, f"update {step:,} of {run.folder} is its parent's")
    return run


def inherited(parent: Parent, own: Snapshot) -> Snapshot:
    """The parent's state at the fork, under the settings of a new trainer's `own`."""
    need = "the branch has no snapshot yet, so it needs its parent's"
    folder = Snapshots(_open(parent, need)).path(parent.start.updates)
    if damage(folder) or seal(folder) != parent.snapshot:
        raise InputError(f"{need}, and {folder} is gone or has changed; put it back, or start a new branch")
    theirs = read_snapshot(folder)
    return replace(
        theirs,
        run=own.run,
        data=own.data,
        settings=own.settings,
        optimizers=tuple(_carried_over(one, theirs.optimizers) for one in own.optimizers),
        loss_scale=own.loss_scale and (theirs.loss_scale or own.loss_scale),
    )


def _carried_over(new: OptimizerState, theirs: tuple[OptimizerState, ...]) -> OptimizerState:
    for old in theirs:
        if _buffers(old) == _buffers(new):
            return replace(old, settings=new.settings)
    _log.warning("the parent had another optimizer, so %s starts with no moments", new.settings["kind"])
    return replace(new, buffers={kind: _zeros(Tensors.of(like)) for kind, like in new.buffers.items()})


def _buffers(state: OptimizerState) -> object:
    return {kind: dict(Tensors.of(tensors).shapes) for kind, tensors in state.buffers.items()}


def _zeros(like: Tensors) -> Tensors:
    return Tensors(like.shapes, lambda name: np.zeros(like.shapes[name], np.float32))


def _open(parent: Parent, need: str) -> Run:
    run = find_run(Path(parent.address))
    if run is None or run.record.identity != parent.identity:
        raise InputError(f"{need}, and that run is not at {parent.address} now; put it back, or a link to it")
    return run
