"""What a run takes, found by running it on a dry backend. There is no formula to keep in step with the code."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import cast

import numpy as np

from gpudrop.autograd.tiles import heaviest_lengths
from gpudrop.backend import dtypes
from gpudrop.backend.arena import Need
from gpudrop.backend.card import Card
from gpudrop.backend.dry import BeyondLimitError, DryBackend
from gpudrop.backend.offload.parts import NO_PART, Offload
from gpudrop.backend.offload.timeline import NO_COST, Cost, Timeline
from gpudrop.backend.ops import IGNORE
from gpudrop.base.errors import InputError
from gpudrop.model.architecture import Architecture
from gpudrop.model.batch import Batch, selection_sizes
from gpudrop.model.decoder import Decoder
from gpudrop.model.decoding import Sampling
from gpudrop.model.generation import TextGenerator
from gpudrop.model.network import Network
from gpudrop.parallel.links import DryRanks
from gpudrop.parallel.member import Member
from gpudrop.parallel.shares import Share, shares
from gpudrop.training.lanes import lane_starts
from gpudrop.training.peak import peak_flops
from gpudrop.training.spec import JobSpec
from gpudrop.training.trainer import Trainer

PARTS = ("weights", "gradients", "moments", "activations", "workspace", "kv_cache", "batch")
_STATE = PARTS[:3]
_WEIGHTS = ("masters", "embedding")  # which an offload tells apart from the rest of them
TRANSFER_RATE = 12e9  # bytes a second each way, as over 8 lanes of PCIe 4.0
_USUAL_FLOPS = 30e12
MOST_TOKENS = 2**22  # of a microbatch, whose ids are real even here
# Work with offload is first run without its stand-ins, and its buffers may then lie less well than they will.
_UNPAGED_SLACK = 1.1
_PROCESS = 110 * 2**20  # Python, NumPy, BLAS's buffers and the report's picture


@dataclass(frozen=True)
class Footprint:
    """Bytes by part at the peak of training, evaluation and sampling together.

    `peak_at` names where the peak falls, and `kept` is the activations that a forward leaves for its backward.
    `host` has the bytes of each offloaded part. One process that offloads also has the `cost` of an update.
    """

    parts: dict[str, int]
    peak_at: str
    kept: int
    host: Counter[str]
    cost: Cost = NO_COST

    @property
    def host_bytes(self) -> int:
        return self.host.total()

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    def of(self, name: str) -> int:
        """One part, or the "state": the weights, gradients and moments together."""
        if name == "state":
            return sum(self.parts[part] for part in _STATE)
        return self.parts[name]


@dataclass
class _Known:
    """What the tries of one job have shown."""

    footprint: Footprint | None = None
    first_update: Footprint | None = None
    exceeds: float = -1  # bytes


@lru_cache(maxsize=256)
def _known(spec: JobSpec) -> _Known:
    return _Known()


def footprint(spec: JobSpec) -> Footprint:
    """Of the rank that takes most."""
    return cast(Footprint, footprint_within(spec, math.inf))


def footprint_within(spec: JobSpec, most: float, *, whole: bool = True) -> Footprint | None:
    """The footprint, or None as soon as it is seen to pass `most` bytes of the card. That keeps a search quick.

    If it need not be `whole`, it may be of the first update alone. That has all the host's bytes, and no higher peak.
    """
    known, limit = _known(replace(spec, lanes=spec.lane_count)), most
    if spec.offload:
        limit *= _UNPAGED_SLACK
    if known.footprint is None and known.exceeds < most:
        try:
            if not whole and spec.ranks == 1:
                known.first_update = known.first_update or _alone(spec, limit, whole=False)
                return known.first_update
            known.footprint = _measured(spec, limit)
        except BeyondLimitError:
            known.exceeds = most
    return known.footprint


def _measured(spec: JobSpec, limit: float) -> Footprint:
    if spec.ranks == 1:
        return _alone(spec, limit)
    batch = _full_batch(spec)
    dealt = shares(spec.model, spec.ranks, spec.cut, spec.kept_whole)
    likely = {0, 1}
    if spec.cut is None:
        likely = {0, *_most_laden(dealt, spec.kept_whole)}
    found = [
        _of_rank(DryRanks(rank, spec.ranks), spec, DryBackend(spec.card, limit=limit), batch)
        for rank in likely
    ]
    fullest = max(found, key=lambda used: used.peak)
    return replace(fullest, host=max(found, key=lambda used: used.host_bytes).host)


def _full_batch(spec: JobSpec) -> Batch:
    if spec.tokens > MOST_TOKENS:
        raise InputError(
            f"a microbatch of {spec.tokens:,} tokens is beyond the {MOST_TOKENS:,} that gpudrop takes; "
            "use a smaller --batch with a larger --every"
        )
    ids = np.zeros((spec.batch, spec.config.context), np.int32)
    return spec.objective.largest(Batch(ids, ids))


def update_cost(spec: JobSpec) -> Cost:
    """In one process, by the model of `Timeline`. A job with no offload has none."""
    if spec.card is None or not spec.offload:
        return NO_COST
    return cast(Footprint, footprint_within(replace(spec, ranks=1, cut=None), math.inf, whole=False)).cost


def of_inference(
    model: Architecture, card: Card | None, dtype: str, use: Callable[[Decoder], object], offload: Offload
) -> Footprint:
    """What `use` takes of a model. It returns whatever must last, such as a cache."""
    backend = DryBackend(card)
    network = Network.on(model, backend, dtype, offload)
    arena, holder = network.arena(), use(Decoder.around(network))
    used = _held(backend, arena.largest, 0)
    del holder  # only now, as its memory goes with it
    return used


def inference_cost(
    model: Architecture, card: Card, dtype: str, use: Callable[[Decoder], object], offload: Offload
) -> Cost:
    timeline = Timeline(flop_rate(card), TRANSFER_RATE)
    use(Decoder.around(Network.on(model, DryBackend(card, timeline), dtype, offload)))
    return timeline.lap()


def flop_rate(card: Card) -> float:
    return peak_flops(card.name) or _USUAL_FLOPS


def least_state(spec: JobSpec) -> int:
    """The weights, gradients and moments that no batch or lanes can save."""
    held = state_parts(spec)
    return sum(held[part] for part in (*_STATE, *_WEIGHTS))


def state_parts(spec: JobSpec) -> Counter[str]:
    """What a trainer with one lane holds of the card before its first step."""
    backend, least = DryBackend(spec.card), replace(spec, every=1, lanes=None)
    if spec.ranks == 1:
        holder: object = least.trainer(backend)
    else:
        holder = Member(DryRanks(0, spec.ranks), least, backend, spec.new_dropout())
    held = backend.held()
    del holder  # only now, as its memory goes with it
    return held


def _most_laden(dealt: list[Share], matrices: frozenset[str]) -> set[int]:
    """The ranks that no other outdoes both in elements and in moments, of which Muon's `matrices` have one fewer."""
    loads = [
        (share.size, 2 * share.size - sum(share.pieces[name].stop for name in matrices & share.pieces.keys()))
        for share in dealt
    ]
    return {
        loads.index(load)
        for load in loads
        if not any(other != load and other[0] >= load[0] and other[1] >= load[1] for other in loads)
    }


