"""A dropout probability: one number, or a schedule over the updates."""

import re
import struct
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass

from gpudrop.base import checks
from gpudrop.base.errors import InputError

MOST_POINTS = 1000  # each ticket carries them all


@dataclass(frozen=True)
class Points:
    """Straight lines from each update's probability to the next's, and level before the first and after the last."""

    updates: tuple[int, ...]
    values: tuple[float, ...]

    def __str__(self) -> str:
        """`probability` reads this back, to the bit."""
        return ",".join(f"{update}:{p!r}" for update, p in zip(self.updates, self.values, strict=True))


Probability = float | Points
Given = float | str | Mapping[int, float] | Points


def probability(name: str, given: object) -> Probability:
    """From a number, from `{update: p, ...}`, or from the text `update:p,...`. A level schedule is its number."""
    if isinstance(given, Points):
        return given
    if isinstance(given, str):
        return _points(name, _parsed(name, given))
    if isinstance(given, Mapping):
        return _points(name, [(_number(update), p) for update, p in given.items()])
    if callable(given):
        raise InputError(
            f"{name} takes a schedule as points, such as {{1: 0.0, 500: 0.1}}, not as a function"
        )
    return checks.real(name, given, least=0, below=1)


def value_at(given: Probability, update: int) -> float:
    if not isinstance(given, Points):
        return given
    after = bisect_right(given.updates, update)
    if after in (0, len(given.updates)):
        return given.values[max(after - 1, 0)]
    first, last = given.updates[after - 1 : after + 1]
    start, end = given.values[after - 1 : after + 1]
    return min(start + (end - start) * ((update - first) / (last - first)), max(start, end))


def recorded(name: str, given: Probability) -> dict[str, str]:
    if isinstance(given, Points):
        return {f"{name}_schedule": str(given)}
    return {f"{name}_bits": bits(given)}


def shown(name: str, record: Mapping[object, object]) -> str | None:
    """What was `recorded`, for a message. None if the record is damaged."""
    schedule = str(record.get(f"{name}_schedule"))
    if re.fullmatch("[0-9e.:,-]+", schedule):
        return schedule
    stored = str(record.get(f"{name}_bits", bits(0.0)))
    return str(from_bits(stored)) if re.fullmatch("[0-9a-f]{16}", stored) else None


def _parsed(name: str, text: str) -> list[tuple[object, object]]:
    try:
        return [(int(update), float(p)) for update, p in (point.split(":") for point in text.split(","))]
    except ValueError:
        raise InputError(
            f"{name} must be a number, or a schedule of UPDATE:P with commas between such as 1:0,500:0.1, not {text!r}"
        ) from None


def _number(update: object) -> object:
    """The keys of a table in TOML or JSON are text."""
    if isinstance(update, str) and re.fullmatch("[0-9]{1,20}", update):
        return int(update)
    return update


def _points(name: str, listed: list[tuple[object, object]]) -> Probability:
    if not 1 <= len(listed) <= MOST_POINTS:
        raise InputError(f"{name} takes a schedule of 1 to {MOST_POINTS:,} points, not {len(listed):,}")
    updates = [checks.whole(f"an update in the schedule of {name}", update, least=0) for update, _ in listed]
    if updates != sorted(set(updates)):
        raise InputError(f"the updates in the schedule of {name} must rise, and are {updates}")
    values = [checks.real(name, p, least=0, below=1) for _, p in listed]
    if len(set(values)) == 1:
        return values[0]
    return Points(tuple(updates), tuple(values))


def bits(value: float) -> str:
    """The 64 bits of a float in hexadecimal, which tell -0.0 from 0.0."""
    return struct.pack(">d", value).hex()


def from_bits(text: str) -> float:
    value: float = struct.unpack(">d", bytes.fromhex(text))[0]
    return value
