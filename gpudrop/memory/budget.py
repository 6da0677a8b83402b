"""How much memory a run may take, of a card and of the host. It follows from their totals, never from what is free."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import psutil

from gpudrop.backend.card import Card
from gpudrop.memory.footprint import Footprint

GB = 2**30
HEADROOM = GB // 2  # left to the desktop and to other programs
CONTEXT_ALLOWANCE = 3 * GB // 4  # the CUDA context, cuBLAS's code, graphs and the driver's rounding
# The part of that which may come after free memory is measured, as code loads at first use.
LATE_ALLOWANCE = GB // 4
DESIGN_CARD = Card("8 GB card", 86, int(7.62 * GB))  # what CUDA sees of an RTX 4060
_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_OFFLOAD_SHARE = 7 / 8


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
            return f"its offload would take {size(used.host_bytes)} of RAM, and --host-memory is {size(int(self.host))}"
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


def total_memory() -> int:
    """The machine's, or a container's limit if that is less."""
    return min([psutil.virtual_memory().total, *_container_limits()])


def available_memory() -> int:
    taken = psutil.Process().memory_info().rss
    return max(min(psutil.virtual_memory().available, total_memory() - taken), 0)


def usual_host_memory() -> int:
    """The default budget for what a card offloads. That is pinned, and Windows pins about half of its memory."""
    pinnable = total_memory()
    if sys.platform == "win32":
        pinnable //= 2
    return int(pinnable * _OFFLOAD_SHARE)


def _container_limits() -> list[int]:
    """Those of this process's control group and of each above it, which psutil does not see. Only Linux has any."""
    limits = []
    for line in _text(_OWN_GROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "":
            root, name = _GROUPS, "memory.max"
        elif "memory" in controllers.split(","):  # the first version of control groups
            root, name = _GROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path).relative_to("/")
        for folder in (group, *group.parents):  # a container may have its own group at the root
            limit = _text(root / folder / name).strip()
            if limit.isdigit():
                limits.append(int(limit))
    return limits


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", errors="replace")
    except OSError:
        return ""
