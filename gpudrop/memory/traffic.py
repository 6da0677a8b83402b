"""What several ranks cost each other: the bytes that they send, and the time that some of them wait."""

import math
from itertools import pairwise

from gpudrop.backend import dtypes
from gpudrop.parallel.shares import shares
from gpudrop.training.lanes import DEFAULT_LANES, lane_starts
from gpudrop.training.spec import JobSpec

_BUSY_ENOUGH = 0.95


def traffic_bytes(spec: JobSpec) -> int:
    """What the busiest rank sends in one update. It receives about as much."""
    wide = dtypes.wide(dtypes.parse(spec.dtype)).itemsize
    if spec.ranks == 1:
        return 0
    if spec.cut:  # the stream one way and its gradient the other, at each end
        return 2 * spec.every * spec.tokens * spec.config.width * wide
    sizes = [share.size for share in shares(spec.model, spec.ranks, None, spec.kept_whole)]
    return wide * max(
        len(range(rank, spec.lane_count, spec.ranks)) * (sum(sizes) - size) + (spec.ranks - 1) * size
        for rank, size in enumerate(sizes)
    )


def idleness(spec: JobSpec) -> str | None:
    """If ranks would sit idle, how much, and the flags that mend it."""
    if spec.cut or (busy := _busy(spec.every, spec.lane_count, spec.ranks)) >= _BUSY_ENOUGH:
        return None
    # The same tokens in smaller microbatches, if they can be had; or else the next larger update.
    finer = spec.ranks // math.gcd(spec.every, spec.ranks)
    if spec.batch % finer == 0:
        batch, every = spec.batch // finer, spec.every * finer
    else:
        batch, every = spec.batch, -(-spec.every // spec.ranks) * spec.ranks
    lanes = max(
        n for n in range(spec.ranks, max(DEFAULT_LANES, spec.ranks) + 1, spec.ranks) if every % n == 0
    )
    return (
        f"the {spec.ranks} processes will sit idle {1 - busy:.0%} of the time, as --every {spec.every} "
        f"with --lanes {spec.lane_count} does not divide evenly among them; a run with --batch {batch} "
        f"--every {every} --lanes {lanes} keeps them all busy"
    )


def _busy(every: int, lanes: int, ranks: int) -> float:
    lengths = [end - start for start, end in pairwise([*lane_starts(every, lanes), every])]
    return every / (ranks * sum(max(lengths[first : first + ranks]) for first in range(0, lanes, ranks)))