def _alone(spec: JobSpec, limit: float, *, whole: bool = True) -> Footprint:
    timeline = Timeline(flop_rate(spec.card), TRANSFER_RATE) if spec.card and spec.offload else None
    batch, backend = _full_batch(spec), DryBackend(spec.card, timeline, limit)
    trainer = _trainer(spec, backend, *_telling_steps(spec))
    cost, model = _update(spec, trainer, batch, timeline), cast(Decoder, trainer.model)
    trainer.fingerprint()
    kept = model.network.arena().largest.kept
    if whole:
        trainer.epoch(_with_fewer_targets(spec, batch))
        trainer.evaluate([batch])
    sampler = _sampler(spec, model.network)
    if sampler is None:
        cache = model.cache()
        for prompt in heaviest_lengths(spec.config.context) if whole else ():
            cache.clear()
            model.decode(batch.inputs[:1, :prompt], cache)
    return replace(_held(backend, model.network.arena().largest, kept), cost=cost)


def _update(spec: JobSpec, trainer: Trainer, batch: Batch, timeline: Timeline | None) -> Cost:
    """Make one from the telling steps, and return what one of all the steps would cost."""
    lanes, length = _telling_steps(spec)
    lap = timeline.lap if timeline else lambda: NO_COST
    steps = []
    for _ in range(lanes * length):
        trainer.step(batch)
        steps.append(lap())
    trainer.close_group()
    update = lap()
    for cost in steps:
        update = update.plus(cost)
    more_lanes = spec.lane_count - lanes if length > 1 else 0
    for cost in steps[2:4]:
        update = update.plus(cost, more_lanes)
    return update.plus(steps[-1], spec.microbatches - (lanes + more_lanes) * length)


