"""What differs between two sets of named facts."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Difference(NamedTuple):
    """A fact that one side lacks is None there."""

    name: str
    first: object
    second: object


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> list[Difference]:
    pairs = (Difference(name, first.get(name), second.get(name)) for name in {**first, **second})
    return [pair for pair in pairs if pair.first != pair.second]


def then_and_now(found: Iterable[Difference]) -> str:
    return "; ".join(f"{name} was {then} and is now {now}" for name, then, now in found)
