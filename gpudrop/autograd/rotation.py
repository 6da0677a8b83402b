"""How far RoPE turns each pair of a head at each position."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, get_args

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base import checks
from gpudrop.base.errors import InputError

Kind = Literal["llama3", "linear", "yarn", "proportional", "longrope"]


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """A way to a longer context: pairs are slowed by `factor`. If it is "linear", all of them are.

    Otherwise a pair is slowed if it makes under `low_turns` in the `original_context`, left as it is above
    `high_turns`, and blended between: by its turns for "llama3", and by its index for "yarn". YaRN rounds the ends of
    that range outwards if `whole_pairs`, and multiplies queries and keys by `attention_factor`.

    "proportional" is as "linear" for the first `share` of the pairs, and the others stand still. "longrope" slows each
    pair by its own of the `short_factors`, with an `attention_factor`. Its `factor` only says how far it can reach.
    """

    kind: Kind = "llama3"
    factor: float = 1.0
    low_turns: float = 1.0
    high_turns: float = 32.0
    original_context: int = 0
    attention_factor: float = 1.0
    whole_pairs: bool = True
    share: float = 1.0
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        checks.one_of("the kind of RoPE's scaling", self.kind, get_args(Kind))
        checks.real("RoPE's scaling factor", self.factor, above=0)
        checks.real("RoPE's low-frequency factor", self.low_turns, above=0)
        checks.real("RoPE's high-frequency factor", self.high_turns, above=self.low_turns)
        needs_context = self.kind not in ("linear", "proportional")
        checks.whole("RoPE's original context", self.original_context, least=needs_context, most=2**30)
        checks.real("RoPE's attention factor", self.attention_factor, above=0)
        checks.switch("whole_pairs", self.whole_pairs)
        checks.real("RoPE's share of the pairs", self.share, least=0, most=1)
        # Each is set on the object, as msgspec writes no default that it finds only on the class.
        for name in ("kind", "original_context", "whole_pairs"):
            object.__setattr__(self, name, getattr(self, name))
        for name in ("factor", "low_turns", "high_turns", "attention_factor", "share"):
            object.__setattr__(self, name, float(getattr(self, name)))
        for name in ("short_factors", "long_factors"):
            given = getattr(self, name)
            if not isinstance(given, list | tuple):
                raise InputError(f"RoPE's {name} must be a list with a number for each pair, not {given!r}")
            factors = tuple(checks.real(f"each of RoPE's {name}", each, above=0) for each in given)
            object.__setattr__(self, name, factors)

    def for_context(self, context: int) -> Self:
        """Rows beyond the original context give LongRoPE its long factors, for good: the weights learn with those."""
        if self.kind == "longrope" and context > self.original_context:
            return replace(self, short_factors=self.long_factors)
        return self

    def check_pairs(self, pairs: int) -> None:
        if self.kind == "longrope" and not len(self.short_factors) == len(self.long_factors) == pairs:
            raise InputError(
                f"LongRoPE needs a short and a long factor for each of the {pairs} pairs that turn, "
                f"and has {len(self.short_factors)} and {len(self.long_factors)}"
            )

    def slowing(self, speeds: HostArray, base: float) -> HostArray | float:
        slowest = 1 / self.factor
        if self.kind == "linear":
            return slowest
        if self.kind == "proportional":
            return np.where(np.arange(len(speeds)) < int(self.share * len(speeds)), slowest, 0.0)
        if self.kind == "longrope":
            self.check_pairs(len(speeds))
            return np.array([1 / each for each in self.short_factors])
        if self.kind == "llama3":
            turns = speeds * self.original_context / math.tau
            return np.asarray(np.interp(turns, (self.low_turns, self.high_turns), (slowest, 1)))
        pairs = len(speeds)
        fast, slow = (
            pairs * math.log(self.original_context / (turns * math.tau), base)
            for turns in (self.high_turns, self.low_turns)
        )
        if self.whole_pairs:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        return np.asarray(np.interp((np.arange(pairs) - fast) / (slow - fast or 0.001), (0, 1), (1, slowest)))


class Rotation(NamedTuple):
    """Only the first `turned` elements of a head turn."""

    head_size: int
    turned: int
    base: float
    scaling: RopeScaling | None

    @property
    def plain_speeds(self) -> HostArray:
        """Each pair's angle for a position, before any scaling."""
        return np.asarray(self.base ** (-np.arange(0, self.turned, 2) / self.turned))

    def cos_sin(self, positions: HostArray) -> HostArray:
        """`[position, head_size]`: each pair's cosine and sine. Angles are float64, which far positions need."""
        speeds, length = self.plain_speeds, 1.0
        if self.scaling:
            speeds *= self.scaling.slowing(speeds, self.base)
            length = self.scaling.attention_factor
        angles = np.outer(positions, speeds)
        table = np.tile([1.0, 0.0], (len(positions), self.head_size // 2))
        table[:, : self.turned] = length * np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(
            -1, self.turned
        )
        return table
