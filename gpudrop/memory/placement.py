"""Where a job runs, with what recomputation and offload; or why it cannot, and the nearest flags that fit."""

import logging
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from gpudrop.backend.offload.parts import EVERY_PART, NO_PART, spelled
from gpudrop.base.errors import InputError, OutOfMemoryError
from gpudrop.memory.budget import (
    LATE_ALLOWANCE,
    Budget,
    available_memory,
    size,
)
from gpudrop.memory.fitting import (
    fit_recomputation,
    fit_same_bits,
    fit_shape,
    fits,
    is_hopeless,
    leanest,
    least_offload,
)
from gpudrop.memory.footprint import footprint, least_state, update_cost
from gpudrop.model.lora import LoRA
from gpudrop.model.quantized import Quantization
from gpudrop.training.spec import JobSpec

Caveat = Callable[[JobSpec], str]  # the words that follow the advice of a job with other bits

_USUAL_RANK = 16

_log = logging.getLogger(__name__)


def no_caveat(found: JobSpec) -> str:
    return ""


@dataclass(frozen=True)
class Placement:
    """The `spec` has the ranks, the cut, the recomputation and the offload, none of which changes a bit.

    It fits the `budget`; or, with a `problem`, it is the one that comes nearest.
    """

    spec: JobSpec
    budget: Budget
    chooses_offload: bool
    problem: str | None = None

    @classmethod
    def fit(
        cls,
        asked: JobSpec,
        budget: Budget,
        chosen: Collection[str],
        *,
        may_adapt: bool = False,
        caveat: Caveat = no_caveat,
    ) -> "Placement":
        """It may change the "recompute" and the "offload" if they are among the `chosen`. The rest is for `advice`."""
        recompute, offload = "recompute" in chosen, "offload" in chosen
        found = fit_same_bits(asked, budget, recompute=recompute, offload=offload)
        if found is not None:
            return cls(found, budget, offload)
        nearest = advice(asked, budget, may_adapt=may_adapt, chosen=chosen, caveat=caveat)
        least, cause = _shortfall(asked, budget, recompute=recompute, offload=offload)
        return cls(least, budget, offload, f"the run does not fit: {cause}; {nearest}")

    def check(self) -> None:
        if self.problem:
            raise InputError(self.problem)

    def __str__(self) -> str:
        work, used = self.spec, footprint(self.spec)
        parts = ", ".join(f"{part} {size(nbytes)}" for part, nbytes in used.parts.items())
        return (
            f"the plan was {size(used.peak)} for {work.model.parameter_count:,} parameters and microbatches of "
            f"{work.batch:,} x {work.config.context:,} tokens: {parts}"
        )

    def within_free_memory(self, free: int) -> JobSpec:
        """What other programs hold may call for more recomputation or offload, or stop the run. It changes no bit."""
        room = Budget(free - self.budget.left_free, host=self.budget.host)

        def fit_into(budget: Budget) -> JobSpec | None:
            as_planned = fit_same_bits(self.spec, budget, recompute=True, offload=False)
            return as_planned or fit_same_bits(
                self.spec, budget, recompute=True, offload=self.chooses_offload
            )

        lean = replace(self.spec, recompute="block")
        barely = fit_into(room)
        if barely is None:
            raise OutOfMemoryError(
                f"the card has only {size(max(room.total, 0))} free for the run, which takes at "
                f"least {size(footprint(lean).peak)}; "
                "close other programs that use the card, or start a run with a smaller --memory"
            )
        found = fit_into(replace(room, total=room.total - LATE_ALLOWANCE))
        if found is None:  # the allowance is an estimate, and so no ground for a refusal
            found = min(barely, lean, key=lambda work: footprint(work).peak)
            _log.warning(
                "the run leaves only %s of the card for CUDA's code and graphs, and may run out of memory; "
                "close other programs that use the card",
                size(room.total - footprint(found).peak),
            )
        if found != self.spec:
            flags = f"--recompute {found.recompute}"
            if found.offload:
                flags += f" --offload {spelled(found.offload)}"
            _log.warning("only %s of the card is free, so this uses %s", size(room.total), flags)
        if found.offload and self.chooses_offload:
            _log.warning(
                "the card cannot hold the run, so --offload %s keeps %s in RAM; the results are identical, but "
                "the card waits for transfers about %s of the time (an estimate, not a measurement)",
                spelled(found.offload),
                size(footprint(found).host_bytes),
                f"{update_cost(found).waiting:.0%}",
            )
        needed, available = footprint(found).host_bytes, available_memory()
        if needed > available:
            _log.warning(
                "the offload takes %s of RAM, and only %s is free; close other programs",
                size(needed),
                size(available),
            )
        return found


