"""What a run would take, and what it would learn from. Both are told without training, on any machine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import Any

import msgspec
from msgspec.structs import asdict

from gpudrop.backend import dtypes
from gpudrop.backend.dry import DryBackend
from gpudrop.backend.offload.parts import NO_PART, listed
from gpudrop.backend.offload.timeline import NO_COST
from gpudrop.backend.select import DEVICES, select
from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, Paths, recomputed_blocks
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.data.summary import DataSummary, Preview, previews, summarize
from gpudrop.flags import DEFAULT_PREVIEWS, check_cut, cut_blocks
from gpudrop.memory.budget import CONTEXT_ALLOWANCE, DESIGN_CARD
from gpudrop.memory.fitting import fit_recomputation
from gpudrop.memory.footprint import (
    TRANSFER_RATE,
    explicit_mask_bytes,
    flop_rate,
    footprint,
    host_estimate,
    snapshot_bytes,
    update_cost,
)
from gpudrop.memory.placement import Placement
from gpudrop.memory.traffic import idleness, traffic_bytes
from gpudrop.model.code import GivenCode
from gpudrop.parallel.launch import launched
from gpudrop.runs.cautions import warn_if_little_is_seen, warn_of_many_passes
from gpudrop.runs.config_file import with_config
from gpudrop.runs.resolve import Resolution


class Modelled(msgspec.Struct, frozen=True, kw_only=True):
    """The least `seconds` that an update's products and transfers take at two rates, which are for a second."""

    seconds: float
    waiting: float  # the share of them in which the card computes nothing
    flops: float
    transfer_bytes: float


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """Sizes are in bytes. See docs/results.md for each field."""

    parameters: int
    device: str
    dtype: str
    context: int
    batch: int
    every: int
    lanes: int
    recompute: str
    recomputed_blocks: int
    ranks: int
    parts: dict[str, int]
    peak_bytes: int
    peak_at: str
    kept_bytes: int
    budget_bytes: int
    limits: dict[str, int]
    allowance_bytes: int
    mask_bytes: dict[str, int]
    traffic_bytes: int
    idle: str | None
    disk_bytes: int
    host_estimate_bytes: int
    fits: bool
    problem: str | None
    hint: str | None
    trainable: int
    offload: list[str]
    host_bytes: int
    host_parts: dict[str, int]
    host_budget_bytes: int
    transfer_bytes: int
    modelled: Modelled | None


def plan(
    data: Paths = (),
    *,
    config: AnyPath | None = None,
    ranks: int | None = None,
    code: GivenCode | None = None,
    **settings: Any,
) -> Plan:
    """The memory of `train(data, **settings)`. It needs no GPU, no CuPy and no model's weights.

    With no GPU here, it plans for an 8 GB card unless the device is "cpu". The data serves only to foresee the
    vocabulary, the context and an adapter's rows, and need not be there yet. With no data and no tokenizer, a
    preset keeps its own vocabulary.
    The figures are for the fullest of `ranks` processes: by default as many as were launched, or two with `cut`.
    """
    resolution = Resolution(with_config(config, data=data, code=code, **settings), foreseeing=True)
    asked, model = resolution.asked, resolution.foreseen()
    if ranks is None:
        ranks = max(launched().size, 2 if cut_blocks(asked.cut) else 1)
    check_cut(asked.cut, checks.whole("--ranks", ranks))
    card = None
    if checks.one_of("--device", asked.device, DEVICES) != "cpu":
        card = select("auto").card or DESIGN_CARD

    placement = resolution.placement(model, DryBackend(card), ranks)
    work, used = placement.spec, footprint(placement.spec)
    modelled, cost, hint = None, NO_COST, None
    if card is not None and work.offload and placement.problem is None:
        cost = update_cost(work)
        modelled = Modelled(
            seconds=cost.seconds, waiting=cost.waiting, flops=flop_rate(card), transfer_bytes=TRANSFER_RATE
        )
    if asked.lanes is None and asked.recompute is None:
        hint = _gain_of_one_lane(placement)
    on_the_cpu = replace(work, card=None, offload=NO_PART, dtype=asked.dtype or dtypes.FLOAT32.name)
    snapshots = asked.keep + 2  # the best, and the next
    if resolution.branch is not None:
        snapshots += 1
    return Plan(
        parameters=model.parameter_count,
        device="CPU" if card is None else card.name,
        dtype=work.dtype,
        context=model.config.context,
        batch=work.batch,
        every=work.every,
        lanes=work.lane_count,
        recompute=str(work.recompute),
        recomputed_blocks=recomputed_blocks(work.recompute, model.block_count),
        ranks=ranks,
        parts=dict(used.parts),
        peak_bytes=used.peak,
        peak_at=used.peak_at,
        kept_bytes=used.kept,
        budget_bytes=placement.budget.total,
        limits=dict(placement.budget.limits),
        allowance_bytes=0 if card is None else CONTEXT_ALLOWANCE,
        mask_bytes={"fused": 0, "explicit": explicit_mask_bytes(work)},
        traffic_bytes=traffic_bytes(work),
        idle=idleness(work),
        disk_bytes=snapshots * snapshot_bytes(work),
        host_estimate_bytes=host_estimate(on_the_cpu),
        fits=placement.problem is None,
        problem=placement.problem,
        hint=hint,
        trainable=sum(weight.size for weight in model.trained.values()),
        offload=listed(work.offload),
        host_bytes=used.host_bytes,
        host_parts={part: used.host[part] for part in listed(work.offload.union(+used.host))},
        host_budget_bytes=int(placement.budget.host),
        transfer_bytes=cost.moved.total(),
        modelled=modelled,
    )


