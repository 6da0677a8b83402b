"""Choosing what goes to the host when the card cannot hold a job, and the batch that hides its transfers."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from gpudrop.backend.offload.parts import EVERY_PART, NO_PART, Offload, listed
from gpudrop.backend.offload.timeline import Cost
from gpudrop.memory.budget import Budget
from gpudrop.memory.fitting import fit_recomputation, fits, splits
from gpudrop.memory.footprint import Footprint, costs, footprint, footprint_within, least_state
from gpudrop.training.spec import JobSpec

_HIDDEN = 0.1  # transfers count as hidden if the card waits for them no more than this share of the time
_WORTH_IT = 0.05  # the share of the time that a larger batch must save, as it takes more of the host

_NOTICED = 0.01


def cheapest(
    measure: Callable[[Offload], Footprint], cost: Callable[[Offload], Cost], budget: Budget
) -> Offload | None:
    """The parts that fit and move the fewest bytes.

    Offloading a part saves at most its own size, so each choice that fails rules out others without measuring them.
    """
    plain = measure(NO_PART)
    if budget.excess(plain) is None:
        return NO_PART
    everything = measure(EVERY_PART)
    if everything.peak > budget.total:
        return None
    sizes, over = everything.host, {NO_PART: plain.peak - budget.total}
    parts = listed(frozenset(sizes))
    choices = [frozenset(some) for n in range(len(parts)) for some in itertools.combinations(parts, n + 1)]
    choices = [choice for choice in choices if over[NO_PART] <= _sum(sizes, choice) <= budget.host]
    if choices:
        moved = cost(EVERY_PART).moved
        choices.sort(key=lambda choice: (_sum(moved, choice), _sum(sizes, choice)))
    for choice in choices:
        if all(_sum(sizes, choice - failed) >= excess for failed, excess in over.items()):
            used = measure(choice)
            if budget.excess(used) is None:
                return choice
            over[choice] = used.peak - budget.total
    return None


def leanest(spec: JobSpec, *, recompute: bool, offload: bool) -> JobSpec:
    """The job that takes least of the card, by whichever of those two settings may be chosen."""
    if recompute:
        spec = replace(spec, recompute="block")
    if offload and spec.card is not None:
        spec = replace(spec, offload=EVERY_PART)
    return spec


def least_offload(spec: JobSpec, budget: Budget) -> Offload | None:
    """The parts with which a job fits at its own recomputation."""
    if not budget.host or least_state(replace(spec, offload=NO_PART)) > budget.total + budget.host:
        return None
    if footprint_within(replace(spec, offload=EVERY_PART), budget.total) is None:
        return None
    return cheapest(
        lambda parts: footprint(replace(spec, offload=parts)),
        lambda parts: costs(replace(spec, offload=parts)).update,
        budget,
    )


def fit_same_bits(spec: JobSpec, budget: Budget, *, recompute: bool, offload: bool) -> JobSpec | None:
    """By whichever of those two settings it may choose. Nothing is offloaded if recomputation is enough."""
    if offload:
        spec = replace(spec, offload=NO_PART)
    found = None
    if recompute:
        found = fit_recomputation(spec, budget)
    elif fits(spec, budget):
        found = spec
    if found or not offload:
        return found
    lean = leanest(spec, recompute=recompute, offload=False)
    parts = least_offload(lean, budget)
    if parts is None:
        return None
    lean = replace(lean, offload=parts)
    roomy = fit_recomputation(replace(spec, offload=parts), budget) if recompute else None
    # A second forward costs nothing where it runs beside transfers that backward would else wait for.
    if roomy is not None and costs(roomy).update.seconds < (1 - _NOTICED) * costs(lean).update.seconds:
        return roomy
    return lean


def batch_for_offload(asked: JobSpec, budget: Budget, *, recompute: bool) -> JobSpec:
    """With the batch that suits a job which no batch fits on the card. The host has no say in it."""
    best, seconds = asked, math.inf
    for spec in reversed([*splits(asked)]):
        lean = leanest(spec, recompute=recompute, offload=False)
        parts = least_offload(lean, replace(budget, host=math.inf))
        if parts is None:
            break
        cost = costs(replace(lean, offload=parts)).update
        if cost.seconds > (1 - _WORTH_IT) * seconds:
            break
        best, seconds = spec, cost.seconds
        if cost.waiting <= _WORTH_IT:
            break
    return best


def hiding(spec: JobSpec, budget: Budget, *, chooses_offload: bool) -> str | None:
    """The flags that would hide the transfers of a job that waits for them, in words.

    A larger batch hides those of a microbatch, and more microbatches those of the optimizer.
    """
    if (waiting := costs(spec).update.waiting) <= _HIDDEN:
        return None
    best = replace(spec, lanes=1 if "gradients" in spec.offload and spec.ranks == 1 else spec.lane_count)
    while costs(best).step.waiting > _HIDDEN / 2:
        doubled = replace(best, batch=2 * best.batch, every=max(best.every // 2, 1))
        larger = fit_same_bits(doubled, budget, recompute=True, offload=chooses_offload)
        if larger is None or costs(larger).step.seconds > 2 * (1 - _WORTH_IT) * costs(best).step.seconds:
            break
        best = larger
    used, every = costs(best), best.every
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
