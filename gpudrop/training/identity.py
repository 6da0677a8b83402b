"""The record of a trainer's settings, which names its run and which a snapshot must match."""

from typing import Any

from gpudrop.model.decoder import Decoder
from gpudrop.optim import schedule
from gpudrop.training.lanes import lane_count
from gpudrop.training.passes import Passes
from gpudrop.training.updater import Updater

VERSION = 1


def describe(passes: Passes, updater: Updater) -> dict[str, Any]:
    """Only what JSON holds, so that the record is the same after a trip to disk."""
    model, parts = passes.model, [part for group in updater.groups for part in group.parts]
    return {
        "version": VERSION,
        "model": model.network.architecture.record()
        if isinstance(model, Decoder)
        else type(model).__qualname__,
        "parameters": [[name, list(parameter.shape)] for name, parameter in passes.weights.items()],
        "dtype": sorted({parameter.dtype for parameter in passes.weights.values()}),
        "backend": passes.backend.name,
        "dropout": passes.dropout.policy.record(),
        "optimizers": [part.optimizer.settings() for part in parts],
        "schedules": [schedule.record(part.schedule) for part in parts],
        "clip": updater.clip,
        "groups": [
            {"every": group.every, "lanes": lane_count(group.every, updater.lanes)}
            for group in updater.groups
        ],
        "denominator": "the group's valid targets" if updater.summed else "the batch's valid targets",
    }
