"""From a run's settings to the batch, the recomputation and the offload that fit its budget."""

import logging
import math
import re
from dataclasses import dataclass, replace
from functools import partial

from gpudrop.backend import dtypes
from gpudrop.backend.card import Card
from gpudrop.backend.dtypes import DType
from gpudrop.backend.offload.parts import NO_PART, spelled
from gpudrop.base.errors import InputError, OutOfMemoryError
from gpudrop.flags import Settings, cut_blocks, memory_bytes, offload_parts
from gpudrop.memory.advice import advice, is_hopeless
from gpudrop.memory.budget import CORE_8GB, LATE_ALLOWANCE, Budget, size
from gpudrop.memory.fitting import fit_shape
from gpudrop.memory.footprint import costs, footprint, least_state
from gpudrop.memory.lanes import one_lane_gain
from gpudrop.memory.machine import available_memory, total_memory, usual_host_memory
from gpudrop.memory.offloading import batch_for_offload, fit_same_bits, leanest, least_offload
from gpudrop.model.config import PRESETS
from gpudrop.training.spec import Cut, JobSpec

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sizing:
    """The job that fits; or, with a `problem`, the one that comes nearest."""

    work: JobSpec
    budget: Budget
    problem: str | None
    hint: str | None = None  # a flag that was left to its default, and would gain much
    chooses_offload: bool = False

    @classmethod
    def of(
        cls, settings: Settings, asked: JobSpec, ranks: int = 1, earlier: Settings | None = None
    ) -> "Sizing":
        """This depends on the settings and on total memory alone, never on what is free.

        A run that goes on from its `earlier` settings may recompute more than they say.
        """
        budget, parts = (
            _budget(settings, asked.card, dtypes.parse(asked.dtype), ranks),
            offload_parts(settings.offload),
        )
        parts = NO_PART if asked.card is None else parts
        shape = _shape(settings, asked, budget, ranks)
        recompute = settings.recompute in (None, earlier and earlier.recompute)
        asked = replace(shape, recompute=asked.recompute, offload=parts or NO_PART)
        found = fit_same_bits(asked, budget, recompute=recompute, offload=parts is None)
        if found is not None:
            hint = (
                None if settings.lanes or found.offload else one_lane_gain(found, budget, recompute=recompute)
            )
            return cls(found, budget, None, hint, chooses_offload=parts is None)
        chosen = {"recompute": recompute, "offload": parts is None, "every": settings.tokens_per_update}
        may_adapt = earlier is None and settings.model not in PRESETS
        nearest = advice(asked, budget, may_adapt=may_adapt, chosen=[name for name in chosen if chosen[name]])
        if earlier and re.search("--(context|batch|lanes) ", nearest):
            nearest += ", if you use `train --from` in place of `resume`"
        least, cause = _shortfall(asked, budget, recompute=recompute, offload=parts is None)
        return cls(least, budget, f"the run does not fit: {cause}; {nearest}")

    def __str__(self) -> str:
        used = footprint(work := self.work)
        parts = ", ".join(f"{part} {size(nbytes)}" for part, nbytes in used.parts.items())
        return (
            f"the plan was {size(used.peak)} for {work.model.parameter_count:,} parameters and microbatches of "
            f"{work.batch:,} x {work.config.context:,} tokens: {parts}"
        )

    def within_free_memory(self, free: int) -> JobSpec:
        """What other programs hold may call for more recomputation or offload, or stop the run. It changes no bit."""
        room = Budget(free - self.budget.left_free, host=self.budget.host)

        def fit_into(budget: Budget) -> JobSpec | None:
            as_planned = fit_same_bits(self.work, budget, recompute=True, offload=False)
            return as_planned or fit_same_bits(
                self.work, budget, recompute=True, offload=self.chooses_offload
            )

        lean = replace(self.work, recompute="block")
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
        if found != self.work:
            _log.warning(
                "only %s of the card is free, so this uses --recompute %s%s",
                size(room.total),
                found.recompute,
                f" --offload {spelled(found.offload)}" * bool(found.offload),
            )
        if found.offload and self.chooses_offload:
            _log.warning(
                "the card cannot hold the run, so --offload %s keeps %s on the host; that changes no bit, and the "
                "card waits for transfers about %s of the time (modelled, not timed)",
                spelled(found.offload),
                size(footprint(found).host_bytes),
                f"{costs(found).update.waiting:.0%}",
            )
        needed, available = footprint(found).host_bytes, available_memory()
        if needed > available:
            _log.warning(
                "the offload takes %s of the host's memory, and only %s is free; close other programs",
                size(needed),
                size(available),
            )
        return found


