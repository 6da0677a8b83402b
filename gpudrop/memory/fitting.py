"""Searching for what fits a budget: the batch and the lanes, which define the bits; then recomputation and offload."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from gpudrop.backend.offload.parts import EVERY_PART, NO_PART, Offload, listed
from gpudrop.backend.offload.timeline import Cost
from gpudrop.base.checks import NAMED_LEVELS, Recompute
from gpudrop.memory.budget import Budget
from gpudrop.memory.footprint import (
    Footprint,
    footprint,
    footprint_within,
    least_state,
    update_cost,
)
from gpudrop.training.spec import JobSpec

_AMPLE_TOKENS = 2**15  # of a microbatch: a larger one is no faster
# Past this a card gains less from a larger microbatch than from the blocks that its memory would spare recomputing.
_AMPLE_TOKENS_RECOMPUTED = 2**11
_WORTH_IT = 0.05  # the share of the time that a larger batch must save, as it takes more of the host

_NOTICED = 0.01  # the share of the time that less recomputation must save under offload
_WELL_WITHIN = 0.75  # of the budget: all of a run fits if its first update takes no more


def fits(spec: JobSpec, budget: Budget) -> bool:
    used = footprint_within(spec, budget.total)
    return used is not None and budget.excess(used) is None


def _may_fit(spec: JobSpec, budget: Budget) -> bool:
    """By its first update, which takes a third of the time. A limit on one part is of the whole run's peak."""
    used = footprint_within(spec, budget.total, whole=bool(budget.limits))
    return used is not None and budget.excess(used) is None


def is_hopeless(spec: JobSpec, budget: Budget) -> bool:
    """Whether the card and the host together cannot hold even its weights, gradients and moments."""
    return least_state(replace(spec, offload=NO_PART)) > budget.total + budget.host


def choose_shape(asked: JobSpec, budget: Budget, *, batch: bool, lanes: bool, may_offload: bool) -> JobSpec:
    """With whichever of those two may be chosen. The host's memory has no say in them.

    A job that no choice fits on the card takes one lane, and the batch that hides its transfers.
    """
    if not batch and not lanes:
        return asked
    found = fit_shape(asked, budget, batch=batch, lanes=lanes)
    if found is not None:
        return replace(found, recompute=asked.recompute)
    if lanes:
        asked = replace(asked, lanes=1)
    if batch and may_offload and asked.card is not None:
        return _batch_for_offload(asked, budget)
    return asked


def fit_shape(asked: JobSpec, budget: Budget, *, batch: bool, lanes: bool) -> JobSpec | None:
    """A job with the fastest batch and lanes that fit the card, and with the same tokens in an update.

    A lower level of recomputation comes first, then a larger batch. One lane, which saves a gradient buffer but
    cannot be shared between processes, is the last resort.
    """
    if least_state(asked) > budget.total:
        return None
    levels = [asked.recompute, *(level for level in _levels_after(asked) if level in NAMED_LEVELS)]
    lane_counts = [asked.lanes]
    if lanes:
        lane_counts.append(1)
    for lane_count, level in itertools.product(lane_counts, levels):
        spec = replace(asked, lanes=lane_count, recompute=level)
        if not batch:
            choices = [spec]
        elif level == "block" and spec.card is not None:
            choices = list(_batch_sizes(spec, _AMPLE_TOKENS_RECOMPUTED))
        else:
            choices = list(_batch_sizes(spec))
        # With one microbatch there is one gradient buffer, so the largest batch may fit where no other does.
        if fits(choices[0], budget):
            return choices[0]
        found = _first(choices[1:], partial(fits, budget=budget))
        if found is not None:
            return found
    return None


def fit_recomputation(asked: JobSpec, budget: Budget) -> JobSpec | None:
    """The job with the least recomputation that fits, from its own level on.

    Each block that is kept as under "cheap" spares a forward, which is the most that its memory can buy. So "none"
    comes only when no block is recomputed.
    """
    if least_state(asked) > budget.total:
        return None
    choices = [asked, *(replace(asked, recompute=level) for level in _levels_after(asked))]
    for spec in choices[:2]:  # the likeliest, which spares the search
        if fits(spec, budget):
            return spec
    found = _fewest_blocks(choices[2:], partial(_may_fit, budget=budget))
    if found is None or fits(found, budget):
        return found
    return _fewest_blocks(choices[2:], partial(fits, budget=budget))


