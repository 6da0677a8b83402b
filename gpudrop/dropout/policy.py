"""What decides a mask, apart from the cursor and the update."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from gpudrop.backend.array import Shape
from gpudrop.backend.ops import Mask
from gpudrop.base import rng
from gpudrop.base.records import Strict
from gpudrop.dropout.probability import Given, Probability, probability, recorded

Kind = Literal["residual", "attention", "embedding"]


class Rules(NamedTuple):
    mapping: str  # which word decides which element
    placement: str  # where the sites are


_A_WORD_EACH = "course-dropout-counter-v1"
RULES: dict[Kind, Rules] = {
    "residual": Rules(_A_WORD_EACH, "residual-output-element-dropout-v1"),
    "attention": Rules("attention-quarter-word-v1", "attention-probability-dropout-v1"),
    "embedding": Rules(_A_WORD_EACH, "embedding-output-element-dropout-v1"),
}


def words_for(kind: Kind, shape: Shape) -> int:
    if kind == "attention":
        return math.prod(shape[:-2]) * rng.attention_side(shape[-1]) ** 2
    return math.prod(shape)


@dataclass(frozen=True)
class Policy:
    """A probability for each kind of site. `p` is that of the residual ones, and of `Dropout.apply`."""

    p: Probability
    seed: int
    attention: Probability = 0.0
    embedding: Probability = 0.0

    @classmethod
    def of(cls, p: Given, seed: int, attention: Given = 0.0, embedding: Given = 0.0) -> "Policy":
        """From what users give."""
        return cls(
            probability("the dropout probability", p),
            rng.check_word("the dropout seed", seed),
            probability("the attention dropout", attention),
            probability("the embedding dropout", embedding),
        )

    @property
    def by_kind(self) -> dict[Kind, Probability]:
        return {"residual": self.p, "attention": self.attention, "embedding": self.embedding}

    @cached_property
    def key(self) -> int:
        return rng.key(self.seed, rng.Purpose.DROPOUT)

    def mask(self, offset: int) -> Mask:
        """The mask that begins `offset` words after a forward's cursor."""
        return Mask(self.key, offset)

    @property
    def facts(self) -> dict[str, str | int]:
        """All that decides its masks, in the types that JSON has."""
        facts: dict[str, str | int] = {
            **RULES["residual"]._asdict(),
            "purpose": int(rng.Purpose.DROPOUT),
            "seed": self.seed,
            **recorded("p", self.p),
        }
        for kind in ("attention", "embedding"):
            facts |= {f"{kind}_{name}": rule for name, rule in RULES[kind]._asdict().items()}
            facts |= recorded(kind, self.by_kind[kind])
        return facts


class DropoutRecipe(Strict, frozen=True, kw_only=True):
    """For each kind of site, a probability or the text of a schedule."""

    residual: float | str
    attention: float | str
    embedding: float | str

    def policy(self, seed: int) -> Policy:
        return Policy.of(self.residual, seed, self.attention, self.embedding)