def _shortfall(asked: JobSpec, budget: Budget, *, recompute: bool, offload: bool) -> tuple[JobSpec, str]:
    """The job that comes nearest to fitting, by whichever of those settings may be chosen, and what it lacks."""
    least = leanest(asked, recompute=recompute, offload=offload and budget.host > 0)
    if is_hopeless(asked, budget):
        state = least_state(replace(asked, offload=NO_PART))
        cause = (
            "its weights, gradients and optimizer state alone take "
            f"{size(state)}, and the budget is {size(budget.total)}"
        )
        if budget.host:
            cause += f", with a --host-memory of {size(int(budget.host))}"
        return least, cause
    if offload and least.offload:  # if the host is what is short, no more should go there than must
        parts = least_offload(least, replace(budget, host=math.inf))
        least = replace(least, offload=parts or least.offload)
    elif recompute and not least.offload:  # to recompute the last block too may cost a little
        but_one = replace(least, recompute=max(least.model.block_count - 1, 0))
        least = min(least, but_one, key=lambda spec: footprint(spec).peak)
    cause = str(budget.excess(footprint(least)))
    if least == asked:
        return least, cause
    flags = []
    if least.recompute != asked.recompute:
        flags.append(f"--recompute {least.recompute}")
    if least.offload != asked.offload:
        flags.append(f"--offload {spelled(least.offload)}")
    return least, f"even with {' '.join(flags)}, {cause}"


def advice(
    asked: JobSpec,
    budget: Budget,
    *,
    may_adapt: bool = False,
    chosen: Collection[str] = (),
    caveat: Caveat = no_caveat,
) -> str:
    """The nearest flags that would fit: the same update if that can be had, else a shorter context, or adapters.

    The settings that are `chosen` for the user need no flag.
    """
    plain = replace(asked, offload=NO_PART)
    candidates = [plain]
    if may_adapt:
        candidates += _lighter(plain)
    ways = []
    for spec in candidates:
        try:
            found = _nearest(spec, budget)
        except InputError:  # no adapter would train: the model has no linear layers, or --freeze covers them
            if spec is plain:
                raise
            continue
        if found is None:
            continue
        if (
            spec is not plain
            and _flags(spec)["quantize"] == "int8"
            and found.config.context < asked.config.context
        ):
            continue  # NF4 comes nearer
        before, after = _flags(asked), _flags(found)
        if found.offload or asked.offload:
            after["offload"] = "auto"
        changes = [name for name in after if after[name] != before.get(name) and name not in chosen]
        way = " ".join(f"--{name} {after[name]}" for name in changes)
        if set(changes) - {"recompute", "offload"}:
            way += caveat(found)
        ways.append(way)
        if found.config.context == asked.config.context:
            break
    if ways:
        return f"it fits with {', or with '.join(ways)}"
    if is_hopeless(plain, budget):
        return "no batch or context changes that; choose a smaller --model"
    return "no batch or context is small enough; choose a smaller --model"


def _nearest(spec: JobSpec, budget: Budget) -> JobSpec | None:
    if is_hopeless(spec, budget):
        return None
    context = spec.config.context
    while context:
        shorter = replace(spec, model=spec.model.with_context(context))
        found = (
            fit_recomputation(shorter, budget)
            or fit_shape(shorter, budget, batch=False, lanes=True)
            or fit_shape(shorter, budget, batch=True, lanes=True)
        )
        if found:
            return found
        if budget.host:
            found = _nearest_with_offload(replace(shorter, recompute="block"), budget)
            if found:
                return found
        context //= 2
    return None


def _nearest_with_offload(spec: JobSpec, budget: Budget) -> JobSpec | None:
    """Any parts that fit will do, so all of them are tried before the search for the best."""
    shapes = [spec]
    if spec.lane_count > 1 and spec.ranks == 1:
        shapes.append(replace(spec, lanes=1))
    if spec.batch > 1:
        shapes.append(replace(spec, batch=1, every=spec.batch * spec.every, lanes=1))
    for shape in shapes:
        everything = replace(shape, offload=EVERY_PART)
        if fits(everything, budget) or least_offload(shape, budget) is not None:
            return everything
    return None


def _lighter(spec: JobSpec) -> Iterator[JobSpec]:
    """With an adapter, then with its base in int8 too, and then in NF4."""
    model = spec.model
    if model.adapter is None:
        model = replace(model, adapter=LoRA(_USUAL_RANK).adapter())
        yield replace(spec, model=model)
    if model.quantization is None:
        yield replace(spec, model=replace(model, quantization=Quantization.of("int8")))
    if model.quantization is None or model.quantization.kind != "nf4":
        yield replace(spec, model=replace(model, quantization=Quantization.of("nf4")))


def _flags(spec: JobSpec) -> dict[str, object]:
    return {
        "lora": spec.model.adapter and spec.model.adapter.rank,
        "quantize": spec.model.quantization and spec.model.quantization.kind,
        "context": spec.config.context,
        "batch": spec.batch,
        "every": spec.every,
        "lanes": spec.lanes,
        "recompute": spec.recompute,
    }
