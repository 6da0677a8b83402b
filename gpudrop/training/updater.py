"""Summing microbatches into groups, and closing each with an update.

This is the one place where the trainer waits for the device, and where weights change.
"""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gpudrop.autograd.parameter import Parameter
from gpudrop.autograd.tape import Tape
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops, watch
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import FLOAT16, FLOAT64, UINT64, DType, HostArray
from gpudrop.backend.program import Programs
from gpudrop.base import checks
from gpudrop.base.errors import InputError, NonFiniteError
from gpudrop.optim.optimizers import Optimizer
from gpudrop.optim.schedule import ScalingSchedule, Schedule, rate_at
from gpudrop.optim.spans import ChunkResults, Span, chunk_count, spans_of, squares_of
from gpudrop.training.fingerprint import Checksums
from gpudrop.training.lanes import Lanes, lane_count, lane_starts
from gpudrop.training.objective import Outcome

VERDICT = 3  # a group's float64 stats on the device are its summed loss and figures, then those of `ops.clip_factor`
GROWTH_INTERVAL = 2000  # updates with no overflow, after which the loss scale doubles
_LARGEST_SCALE = 2.0**24


@dataclass(frozen=True)
class Part:
    """An optimizer with an `every` or a schedule of its own, in place of the trainer's."""

    optimizer: Optimizer
    every: int | None = None
    schedule: Schedule | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise InputError(f"expected an optimizer, such as gpudrop.AdamW, not {self.optimizer!r}")
        if self.every is not None:
            checks.whole("every", self.every)
        if self.schedule is not None and not callable(self.schedule):
            raise InputError(f"a schedule is a function of the update's number, not {self.schedule!r}")


def scheduled(parts: Sequence[Part], schedule: Schedule | None) -> list[Part]:
    """Those with no schedule of their own take the trainer's."""
    rates = dict.fromkeys(part.optimizer.lr for part in parts if part.schedule is None)
    if len(rates) > 1 and schedule is not None and not isinstance(schedule, ScalingSchedule):
        logging.getLogger(__name__).warning(
            "the schedule gives every optimizer the same rate, in place of their own (%s); to scale those, "
            "give gpudrop.ScalingSchedule one whose peak is 1",
            ", ".join(f"{rate:g}" for rate in rates),
        )
    return [replace(part, schedule=part.schedule or schedule) for part in parts]


@dataclass(frozen=True)
class Update:
    """One update. `loss` is the mean over its `count` of targets; `grad_norm` is taken before clipping.

    A `skipped` update changed no weight: it had no targets, or it overflowed in float16, and then its norm or
    its loss is not finite. `every` tells the parts of a trainer apart. `figures` are the objective's.
    """

    step: int
    loss: float
    grad_norm: float
    lr: float
    count: int
    skipped: bool
    every: int
    figures: Mapping[str, float] = field(default_factory=dict, hash=False)


