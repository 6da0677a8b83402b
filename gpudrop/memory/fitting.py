"""Choosing the batch, the lanes and the recomputation that fit a budget."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpudrop.base.checks import NAMED_LEVELS, Recompute
from gpudrop.memory.budget import Budget
from gpudrop.memory.footprint import footprint_within, least_state
from gpudrop.training.spec import JobSpec

_AMPLE_TOKENS = 2**15  # of a microbatch: a larger one is no faster
# Past this a card gains less from a larger microbatch than from the blocks that its memory would spare recomputing.
_AMPLE_TOKENS_RECOMPUTED = 2**11


def fits(spec: JobSpec, budget: Budget) -> bool:
    used = footprint_within(spec, budget.total)
    return used is not None and budget.excess(used) is None


def fit_shape(asked: JobSpec, budget: Budget, *, recompute: bool, batch: bool, lanes: bool) -> JobSpec | None:
    """A job with the fastest batch and lanes that fit, changing only what is allowed and never an update's tokens.

    A lower level of recomputation comes first, then a larger batch. One lane, which saves a gradient buffer but
    cannot be shared between processes, is the last resort.
    """
    if least_state(asked) > budget.total:
        return None
    levels: list[Recompute] = [asked.recompute]
    if recompute:
        levels += [level for level in _levels_after(asked) if level in NAMED_LEVELS]
    for lane_count in (asked.lanes, 1) if lanes else (asked.lanes,):
        for level in levels:
            spec = replace(asked, lanes=lane_count, recompute=level)
            choices = list(splits(spec)) if batch else [spec]
            if batch and recompute and level == "block" and spec.card is not None:
                choices = list(splits(spec, _AMPLE_TOKENS_RECOMPUTED))
            # With one microbatch there is one gradient buffer, so the largest batch may fit where no other does.
            if fits(choices[0], budget):
                return choices[0]
            found = _first_that_fits(choices[1:], budget)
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
    # The last block is the first that backward needs, so recomputing it too may save nothing, or cost a little.
    for last in (-2, -1):
        if len(choices) + last >= 2 and fits(choices[last], budget):
            return _first_that_fits(choices[2:last], budget) or choices[last]
    return None


def splits(spec: JobSpec, most_tokens: int = _AMPLE_TOKENS) -> Iterator[JobSpec]:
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
    return after_cheap if spec.recompute == "cheap" else ["cheap", *after_cheap]


def _first_that_fits(choices: Sequence[JobSpec], budget: Budget) -> JobSpec | None:
    """Of jobs that each take less than the one before."""
    first = bisect.bisect_left(choices, True, key=lambda choice: fits(choice, budget))
    return choices[first] if first < len(choices) else None
