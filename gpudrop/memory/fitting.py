"""Choosing the settings that fit a budget."""

import bisect
from collections.abc import Iterator
from dataclasses import replace

from gpudrop.autograd.recording import RECOMPUTE
from gpudrop.memory.budget import Budget
from gpudrop.memory.footprint import footprint, least_state
from gpudrop.training.spec import JobSpec

_AMPLE_TOKENS = 2**15  # of a microbatch: a larger one is no faster


def fit(asked: JobSpec, budget: Budget, *, recompute: bool, batch: bool, lanes: bool) -> JobSpec | None:
    """The fastest job that fits, changing only what the flags allow and never the tokens in an update.

    Less recomputation comes first, then a larger batch. One lane, which saves a gradient buffer but cannot be
    shared between processes, is the last resort.
    """
    if least_state(asked) > budget.total:
        return None
    levels = RECOMPUTE[RECOMPUTE.index(asked.recompute) :] if recompute else (asked.recompute,)
    for lane_count in (asked.lanes, 1) if lanes else (asked.lanes,):
        for level in levels:
            spec = replace(asked, lanes=lane_count, recompute=level)
            choices = list(splits(spec)) if batch else [spec]
            # With one microbatch there is one gradient buffer, so the largest batch may fit where no other does.
            if _fits(choices[0], budget):
                return choices[0]
            first = bisect.bisect_left(choices, True, lo=1, key=lambda choice: _fits(choice, budget))
            if first < len(choices):
                return choices[first]
    return None


def _fits(spec: JobSpec, budget: Budget) -> bool:
    return budget.excess(footprint(spec)) is None


def splits(spec: JobSpec) -> Iterator[JobSpec]:
    """The ways to cut an update's rows into equal microbatches, the largest first."""
    rows = spec.batch * spec.every
    for batch in range(min(rows, max(_AMPLE_TOKENS // spec.config.context, 1)), 0, -1):
        if rows % batch == 0:
            yield replace(spec, batch=batch, every=rows // batch)
