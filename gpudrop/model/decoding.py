"""The choice of the next token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import asdict

from gpudrop.backend.dtypes import HostArray
from gpudrop.base import checks
from gpudrop.base.errors import NonFiniteError
from gpudrop.base.records import Strict
from gpudrop.base.rng import Generator, Purpose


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

    def under(self, **flags: Any) -> dict[str, Any]:
        """A `Sampler`'s keywords, with any flags that are not None in place of these settings.

        A flag that only a random choice has a use for asks for one, whatever `do_sample` says.
        """
        asked, chosen = Sampling(**flags).given, self.given
        if not chosen.pop("do_sample", True) and asked.keys() <= {"repetition_penalty"}:
            chosen["temperature"] = 0.0
        return chosen | asked


class Sampler:
    """It chooses on the host in float64, so that a seed means the same on every device."""

    def __init__(
        self,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
    ) -> None:
        self._temperature = checks.real("temperature", temperature, least=0)
        self._settings = Sampling(
            top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty
        )
        self._generator = Generator.for_purpose(seed, Purpose.SAMPLING)

    def choose(self, logits: HostArray, seen: Sequence[int] | HostArray = ()) -> int:
        """In transformers' order: the penalty on what was `seen`, temperature, `top_k`, `top_p`, `min_p`."""
        settings = self._settings
        if not np.isfinite(logits).all():
            raise NonFiniteError("the model's logits are NaN or infinite, so no token can be chosen")
        if settings.repetition_penalty is not None:
            logits = _penalized(logits, seen, settings.repetition_penalty)
        if self._temperature == 0:
            return int(logits.argmax())
        likeliest = _likeliest(logits, settings.top_k or None)
        with np.errstate(over="ignore"):
            scores = (logits[likeliest].astype(np.float64) - float(logits.max())) / self._temperature
        odds = np.exp(scores)  # the likeliest has 1
        mass = np.cumsum(odds)
        if settings.top_p is not None:
            mass = mass[: np.searchsorted(mass, settings.top_p * mass[-1]) + 1]
        if settings.min_p is not None:
            mass = mass[: np.count_nonzero(odds >= settings.min_p)]
        drawn = self._generator.uniform(1)[0] * mass[-1]
        return int(likeliest[np.searchsorted(mass[:-1], drawn, side="right")])


def _penalized(logits: HostArray, seen: Sequence[int] | HostArray, penalty: float) -> HostArray:
    """A token is penalized once, however often it was seen."""
    logits, ids = logits.astype(np.float64), np.asarray(seen, int)
    with np.errstate(over="ignore"):
        logits[ids] = np.where(logits[ids] < 0, logits[ids] * penalty, logits[ids] / penalty)
    return np.nan_to_num(logits)


def _likeliest(logits: HostArray, count: int | None) -> HostArray:
    """The ids of the `count` largest logits, largest first. Of equal ones, the lower id comes first."""
    if count is None or count >= logits.size:
        return np.argsort(-logits, kind="stable")
    # A partition's own choice among ties depends on the processor, so it only finds the bar.
    contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return contenders[np.argsort(-logits[contenders], kind="stable")[:count]]
