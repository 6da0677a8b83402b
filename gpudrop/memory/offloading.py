"""Choosing what goes to the host when the card cannot hold a job, and the batch that hides its transfers."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from gpudrop.backend.offload.parts import EVERY_PART, NO_PART, Offload, listed
from gpudrop.memory.budget import Budget
from gpudrop.memory.fitting import fit, splits
from gpudrop.memory.footprint import Footprint, footprint, least_state
from gpudrop.training.spec import JobSpec

_HIDDEN = 0.1  # transfers count as hidden if the card waits for them no more than this share of the time
_WORTH_IT = 0.05  # the share of the time that a larger batch must save, as it takes more of the host


def cheapest(measure: Callable[[Offload], Footprint], budget: Budget) -> Offload | None:
    """The parts that fit and move the fewest bytes.

    Offloading a part saves at most its own size, so each choice that fails rules out others without measuring them.
    """
    if budget.excess(plain := measure(NO_PART)) is None:
        return NO_PART
    everything, over = measure(EVERY_PART), {NO_PART: plain.peak - budget.total}
    parts = listed(frozenset(everything.host))
    choices = [frozenset(some) for n in range(len(parts)) for some in itertools.combinations(parts, n + 1)]
    choices.sort(key=lambda choice: (_sum(everything.update.moved, choice), _sum(everything.host, choice)))
    for choice in choices:
        is_enough = all(_sum(everything.host, choice - failed) >= excess for failed, excess in over.items())
        if is_enough and _sum(everything.host, choice) <= budget.host:
            if budget.excess(used := measure(choice)) is None:
                return choice
            over[choice] = used.peak - budget.total
    return None


def offloaded(asked: JobSpec, budget: Budget, *, recompute: bool) -> JobSpec | None:
    """The job with the offload that it needs, which is none if recomputation is enough. It changes no bit."""
    plain = replace(asked, offload=NO_PART)
    found = fit(plain, budget, recompute=recompute, batch=False, lanes=False)
    if found or not budget.host or least_state(plain) > budget.total + budget.host:
        return found
    leanest = replace(plain, recompute="block") if recompute else plain
    parts = cheapest(lambda offload: footprint(replace(leanest, offload=offload)), budget)
    if parts is None or "inputs" in parts:  # which only the recomputation of blocks sets aside
        return None if parts is None else replace(leanest, offload=parts)
    return fit(replace(asked, offload=parts), budget, recompute=recompute, batch=False, lanes=False)


def fit_same_bits(spec: JobSpec, budget: Budget, *, recompute: bool, offload: bool) -> JobSpec | None:
    """By whichever of those two settings it may choose."""
    if offload:
        return offloaded(spec, budget, recompute=recompute)
    return fit(spec, budget, recompute=recompute, batch=False, lanes=False)


def shaped_for_offload(
    asked: JobSpec, budget: Budget, *, recompute: bool, batch: bool, lanes: bool
) -> JobSpec:
    """The batch and the lanes for a job that no choice of them fits on the card. The host has no say in them."""
    best, seconds = replace(asked, lanes=1) if lanes else asked, math.inf
    for spec in reversed([*splits(best)]) if batch else ():
        found = offloaded(spec, replace(budget, host=math.inf), recompute=recompute)
        if found is None or (cost := footprint(found).update).seconds > (1 - _WORTH_IT) * seconds:
            break
        best, seconds = spec, cost.seconds
        if cost.waiting <= _WORTH_IT:
            break
    return best


def hiding(spec: JobSpec, budget: Budget, *, chooses_offload: bool) -> str | None:
    """The flags that would hide the transfers of a job that waits for them, in words.

    A larger batch hides those of a microbatch, and more microbatches those of the optimizer.
    """
    if (waiting := footprint(spec).update.waiting) <= _HIDDEN:
        return None
    best = replace(spec, lanes=1 if "gradients" in spec.offload and spec.ranks == 1 else spec.lane_count)
    while footprint(best).step.waiting > _HIDDEN / 2:
        doubled = replace(best, batch=2 * best.batch, every=max(best.every // 2, 1))
        larger = fit_same_bits(doubled, budget, recompute=True, offload=chooses_offload)
        if (
            larger is None
            or footprint(larger).step.seconds > 2 * (1 - _WORTH_IT) * footprint(best).step.seconds
        ):
            break
        best = larger
    used, every = footprint(best), best.every
    goal, cost = max(_HIDDEN, used.step.waiting + _HIDDEN / 2), used.update
    while cost.waiting > goal:
        cost, every = cost.plus(used.step, every), 2 * every
    if cost.waiting > waiting - _WORTH_IT:
        return None
    return (
        f"with --batch {best.batch} --every {every} --lanes {min(best.lane_count, every)} the card would wait "
        f"{cost.waiting:.0%} of the time (modelled, not timed); an update would have "
        f"{best.tokens * every:,} tokens, and the run other bits"
    )


def _sum(by_part: Counter[str], parts: Offload) -> int:
    return sum(by_part[part] for part in parts)