def tally(values: Sequence[Array], count: Array, totals: Array, flag: Array) -> None:
    """Add a microbatch's loss and figures to their totals. Only the loss can raise the flag."""
    for index, value in enumerate(values):
        ops.tally(value, count, totals[index : index + 1], flag.copy() if index else flag)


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
        figures: Sequence[str] = (),
    ) -> None:
        """Those of the `parameters` that no part has stay as they are."""
        self.parameters, self.lanes, self.team = parameters, lanes, team
        trained = [parameter for part in parts for parameter in part.optimizer.parameters.values()]
        owned = set(trained)
        if len(owned) < len(trained):
            raise InputError("two optimizers share a parameter; each must have its own")
        self._idle = spans_of({name: one for name, one in parameters.items() if one not in owned})
        self._stores = list(dict.fromkeys(parameter.store for parameter in parameters.values()))
        self.gradients = [store.gradient for store in self._stores]
        by_every: dict[int, list[Part]] = {length: [] for length in team.everies}
        for part in parts:
            by_every.setdefault(part.every or every, []).append(part)
        # One download holds all that the host needs: the non-finite flag, each group's stats, then the checksums.
        spans = [*(span for part in parts for span in part.optimizer.spans), *self._idle]
        stats = 1 + len(figures) + VERDICT
        self._sums_start, chunks = 1 + stats * len(by_every), chunk_count(spans)
        self._stats = trained[0].backend.reserve((self._sums_start + chunks,), FLOAT64)
        sums = self._stats.view(self._sums_start, (chunks,), UINT64)
        self.checksums = Checksums(parameters, ChunkResults.within(sums, spans))
        self.flag = self._stats[:1]
        self._group_stats = [slice(1 + stats * i, 1 + stats * (i + 1)) for i in range(len(by_every))]
        order = {parameter: index for index, parameter in enumerate(parameters.values())}
        self.groups: list[Group] = []
        for (length, members), place in zip(by_every.items(), self._group_stats, strict=True):
            theirs = [span for part in members for span in part.optimizer.spans]
            theirs.sort(key=lambda span: order[next(iter(span.members.values()))])
            summing = team.lanes(theirs, lane_starts(length, lane_count(length, lanes)))
            self.groups.append(Group(members, theirs, length, summing, self._stats[place], figures))
        self.clip = clip
        self.summed = max(by_every) > 1  # whether microbatches add up their targets' losses, not their means
        # By the store, since a float32 gain of a float16 model gets its gradient through float16 activations.
        half = any(store.narrow is not None and store.narrow.dtype == FLOAT16 for store in self._stores)
        self.loss_scale = LossScale.initial(summed=self.summed) if half else None
        self.torn = False  # set while some weights may have moved and others not
        self._overflowed = False
        self.before_waiting: Callable[[], None] = lambda: None  # see `Trainer.meanwhile`

    @property
    def pending(self) -> list[Group]:
        return [group for group in self.groups if group.microbatches]

    def loss_weight(self, count: int) -> float:
        """What a mean loss over `count` targets is multiplied by on its way in, and the update divides out."""
        weight = 1.0
        if self.summed:
            weight *= max(count, 1)
        if self.loss_scale is not None:
            weight *= self.loss_scale.value
        return weight

    def claim_gradients(self) -> None:
        """Before a backward: drop what others left in the gradients, and keep them out while a group is open."""
        if any(store.has_stray_gradients for store in self._stores):
            self.abandon()
        me = weakref.ref(self)

        def in_open_group() -> bool:
            updater = me()
            return updater is not None and bool(updater.pending)

        for store in self._stores:
            store.has_stray_gradients = False
            store.in_open_group = in_open_group

    def microbatch_inputs(self, count: int, dtype: DType) -> list[HostArray]:
        """What `accumulate` needs on the device, for a loss of `dtype` over `count` targets."""
        return [np.array(self.loss_weight(count), dtype), np.array([count], FLOAT64)]

    def accumulate(self, tape: Tape, outcome: Outcome, weight: Array, count: Array) -> None:
        """Run a microbatch's backward into the gradients, and add its loss and figures to each group's."""
        tape.backward(outcome.loss, Tensor(weight.reshape(*outcome.loss.shape)))
        values = [outcome.loss.data, *outcome.figures()]
        for group in self.groups:
            tally(values, count, group.totals, self.flag)

    @property
    def microbatch_is_ours(self) -> bool:
        return all(group.lanes.is_ours(group.microbatches) for group in self.groups)

    @property
    def phase(self) -> Hashable:
        """All that decides the launches of `end_microbatch`."""
        return tuple(group.lanes.phase(group.microbatches) for group in self.groups)

    def end_microbatch(self) -> None:
        for group in self.groups:
            group.lanes.end_microbatch(group.microbatches)

    def count_microbatch(self, targets: int) -> list[Group]:
        """Return the groups that are now full."""
        for group in self.groups:
            self.team.note_microbatch(group)
            group.count_microbatch(targets)
        return [group for group in self.groups if group.microbatches == group.every]

    def close(self, groups: Sequence[Group], programs: Programs) -> tuple[Update, ...]:
        """All of these groups update, or none: the kernels skip by themselves when the flag is raised."""
        rates = [group.rates() for group in groups]
        reported = self.team.agree(groups, rates, self.flag)
        inputs = [
            np.array([self.loss_weight(group.count), self.clip or math.inf], FLOAT64) for group in groups
        ]
        for group, its_rates in zip(groups, rates, strict=True):
            for part, rate in zip(group.parts, its_rates, strict=True):
                inputs.append(part.optimizer.prepare(rate))

        def work(*arrays: Array) -> None:
            self.torn = False  # a graph of this work may have failed to start
            given = iter(arrays)
            for group in groups:
                limits = next(given)
                ops.clip_factor(self.team.squares(group), limits, group.verdict, self.flag)
                listener = watch.listener.get()
                if listener and limits.backend.computing:
                    listener.gradients_summed(limits)
            self.torn = self.flag.backend.computing
            for group in groups:
                group.launch(given, self.flag, self.checksums.shares)
            self._clear_idle()

        def before_graph() -> None:
            self.torn = True

        cases = [(one.every, one.lanes.has_earlier(one.microbatches), one.count > 0) for one in groups]
        moving = [span for group in groups if group.count for span in group.spans]
        self.checksums.forget(moving)
        programs.prepare(("update", *cases), work, inputs, self.gradients, before_graph=before_graph)()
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


