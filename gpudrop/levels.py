"""The levels of recomputation. Nothing heavy is imported, as the command line needs this."""

import re
from numbers import Integral
from typing import Literal

from gpudrop.errors import InputError

# A number N lies between the last two: the first N blocks are as under "block", and the others as under "cheap".
Recompute = Literal["none", "cheap", "block"] | int
NAMED_LEVELS: tuple[Recompute, ...] = ("none", "cheap", "block")  # each keeps less than the one before


def as_level(name: str, given: object) -> Recompute:
    """A number may be given as text, as a flag's is."""
    if isinstance(given, Integral | str):
        text = str(given)
        if re.fullmatch(r"[0-9]{1,9}", text):
            return int(text)
        for level in NAMED_LEVELS:
            if text == level:
                return level
    raise InputError(f"{name} must be one of none, cheap and block, or a number of blocks, not {given!r}")


def recomputed_blocks(level: Recompute, blocks: int) -> int:
    """How many of so many blocks run again in backward."""
    if isinstance(level, int):
        return min(level, blocks)
    return blocks if level == "block" else 0
