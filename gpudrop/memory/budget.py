"""How much memory a run may take. It follows from the device's total and never from what is free."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpudrop.backend.card import Card
from gpudrop.memory.footprint import Footprint

GB = 2**30
HEADROOM = GB // 2  # left to the desktop and to other programs
CONTEXT_ALLOWANCE = 3 * GB // 4  # the CUDA context, cuBLAS's code, graphs and the driver's rounding
# The part of that which may come after free memory is measured, as code loads at first use.
LATE_ALLOWANCE = GB // 4
DESIGN_CARD = Card("8 GB card", 86, int(7.62 * GB))  # what CUDA sees of an RTX 4060


@dataclass(frozen=True)
class Budget:
    """A `total` for gpudrop's own buffers, and any `limits` on groups of parts, which do not lend to each other."""

    total: int
    limits: Mapping[str, int] = field(default_factory=dict)
    left_free: int = 0  # of the card, when the run has all that it needs
    host: float = 0  # for what is offloaded

    @classmethod
    def of(cls, card: Card) -> "Budget":
        """A small card gives up at most half of itself."""
        return cls(max(card.memory - HEADROOM - CONTEXT_ALLOWANCE, card.memory // 2))

    def excess(self, used: Footprint) -> str | None:
        """What goes over, in words, or None if all fits."""
        for name, limit in self.limits.items():
            if used.of(name) > limit:
                return f"its {name} would take {size(used.of(name))}, and the limit for that is {size(limit)}"
        if used.peak > self.total:
            return f"it would take {size(used.peak)}, and the budget is {size(self.total)}"
        if used.host_bytes > self.host:
            return (
                f"its offload would take {size(used.host_bytes)} of the host's memory, "
                f"and --host-memory is {size(int(self.host))}"
            )
        return None


# The 896 MB that these limits leave of the total is slack, which no part may use.
CORE_8GB = Budget(
    total=6_710_886_400,
    limits={
        "state": 805_306_368,
        "activations": 3_221_225_472,
        "workspace": 1_610_612_736,
        "kv_cache": 67_108_864,
        "batch": 67_108_864,
    },
    left_free=HEADROOM,
)


def size(nbytes: int) -> str:
    """In powers of 1,024."""
    for unit, scale in (("GB", GB), ("MB", 2**20), ("KB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.2f} {unit}"
    return f"{nbytes} bytes"