def _sampler(spec: JobSpec, network: Network) -> object:
    """What a run keeps to sample with, if anything. One that an objective has serves for all."""
    sampler, context = spec.objective._rehearse(network), spec.config.context
    if sampler is None and spec.is_sampled:
        return TextGenerator(network, Sampling(), lambda ids: False, rows=1, capacity=context).rehearse(
            context
        )
    return sampler


def _telling_steps(spec: JobSpec) -> tuple[int, int]:
    """The lanes, and the steps in each, that show every kind of step.

    All steps are alike unless the gradient is on the host. Then the first of a lane need not fetch it, and the last
    adds it to the earlier lanes, so a first, a middle and a last lane of two steps stand for all.
    """
    if "gradients" in spec.offload and spec.microbatches > 1:
        return min(spec.lane_count, 3), 2
    return 1, 1


def _trainer(spec: JobSpec, backend: DryBackend, lanes: int, length: int) -> Trainer:
    """Its group is still open after so many lanes of this length."""
    buffers = lanes if length > 1 else min(spec.lane_count, 2)
    return replace(spec, every=lanes * length + 1, samples=1, lanes=buffers).trainer(backend)


def _of_rank(ranks: DryRanks, spec: JobSpec, backend: DryBackend, batch: Batch) -> Footprint:
    """It goes as far as its own first step, and its own first batch of an evaluation."""
    member = Member(ranks, spec, backend, spec.new_dropout())
    starts = lane_starts(spec.microbatches, spec.lane_count)
    steps = 1 if spec.cut else starts[: ranks.rank + 1][-1] + 1
    member.epoch([batch] * steps)
    member.fingerprint()
    kept = member.model.network.arena().largest.kept
    member.epoch(_with_fewer_targets(spec, batch) * steps)
    member.summed_losses([batch] * (ranks.rank + 1))
    sampler = ranks.rank == 0 and _sampler(spec, member.model.network)
    used = _held(backend, member.model.network.arena().largest, kept)
    del sampler  # only now, as its memory goes with it
    return used


def _with_fewer_targets(spec: JobSpec, batch: Batch) -> list[Batch]:
    """The most tokens that are picked out for the head, which takes a copy of them."""
    return [
        spec.objective.largest(
            Batch(batch.inputs, np.where(np.arange(spec.tokens) < n, 0, IGNORE).reshape(batch.shape))
        )
        for n in selection_sizes(spec.tokens)[-1:]
    ]


def _held(backend: DryBackend, need: Need, kept: int) -> Footprint:
    held = backend.held()
    held.update(_scratch_by_part(need))
    held["weights"] += sum(held[part] for part in _WEIGHTS)
    return Footprint(
        {part: held[part] for part in PARTS}, ", ".join(need.place), kept, backend.held_on_host()
    )


def explicit_mask_bytes(spec: JobSpec) -> int:
    """What one forward's masks would hold in the explicit form. Training uses the fused form, which holds none."""
    elements = spec.model.demand(spec.dropout, (spec.batch, spec.config.context)).storable
    return elements * dtypes.wide(dtypes.parse(spec.dtype)).itemsize


def _scratch_by_part(need: Need) -> dict[str, int]:
    """Workspace is the rest of the arena: backward's temporaries, and the holes between buffers."""
    batch = sum(size for place, size in need.live.items() if "data" in place)
    activations = sum(size for place, size in need.live.items() if {"forward", "recompute"} & {*place})
    return {"batch": batch, "activations": activations, "workspace": need.nbytes - batch - activations}


def snapshot_bytes(spec: JobSpec) -> int:
    """The master weights, and all that the optimizer keeps."""
    moments = state_parts(replace(spec, ranks=1, cut=None, offload=NO_PART))["moments"]
    return sum(weight.size for weight in spec.model.changing.values()) * _itemsize(spec) + moments


def host_estimate(spec: JobSpec) -> int:
    """The peak resident memory of a run on the CPU, which comes while its largest tensor is saved. Data is extra."""
    return (
        _PROCESS
        + footprint(spec).peak
        + max(one.size for one in spec.model.weights.values()) * _itemsize(spec)
    )


def _itemsize(spec: JobSpec) -> int:
    return dtypes.wide(dtypes.parse(spec.dtype)).itemsize