def _shortfall(asked: JobSpec, budget: Budget, *, recompute: bool, offload: bool) -> tuple[JobSpec, str]:
    """The job that comes nearest to fitting, by whichever of those settings may be chosen, and what it lacks."""
    least = leanest(asked, recompute=recompute, offload=offload and budget.host > 0)
    if is_hopeless(asked, budget):
        state = least_state(replace(asked, offload=NO_PART))
        cause = f"its weights, gradients and moments alone take {size(state)}, and the budget is {size(budget.total)}"
        if budget.host:
            cause += f", with a --host-memory of {size(int(budget.host))}"
        return least, cause
    if offload and least.offload:  # if the host is what is short, no more should go there than must
        parts = least_offload(least, replace(budget, host=math.inf))
        least = replace(least, offload=parts or least.offload)
    cause = str(budget.excess(footprint(least)))
    if least == asked:
        return least, cause
    flags = []
    if least.recompute != asked.recompute:
        flags.append(f"--recompute {least.recompute}")
    if least.offload != asked.offload:
        flags.append(f"--offload {spelled(least.offload)}")
    return least, f"even with {' '.join(flags)}, {cause}"


def _shape(settings: Settings, asked: JobSpec, budget: Budget, ranks: int) -> JobSpec:
    """With the batch and the lanes, which define the bits. So neither `--offload` nor the host has a say in them.

    They are those of one process, if that can hold the run: `ranks` must change no bit.
    """
    is_free = settings.tokens_per_update is not None
    recompute, batch, lanes = (
        settings.recompute is None,
        is_free and settings.batch is None,
        is_free and settings.lanes is None,
    )
    blocks = cut_blocks(settings.cut) if ranks == 2 else None
    spread = partial(replace, recompute=asked.recompute, ranks=ranks, cut=Cut(blocks) if blocks else None)
    if not batch and not lanes:
        return spread(asked)
    found = fit_shape(asked, budget, recompute=recompute, batch=batch, lanes=lanes)
    if found is None and ranks > 1:
        found = fit_shape(spread(asked), budget, recompute=recompute, batch=batch, lanes=False)
    if found is not None:
        return spread(found)
    if lanes:
        asked = replace(asked, lanes=1)
    may_offload = asked.card is not None and settings.resource_profile is None
    if batch and may_offload and not is_hopeless(spread(asked), budget):
        asked = batch_for_offload(asked, budget, recompute=recompute)
    return spread(asked)


def _budget(settings: Settings, card: Card | None, dtype: DType, ranks: int) -> Budget:
    if settings.resource_profile is not None:
        if card is None or dtype.itemsize != 2:
            raise InputError(f"the profile {settings.resource_profile} is for a GPU in bfloat16 or float16")
        budget = CORE_8GB
    else:
        budget = Budget(total_memory()) if card is None else Budget.of(card)
    if card is not None and (settings.resource_profile is None or offload_parts(settings.offload)):
        host = usual_host_memory() if settings.host_memory is None else memory_bytes(settings.host_memory)
        budget = replace(budget, host=host // ranks)  # as they may share a machine
    return budget if settings.memory is None else replace(budget, total=memory_bytes(settings.memory))
