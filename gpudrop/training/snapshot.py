"""A trainer's whole state between two groups, and the reasons to refuse one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpudrop.backend.dtypes import HostArray
from gpudrop.base import rng
from gpudrop.base.errors import SnapshotError
from gpudrop.dropout.probability import shown
from gpudrop.model.decoder import Decoder
from gpudrop.model.tensors import Tensors
from gpudrop.optim import schedule
from gpudrop.optim.optimizers import OptimizerState
from gpudrop.training.lanes import lane_count
from gpudrop.training.passes import Passes
from gpudrop.training.updater import LossScale, Updater

COMMITTED = "committed"  # the phase with no open group and no gradient


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Snapshot:
    """Those that users get are copies on the host. Within a run, their tensors are fetched one at a time.

    `settings` is what the trainer was built with: the model, dtype and backend, the dropout policy, the
    schedules, the grouping and the rule for its denominator. `run` is the run's identity.
    """

    phase: str | None
    run: str
    settings: Mapping[str, Any]
    parameters: Mapping[str, HostArray]
    optimizers: tuple[OptimizerState, ...]
    updates: tuple[int, ...]  # for each distinct `every`
    updates_remaining: int | None  # if the schedule has a `total`
    targets: int
    loss_scale: LossScale | None
    dropout_cursor: int | None
    start_cursor: int
    words_drawn: int
    data: str | None
    data_cursor: int
    batches: int

    def __repr__(self) -> str:
        return f"Snapshot(run={self.run!r}, updates={self.updates}, dropout_cursor={self.dropout_cursor})"

    def with_tensors(self, change: Callable[[Tensors], Mapping[str, HostArray]]) -> "Snapshot":
        """With `change` made to the weights and to each of the optimizers' buffers."""
        optimizers = tuple(
            replace(one, buffers={kind: change(Tensors.of(tensors)) for kind, tensors in one.buffers.items()})
            for one in self.optimizers
        )
        return replace(self, parameters=change(Tensors.of(self.parameters)), optimizers=optimizers)

    def check(self, *, run: str, settings: Mapping[str, Any], data: str | None) -> None:
        """Refuse this snapshot unless it is whole, and from a trainer like the one described."""
        if self.phase is None:
            raise SnapshotError("missing phase: the snapshot does not say that it was taken between groups")
        if self.phase != COMMITTED:
            raise SnapshotError(f"uncommitted phase: the snapshot was taken in phase {self.phase!r}")
        if self.dropout_cursor is None:
            raise SnapshotError("missing cursor: the snapshot does not say where dropout goes on")
        if (
            self.dropout_cursor != self.start_cursor + self.words_drawn
            or not 0 <= self.dropout_cursor <= rng.LAST
        ):
            raise SnapshotError(
                f"wrong cursor: the dropout cursor is {self.dropout_cursor}, but {self.words_drawn} words were "
                f"drawn from {self.start_cursor}"
            )
        if self.data_cursor != self.batches:
            raise SnapshotError(
                f"wrong batch cursor: the data is at batch {self.data_cursor}, but {self.batches} were consumed"
            )
        match self.settings:
            case {"dropout": {**policy}}:
                for name, what in (("p", ""), ("attention", " attention"), ("embedding", " the embedding")):
                    theirs, ours = (shown(name, record) for record in (policy, settings["dropout"]))
                    if theirs not in (ours, None):
                        raise SnapshotError(
                            f"another probability: the snapshot drops{what} at {theirs}, this trainer at {ours}"
                        )
        differing = [name for name, value in settings.items() if self.settings.get(name) != value]
        if self.data != data:
            differing.append("data")
        if differing or self.run != run:
            raise SnapshotError(
                f"another run: the snapshot differs in its {', '.join(differing) or 'identity'}"
            )


def describe(passes: Passes, updater: Updater) -> dict[str, Any]:
    """The `settings` of a trainer's snapshots, whose hash names it unless a run does. They are never stored."""
    parts = [part for group in updater.groups for part in group.parts]
    model: object = type(passes.model).__qualname__
    if isinstance(passes.model, Decoder):
        model = passes.model.network.architecture.facts
    return {
        "model": model,
        "parameters": [[name, list(parameter.shape)] for name, parameter in passes.weights.items()],
        "dtype": sorted({parameter.dtype for parameter in passes.weights.values()}),
        "backend": passes.backend.name,
        "dropout": passes.dropout.policy.facts,
        "optimizers": [part.optimizer.settings() for part in parts],
        "schedules": [schedule.facts_of(part.schedule) for part in parts],
        "clip": updater.clip,
        "groups": [
            {"every": group.every, "lanes": lane_count(group.every, updater.lanes)}
            for group in updater.groups
        ],
        "denominator": "the group's valid targets" if updater.summed else "the batch's valid targets",
    }
