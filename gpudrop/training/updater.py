"""Closing groups: the one place where the trainer waits for the device, and where weights change."""

import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from gpudrop.autograd.parameter import Parameter
from gpudrop.autograd.tape import Tape
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops, watch
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import FLOAT16, FLOAT64, UINT64, DType, HostArray
from gpudrop.backend.program import Programs
from gpudrop.base.errors import InputError, NonFiniteError
from gpudrop.optim.loss_scale import LossScale
from gpudrop.optim.spans import ChunkResults, chunk_count, spans_of
from gpudrop.training.fingerprint import Checksums
from gpudrop.training.group import STATS, Group, Part, Update
from gpudrop.training.lanes import lane_count, lane_starts
from gpudrop.training.team import Team


class Updater:
    """Parts with the same `every` form one group, and clip together."""

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        parts: Sequence[Part],
        every: int,
        lanes: int | None,
        clip: float | None,
        team: Team,
    ) -> None:
        """Those of the `parameters` that no part has stay as they are."""
        self.parameters, self.lanes, self.team = parameters, lanes, team
        trained = [parameter for part in parts for parameter in part.optimizer.parameters.values()]
        if len(owned := set(trained)) < len(trained):
            raise InputError("two optimizers share a parameter; each must have its own")
        self._idle = spans_of({name: one for name, one in parameters.items() if one not in owned})
        self._stores = list(dict.fromkeys(parameter.store for parameter in parameters.values()))
        self.gradients = [store.gradient for store in self._stores]
        by_every: dict[int, list[Part]] = {steps: [] for steps in team.everies}
        for part in parts:
            by_every.setdefault(part.every or every, []).append(part)
        # One download holds all that the host needs: the non-finite flag, each group's stats, then the checksums.
        spans = [*(span for part in parts for span in part.optimizer.spans), *self._idle]
        self._sums_start, chunks = 1 + STATS * len(by_every), chunk_count(spans)
        self._stats = trained[0].backend.reserve((self._sums_start + chunks,), FLOAT64)
        sums = self._stats.view(self._sums_start, (chunks,), UINT64)
        self.checksums = Checksums(parameters, ChunkResults.within(sums, spans))
        self.flag = self._stats[:1]
        self._group_stats = [slice(1 + STATS * i, 1 + STATS * (i + 1)) for i in range(len(by_every))]
        order = {parameter: index for index, parameter in enumerate(parameters.values())}
        self.groups: list[Group] = []
        for (steps, members), place in zip(by_every.items(), self._group_stats, strict=True):
            theirs = [span for part in members for span in part.optimizer.spans]
            theirs.sort(key=lambda span: order[next(iter(span.members.values()))])
            summing = team.lanes(theirs, lane_starts(steps, lane_count(steps, lanes)))
            self.groups.append(Group(members, theirs, steps, summing, self._stats[place]))
        self.clip = clip
        self.summed = max(by_every) > 1  # whether steps add up their targets' losses, and not their means
        # By the store, since a float32 gain of a float16 model gets its gradient through float16 activations.
        half = any(store.narrow is not None and store.narrow.dtype == FLOAT16 for store in self._stores)
        self.loss_scale = LossScale.initial(summed=self.summed) if half else None
        self.torn = False  # set while some weights may have moved and others not
        self._overflowed = False
        self.before_waiting: Callable[[], None] = lambda: None  # see `Trainer.meanwhile`

    @property
    def pending(self) -> list[Group]:
        return [group for group in self.groups if group.steps]

    def loss_weight(self, count: int) -> float:
        """What a mean loss over `count` targets is multiplied by on its way in, and the update divides out."""
        return (max(count, 1) if self.summed else 1) * (self.loss_scale.value if self.loss_scale else 1)

    def claim_gradients(self) -> None:
        """Before a step's backward: drop what others left in the gradients, and keep them out while a group is open."""
        if any(store.has_stray_gradients for store in self._stores):
            self.abandon()
        me = weakref.ref(self)
        for store in self._stores:
            store.has_stray_gradients = False
            store.in_open_group = lambda: (updater := me()) is not None and bool(updater.pending)

    def step_inputs(self, count: int, dtype: DType) -> list[HostArray]:
        """What `accumulate` needs on the device, for a loss of `dtype` over `count` targets."""
        return [np.array(self.loss_weight(count), dtype), np.array([count], FLOAT64)]

    def accumulate(self, tape: Tape, loss: Tensor, weight: Array, count: Array) -> None:
        """Run a step's backward into the gradients, and add its loss to each group's."""
        tape.backward(loss, Tensor(weight.reshape(*loss.shape)))
        for group in self.groups:
            ops.tally(loss.data, count, group.loss_total, self.flag)

    @property
    def step_is_ours(self) -> bool:
        return all(group.lanes.is_ours(group.steps) for group in self.groups)

    @property
    def phase(self) -> Hashable:
        """All that decides the launches of `end_step`."""
        return tuple(group.lanes.phase(group.steps) for group in self.groups)

    def end_step(self) -> None:
        for group in self.groups:
            group.lanes.end_step(group.steps)

    def count_step(self, targets: int) -> list[Group]:
        """Return the groups that are now full."""
        for group in self.groups:
            self.team.note_step(group)
            group.count_step(targets)
        return [group for group in self.groups if group.steps == group.every]

    def close(self, groups: Sequence[Group], programs: Programs) -> tuple[Update, ...]:
        """All of these groups update, or none: the kernels skip by themselves when the flag is raised."""
        rates = [group.rates() for group in groups]
        reported = self.team.agree(groups, rates, self.flag)
        inputs = [
            np.array([self.loss_weight(group.count), self.clip or math.inf], FLOAT64) for group in groups
        ]
        for group, its_rates in zip(groups, rates, strict=True):
            inputs += [
                part.optimizer.prepare(rate) for part, rate in zip(group.parts, its_rates, strict=True)
            ]

        def work(*arrays: Array) -> None:
            self.torn = False  # a graph of this work may have failed to start
            given = iter(arrays)
            for group in groups:
                ops.clip_factor(self.team.squares(group), limits := next(given), group.verdict, self.flag)
                if (listener := watch.listener.get()) and limits.backend.computing:
                    listener.gradients_summed(limits)
            self.torn = self.flag.backend.computing
            for group in groups:
                group.launch(given, self.flag, self.checksums.shares)
            self._clear_idle()

        kind = (
            "update",
            *((group.every, group.lanes.has_earlier(group.steps), group.count > 0) for group in groups),
        )
        moving = [span for group in groups if group.count for span in group.spans]
        self.checksums.forget(moving)
        programs.prepare(
            kind, work, inputs, self.gradients, before_graph=lambda: setattr(self, "torn", True)
        )()
        self.before_waiting()
        download = self._stats.read()
        stats = download[: self._sums_start].tolist()
        overflowed = bool(stats[0])
        if overflowed:
            self.torn = False
            self.flag.clear()
            if self.loss_scale is None or self.loss_scale.value <= 1:
                raise NonFiniteError(
                    f"update {groups[0].updates + 1} has a loss or a gradient that is NaN or infinite; "
                    "it changed no weight, and the trainer is back at its last update"
                )
        updates = tuple(
            group.close(stats[self._group_stats[self.groups.index(group)]], rate, overflowed=overflowed)
            for group, rate in zip(groups, reported, strict=True)
        )
        self.checksums.learn(moving, download[self._sums_start :].view(UINT64))
        self._adapt_scale(overflowed)
        self.torn = False
        self.team.share_weights()
        return updates

    def abandon(self) -> None:
        """Drop every open group."""
        self.flag.clear()
        self._overflowed = False
        for group in self.groups:
            group.abandon()
        self._clear_idle()

    def _clear_idle(self) -> None:
        for span in self._idle:
            span.zero_gradient()

    def _adapt_scale(self, overflowed: bool) -> None:
        # An open group's gradients carry the present scale, so it changes only when all groups are closed.
        self._overflowed |= overflowed
        if self.loss_scale is not None and not self.pending:
            self.loss_scale = self.loss_scale.after(overflowed=self._overflowed)
            self._overflowed = False
