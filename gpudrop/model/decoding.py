"""The settings by which the next token is chosen."""

import math
from typing import Any

from msgspec.structs import asdict

from gpudrop.backend.ops import Choice
from gpudrop.base import checks
from gpudrop.base.records import Strict

_MOST = 1e30  # of a factor on the logits, which is a float32


class Sampling(Strict, frozen=True, kw_only=True, omit_defaults=True):
    """Settings for the choice of a token, by transformers' names. None is one that was not given."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None  # 0 keeps them all
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None:
            checks.real("temperature", self.temperature, least=0)
        if self.top_k is not None:
            checks.whole("top_k", self.top_k, least=0)
        if self.top_p is not None:
            checks.real("top_p", self.top_p, above=0, most=1)
        if self.min_p is not None:
            checks.real("min_p", self.min_p, least=0, most=1)
        if self.repetition_penalty is not None:
            checks.real("repetition_penalty", self.repetition_penalty, above=0)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def under(self, **flags: Any) -> "Sampling":
        """With any flags that are not None in place of these settings.

        A flag that only a random choice has a use for asks for one, whatever `do_sample` says.
        """
        asked, chosen = Sampling(**flags).given, self.given
        if not chosen.pop("do_sample", True) and asked.keys() <= {"repetition_penalty"}:
            chosen["temperature"] = 0.0
        return Sampling(**chosen | asked)

    def choice(self, vocab: int) -> Choice:
        choice = Choice(math.log2(math.e), penalty=_bounded(self.repetition_penalty or 1.0))
        if self.temperature == 0:
            return choice._replace(factor=0.0)
        if self.temperature is not None:
            choice = choice._replace(factor=_bounded(choice.factor / self.temperature))
        if self.top_k is not None and self.top_k < vocab:
            choice = choice._replace(top_k=int(self.top_k))
        if self.top_p is not None and self.top_p < 1:
            choice = choice._replace(top_p=math.ceil(float(self.top_p) * 2**64))
        return choice._replace(least_odds=math.ceil((self.min_p or 0) * 2**40))


def _bounded(factor: float) -> float:
    return min(max(float(factor), 1 / _MOST), _MOST)
