"""A model's dropout sites, and how the words of one forward are dealt among them."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpudrop.autograd.masks import Draw
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import HostArray
from gpudrop.base import rng
from gpudrop.base.errors import InputError
from gpudrop.dropout.policy import Kind, Policy, words_for
from gpudrop.dropout.probability import Probability, value_at


class Site(NamedTuple):
    """A dropout site as tickets name it: the number of its block, if it has one, and its name there."""

    layer: int | None
    name: str
    width: int
    p: float | None  # its own, if it does not take the model's
    kind: Kind


def mask_shape(kind: Kind, width: int, tokens: Shape) -> Shape:
    rows, length = tokens
    return (rows, width, length, length) if kind == "attention" else (rows, length, width)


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
        self._policy, self.words, self.storable = policy, 0, 0  # the explicit form stores those elements
        self._probabilities = [*policy.by_kind.values(), *{site.p: 0 for site in sites if site.p}]
        self.portions: list[Portion | None] = []  # for each site
        for site in sites:
            probability = policy.by_kind[site.kind] if site.p is None else site.p
            shape = mask_shape(site.kind, site.width, tokens)
            self.portions.append(Portion(site, probability, shape, self.words) if probability else None)
            if probability:
                self.words += words_for(site.kind, shape)
                self.storable += 0 if site.kind == "attention" else math.prod(shape)

    def cursors(self, position: int, update: int) -> HostArray:
        """All that changes from one forward to the next, for one upload."""
        return np.stack([rng.cursor_at(position, value_at(given, update)) for given in self._probabilities])

    def draws(self, cursors: Array, flag: Array, *, explicit: bool) -> list[Draw | None]:
        """For each site, given those `cursors` on the device."""

        def draw(portion: Portion) -> Draw:
            row, (_, size) = self._probabilities.index(portion.probability), cursors.shape
            return Draw(cursors.view(row * size, (size,)), self._policy.mask(portion.offset), flag, explicit)

        return [draw(portion) if portion else None for portion in self.portions]


demand_of = lru_cache(maxsize=64)(Demand)