def _gain_of_one_lane(placement: Placement) -> str | None:
    """Lanes take a second gradient buffer, which a single card has no use for but to match the bits of several."""
    spec = placement.spec
    if (
        placement.problem
        or spec.offload
        or spec.ranks > 1
        or spec.lane_count == 1
        or spec.recompute == "none"
    ):
        return None
    single = fit_recomputation(replace(spec, lanes=1, recompute="none"), placement.budget)
    if single is None or single.recompute == spec.recompute:
        return None
    return (
        f"with --lanes 1 the run would fit with --recompute {single.recompute}; it would give "
        "slightly different results, and could not later be shared between GPUs"
    )


class Inspection(DataSummary, frozen=True, kw_only=True):
    """`problem` is why `train` would refuse this data, if it would."""

    examples: list[Preview]
    warnings: list[str]
    problem: str | None


def inspect_data(
    data: Paths = (),
    *,
    config: AnyPath | None = None,
    examples: int = DEFAULT_PREVIEWS,
    reading: Progress | None = None,
    **settings: Any,
) -> Inspection:
    """The data of `train(data, **settings)`, with its first few `examples`. It needs no GPU and no model's weights.

    Warnings are returned and not logged. `reading` is told the bytes done and their total, if they have to be encoded.
    """
    count, progress = checks.whole("--examples", examples, least=0), reading or unwatched
    given = with_config(config, data=data, **settings)
    with _collected_warnings() as warnings:
        resolution = Resolution(given, progress)
        spec = resolution.spec(resolution.model, DryBackend(None))
        splits, context = resolution.splits, spec.config.context
        shown = splits
        if splits.problem(context):
            shown = splits._replace(training=splits.whole.corpus, mix=None)
        batches = resolution.batches(shown, spec)
        warn_of_many_passes(resolution.steps(batches), batches)
        warn_if_little_is_seen(resolution.asked, resolution.files, resolution.steps(batches), batches)
    return Inspection(
        **asdict(summarize(splits, batches.windows)),
        examples=previews(splits.whole, resolution.origin.tokenizer, context, count),
        warnings=[record.getMessage() for record in warnings],
        problem=resolution.problem,
    )


@contextmanager
def _collected_warnings() -> Iterator[list[logging.LogRecord]]:
    logger, collector = logging.getLogger("gpudrop"), BufferingHandler(capacity=2**31)
    before = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [collector], False
    logger.setLevel(logging.WARNING)
    try:
        yield collector.buffer
    finally:
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)