def _fewest_blocks(choices: Sequence[JobSpec], serves: Callable[[JobSpec], bool]) -> JobSpec | None:
    """The last block is the first that backward needs, so recomputing it too may save nothing, or cost a little."""
    for last in (-2, -1):
        if len(choices) + last >= 0 and serves(choices[last]):
            return _first(choices[:last], serves) or choices[last]
    return None


def _batch_sizes(spec: JobSpec, most_tokens: int = _AMPLE_TOKENS) -> Iterator[JobSpec]:
    """The ways to cut an update's rows into equal microbatches, the largest first."""
    rows = spec.batch * spec.every
    for batch in range(min(rows, max(most_tokens // spec.config.context, 1)), 0, -1):
        if rows % batch == 0:
            yield replace(spec, batch=batch, every=rows // batch)


def _levels_after(spec: JobSpec) -> list[Recompute]:
    """Those that keep less than its own, in order."""
    blocks = spec.model.block_count
    if spec.recompute == "block":
        return []
    if isinstance(spec.recompute, int):
        return [*range(spec.recompute + 1, blocks), "block"]
    after_cheap: list[Recompute] = [*range(1, blocks), "block"]
    if spec.recompute == "cheap":
        return after_cheap
    return ["cheap", *after_cheap]


def _first(choices: Sequence[JobSpec], serves: Callable[[JobSpec], bool]) -> JobSpec | None:
    """Of jobs that each take less than the one before."""
    first = bisect.bisect_left(choices, True, key=serves)
    if first == len(choices):
        return None
    return choices[first]


def cheapest(
    measure: Callable[[Offload], Footprint],
    cost: Callable[[Offload], Cost],
    budget: Budget,
    everything: Footprint | None = None,
) -> Offload | None:
    """The parts that fit and move the fewest bytes.

    Offloading a part saves at most its own size, so each choice that fails rules out others without measuring them.
    """
    plain = measure(NO_PART)
    if budget.excess(plain) is None:
        return NO_PART
    everything = everything or measure(EVERY_PART)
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
    if not budget.host or is_hopeless(spec, budget):
        return None
    lean = replace(spec, offload=EVERY_PART)
    everything = footprint_within(lean, budget.total, whole=False)
    if everything is not None and everything.peak > _WELL_WITHIN * budget.total:
        everything = footprint_within(lean, budget.total)
    if everything is None:
        return None
    return cheapest(
        lambda parts: footprint(replace(spec, offload=parts)),
        lambda parts: update_cost(replace(spec, offload=parts)),
        budget,
        everything,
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
    if not recompute:
        return lean
    best = lean
    # The inputs cross beside the blocks' products, and leave room to keep more blocks.
    for some in dict.fromkeys([parts, parts | {"inputs"}]):
        roomy = fit_recomputation(replace(spec, offload=some), budget)
        # A second forward costs nothing where it runs beside transfers that backward would else wait for.
        if roomy is not None and update_cost(roomy).seconds < (1 - _NOTICED) * update_cost(best).seconds:
            best = roomy
    return best


def _batch_for_offload(asked: JobSpec, budget: Budget) -> JobSpec:
    best, seconds = asked, math.inf
    for spec in reversed([*_batch_sizes(asked)]):
        lean = replace(spec, recompute="block")
        parts = least_offload(lean, replace(budget, host=math.inf))
        if parts is None:
            break
        cost = update_cost(replace(lean, offload=parts))
        if cost.seconds > (1 - _WORTH_IT) * seconds:
            break
        best, seconds = spec, cost.seconds
        if cost.waiting <= _WORTH_IT:
            break
    return best


def _sum(by_part: Counter[str], parts: Offload) -> int:
    return sum(by_part[part] for part in parts)
