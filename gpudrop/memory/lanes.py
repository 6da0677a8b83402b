"""What lanes cost a single card, which has no use for them but to match the bits of several."""

from dataclasses import replace

from gpudrop.memory.budget import Budget, size
from gpudrop.memory.fitting import fit_recomputation
from gpudrop.memory.footprint import footprint
from gpudrop.training.spec import JobSpec

_FLOPS_A_BYTE = 100  # the products that a consumer card does in the time that it takes to move a byte
_WORTH_SAYING = 0.05


def fold_bytes(lanes: int) -> int:
    """What an update moves for each float32 parameter beyond what it would in one lane.

    The first lane is copied (8 bytes) and each other is added (12). Each but the first overwrites the gradient,
    where in one lane it would have read it too (4).
    """
    return 8 * lanes if lanes > 1 else 0


def one_lane_gain(spec: JobSpec, budget: Budget, *, recompute: bool) -> str | None:
    """What `--lanes 1` would gain, in words, if that is much. `recompute` says whether the level is free."""
    if spec.card is None or spec.ranks > 1 or spec.lane_count == 1:
        return None
    share = fold_bytes(spec.lane_count) * _FLOPS_A_BYTE / (6 * spec.tokens * spec.every)
    # The estimate leaves out what bounds the shortest steps, so a large one gets no figure.
    gain = f"about {share:.0%}" if share < 1 else "much"
    gains = [f"be {gain} faster (modelled, not timed)"] if share >= _WORTH_SAYING else []
    single = replace(spec, lanes=1)
    if recompute:
        best = fit_recomputation(replace(single, recompute="none"), budget)
        if best is not None and best.recompute != spec.recompute:
            gains.append(f"fit with --recompute {best.recompute}")
    if not gains:
        return None
    saved = footprint(spec).of("gradients") - footprint(single).of("gradients")
    return (
        f"with --lanes 1 the run would {' and '.join(gains)}, and its gradients would take {size(saved)} less; "
        "it would have other bits, and could not later be shared between cards"
    )
