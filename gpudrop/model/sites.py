"""A model's dropout sites, and how the words of one forward are dealt among them."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpudrop.autograd.arithmetic import alike
from gpudrop.autograd.masks import Draw, drop
from gpudrop.autograd.recompute import once
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tiles import Tile
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import HostArray
from gpudrop.base import checks, rng
from gpudrop.base.errors import InputError
from gpudrop.dropout.policy import RULES, Kind, Policy, words_for
from gpudrop.dropout.probability import Probability, value_at
from gpudrop.model.outline import Layer


class DropoutSite(Layer):
    """A place for dropout, on `width` elements of each token, at most once in a forward.

    It has the model's probability for its `kind`, unless it is given a `p` of its own. One of the kind "attention" is
    for `attention`, and its width is the number of heads.
    """

    cacheable = True

    def __init__(self, width: int, *, p: float | None = None, kind: Kind = "residual") -> None:
        self.width = checks.whole("the width of a dropout site", width)
        self.p = None if p is None else checks.real("a dropout site's p", p, least=0, below=1)
        checks.one_of("a dropout site's kind", kind, RULES)
        self.kind = kind

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        draw = self.draw(x, tokens)
        if draw is None:
            return x
        return drop(x, draw)

    def draw(self, x: Tensor, tokens: Tokens) -> Draw | None:
        """Its words in this forward, for a kernel that drops `x` on the way; None if it drops nothing."""
        alike("a dropout site", x)
        checks.instance("a dropout site's second argument", tokens, Tokens)
        if self.kind == "attention":
            raise InputError(
                "a dropout site of the kind 'attention' goes to gpudrop.attention, as its `dropout`"
            )
        self._check(x.shape, tokens)
        return self.claim(x.shape, tokens)

    def claim(self, shape: Shape, tokens: Tokens, table: object = None) -> Draw | None:
        """`draw`, for what is yet to be made. Each `table` may have the same mask, so that their sum is dropped."""
        if tokens.draws.get(self) is None and (self in tokens.draws or not any(tokens.draws.values())):
            return None
        self._check(shape, tokens)
        once(lambda: self._note(tokens, table))
        draw = tokens.draws[self]
        if draw is not None and isinstance(tokens, Tile):
            return tokens.share(draw, self.width)
        return draw

    def _check(self, shape: Shape, tokens: Tokens) -> None:
        expected = mask_shape(self.kind, self.width, tokens.shape)
        if shape != expected:
            raise InputError(
                f"a dropout site of width {self.width} takes {expected}, not {shape}; its kind is {self.kind!r}"
            )

    def _note(self, tokens: Tokens, table: object) -> None:
        if self not in tokens.draws or (self, table) in tokens.drawn:
            raise InputError(
                "a dropout site has one mask in a forward: declare one in `__init__` for each place that needs it"
            )
        tokens.drawn.add((self, table))


class Site(NamedTuple):
    """A dropout site as tickets name it: the number of its block, if it has one, and its name there."""

    layer: int | None
    name: str
    width: int
    p: float | None  # its own, if it does not take the model's
    kind: Kind


def mask_shape(kind: Kind, width: int, tokens: Shape) -> Shape:
    rows, length = tokens
    if kind == "attention":
        return rows, width, length, length
    return rows, length, width


class Portion(NamedTuple):
    """An active site's words."""

    site: Site
    probability: Probability
    shape: Shape
    offset: int


class Demand:
    """What a forward over tokens of some shape draws. A site that never drops takes no words.

    One on a schedule takes them even while that is at 0, so that the same graph serves every update.
    """

    def __init__(self, sites: tuple[Site, ...], policy: Policy, tokens: Shape) -> None:
        for kind in policy.by_kind.keys() - {"residual", *(site.kind for site in sites)}:
            if policy.by_kind[kind]:
                raise InputError(
                    f"the model has no site for --{kind}-dropout; "
                    f"declare a gpudrop.DropoutSite(..., kind={kind!r}) where it belongs"
                )
        self._policy = policy
        self.words = self.storable = 0  # the explicit form stores a mask for the storable ones
        self._probabilities = [*policy.by_kind.values(), *{site.p: 0 for site in sites if site.p}]
        self.portions: list[Portion | None] = []  # for each site
        for site in sites:
            probability = policy.by_kind[site.kind] if site.p is None else site.p
            if not probability:
                self.portions.append(None)
                continue
            shape = mask_shape(site.kind, site.width, tokens)
            self.portions.append(Portion(site, probability, shape, self.words))
            self.words += words_for(site.kind, shape)
            if site.kind != "attention":
                self.storable += math.prod(shape)

    def cursors(self, position: int, update: int) -> HostArray:
        """All that changes from one forward to the next, for one upload."""
        return np.stack([rng.cursor_at(position, value_at(given, update)) for given in self._probabilities])

    def draws(self, cursors: Array, flag: Array, *, explicit: bool) -> list[Draw | None]:
        """For each site, given those `cursors` on the device."""

        def draw(portion: Portion | None) -> Draw | None:
            if portion is None:
                return None
            row, size = self._probabilities.index(portion.probability), cursors.shape[1]
            return Draw(cursors.view(row * size, (size,)), self._policy.mask(portion.offset), flag, explicit)

        return [draw(portion) for portion in self.portions]


demand_of = lru_cache(maxsize=64)(Demand)