class Group:
    """Microbatches on their way to one update, for the `parts` that share an `every`.

    `spans` are those of the parts, in parameter order. A rank may have none, and then only counts.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        spans: Sequence[Span],
        every: int,
        lanes: Lanes,
        stats: Array,
        figures: Sequence[str],
    ) -> None:
        self.parts, self.spans, self.every, self.lanes = parts, spans, every, lanes
        self.totals, self.verdict, self._figures = stats[:-VERDICT], stats[-VERDICT:], figures
        self.updates = 0
        self.microbatches = self.count = 0  # of the open group

    def count_microbatch(self, targets: int) -> None:
        self.microbatches += 1
        self.count += targets
        self.lanes.after_microbatch(self.microbatches)

    def rates(self) -> list[float]:
        return [rate_at(self.updates + 1, part.schedule, part.optimizer.lr) for part in self.parts]

    def squares(self) -> Array:
        """Add up the lanes, and give the sum of squares of each chunk of the gradient."""
        self.lanes.total(self.microbatches)
        return squares_of(self.spans)

    def launch(self, settings: Iterator[Array], flag: Array, sums: Mapping[Span, Array]) -> None:
        """Takes one of the `settings` for each part."""
        for part, prepared in zip(self.parts, settings, strict=False):
            if self.count:
                part.optimizer.launch(prepared, self.verdict, flag, sums)
            part.optimizer.zero_grad()

    def close(self, stats: Sequence[float], rate: float, *, overflowed: bool) -> Update:
        *totals, norm, _, _ = stats
        skipped = overflowed or not self.count
        if not skipped:
            for part in self.parts:
                part.optimizer.advance()
        self.updates += 1
        loss, *means = (total / max(self.count, 1) for total in totals)
        figures = dict(zip(self._figures, means, strict=True))
        update = Update(self.updates, loss, norm, rate, self.count, skipped, self.every, figures)
        self.microbatches = self.count = 0
        self.totals.clear()
        return update

    def abandon(self) -> None:
        for part in self.parts:
            part.optimizer.zero_grad()
        self.lanes.abandon()
        self.totals.clear()
        self.microbatches = self.count = 0


class Team:
    """What an updater asks of the other processes that share its model. These are the answers when there are none."""

    everies: Collection[int] = ()  # each gets a group, even if this process has no part in it

    def lanes(self, spans: Sequence[Span], starts: Sequence[int]) -> Lanes:
        return Lanes(spans, starts)

    def note_microbatch(self, group: Group) -> None:
        """Before the group counts one."""

    def agree(self, groups: Sequence[Group], rates: Sequence[list[float]], flag: Array) -> list[float]:
        """Before an update, bring the groups' losses and the flag together. Return each group's first rate."""
        return [its[0] for its in rates]

    def squares(self, group: Group) -> Array:
        """Of each chunk of the group's whole gradient. This is part of the update's graph."""
        return group.squares()

    def share_weights(self) -> None:
        """After this process has changed those that it trains."""


@dataclass(frozen=True)
class LossScale:
    """Keeps float16 gradients between underflow and overflow. It is a power of two, and so rounds nothing."""

    value: float
    clean_updates: int = 0  # since the value last changed

    @classmethod
    def initial(cls, *, summed: bool) -> LossScale:
        """A summed loss has gradients that are larger by the count of targets, commonly several hundred."""
        if summed:
            return cls(2.0**6)
        return cls(2.0**15)

    def after(self, *, overflowed: bool) -> LossScale:
        if overflowed:
            return LossScale(self.value / 2)
        if self.clean_updates + 1 == GROWTH_INTERVAL:
            return LossScale(min(self.value * 2, _LARGEST_SCALE))
        return LossScale(self.value, self.clean_updates + 1)
