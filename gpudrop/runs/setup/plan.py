"""What a run would take, told before anything is allocated, on any machine."""

from dataclasses import replace
from typing import Any

import msgspec

from gpudrop.backend import dtypes
from gpudrop.backend.card import Card
from gpudrop.backend.dry import DryBackend
from gpudrop.backend.offload.parts import NO_PART, listed
from gpudrop.backend.offload.timeline import NO_COST
from gpudrop.backend.select import DEVICES, select
from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, Paths, recomputed_blocks
from gpudrop.flags import check_cut, cut_blocks
from gpudrop.memory.budget import CONTEXT_ALLOWANCE, DESIGN_CARD
from gpudrop.memory.footprint import TRANSFER_RATE, costs, explicit_mask_bytes, flop_rate, footprint
from gpudrop.memory.host import host_estimate, snapshot_bytes
from gpudrop.memory.offloading import hiding
from gpudrop.memory.traffic import idleness, traffic_bytes
from gpudrop.model.code import GivenCode, as_code
from gpudrop.parallel.launch import launched
from gpudrop.runs.setup.config_file import with_config
from gpudrop.runs.setup.fork import requested
from gpudrop.runs.setup.sizing import Sizing
from gpudrop.runs.setup.source import ModelSource
from gpudrop.runs.setup.spec import job_spec
from gpudrop.runs.setup.splits import Files, finder, is_there


class Modelled(msgspec.Struct, frozen=True, kw_only=True):
    """The least `seconds` that an update's products and transfers take at two rates, which are for a second."""

    seconds: float
    waiting: float  # the share of them in which the card computes nothing
    flops: float
    transfer_bytes: float


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """Sizes are in bytes. See docs/memory.md for each field."""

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
    vocabulary, and need not be there yet. With no data and no tokenizer, a preset keeps its own.
    The figures are those of the fullest of the `ranks`: by default as many as were launched, or two for a cut.
    """
    given = with_config(config, data=data, code=code, **settings)
    asked, fork = requested(given)
    ranks = max(launched().size, 2 if cut_blocks(asked.cut) else 1) if ranks is None else ranks
    check_cut(asked.cut, checks.whole("--ranks", ranks))
    files = Files(finder(asked, branch=bool(fork)).find(filter(is_there, asked.data)), [])
    model = ModelSource(
        asked, as_code(given.get("code")), files, fork.model(asked, files) if fork else None
    ).foreseen()
    card = _card(checks.one_of("--device", asked.device, DEVICES))
    sizing = Sizing.of(asked, job_spec(asked, model, DryBackend(card)), ranks)
    work, used = sizing.work, footprint(sizing.work)
    on_the_cpu = replace(work, card=None, offload=NO_PART, dtype=asked.dtype or dtypes.FLOAT32.name)
    modelled, hint, cost = None, sizing.hint, NO_COST
    if card is not None and work.offload and sizing.problem is None:
        cost = costs(work).update
        modelled = Modelled(
            seconds=cost.seconds, waiting=cost.waiting, flops=flop_rate(card), transfer_bytes=TRANSFER_RATE
        )
        hint = hiding(work, sizing.budget, chooses_offload=sizing.chooses_offload)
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
        budget_bytes=sizing.budget.total,
        limits=dict(sizing.budget.limits),
        allowance_bytes=0 if card is None else CONTEXT_ALLOWANCE,
        mask_bytes={"fused": 0, "explicit": explicit_mask_bytes(work)},
        traffic_bytes=traffic_bytes(work),
        idle=idleness(work),
        disk_bytes=(asked.keep + 2 + bool(fork)) * snapshot_bytes(work),  # the best, the next, and the fork
        host_estimate_bytes=host_estimate(on_the_cpu),
        fits=sizing.problem is None,
        problem=sizing.problem,
        hint=hint,
        trainable=sum(weight.size for weight in model.trained.values()),
        offload=listed(work.offload),
        host_bytes=used.host_bytes,
        host_parts={part: used.host[part] for part in listed(work.offload)},
        host_budget_bytes=int(sizing.budget.host),
        transfer_bytes=cost.moved.total(),
        modelled=modelled,
    )


def _card(device: str) -> Card | None:
    return None if device == "cpu" else select("auto").card or DESIGN_CARD
