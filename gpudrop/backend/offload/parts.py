"""What can live in the host's memory when the card's is not enough. Where it lives never changes a bit."""

from collections.abc import Iterable

from gpudrop.base.errors import InputError

Offload = frozenset[str]
GivenOffload = str | Iterable[str]

PARTS = ("kv_cache", "embedding", "inputs", "weights", "masters", "moments", "gradients")
NO_PART: Offload = frozenset()
EVERY_PART: Offload = frozenset(PARTS)


def as_offload(given: GivenOffload, others: str = "none") -> Offload:
    """From "none", "all", or some `PARTS`, in a list or with commas between them. A refusal lists the `others`."""
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    if isinstance(names, Iterable):
        names = list(names)
        if names in (["none"], ["all"]):
            return EVERY_PART if names == ["all"] else NO_PART
        if all(name in PARTS for name in names):
            return frozenset(names)
    raise InputError(f"--offload takes {others}, all, or some of {','.join(PARTS)}, not {given!r}")


def listed(offload: Offload) -> list[str]:
    return [part for part in PARTS if part in offload]


def spelled(offload: Offload) -> str:
    """As the flag takes it."""
    if offload == EVERY_PART:
        return "all"
    return ",".join(listed(offload)) or "none"
