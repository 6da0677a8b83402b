"""Choosing the next token. It happens on the host in float64, so a seed means the same on every device."""

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base import checks
from gpudrop.base.errors import NonFiniteError
from gpudrop.base.rng import Generator, Purpose


class Sampler:
    def __init__(self, temperature: float, top_k: int | None, top_p: float | None, seed: int) -> None:
        self._temperature = checks.real("temperature", temperature, least=0)
        self._top_k = None if top_k is None else checks.whole("top_k", top_k)
        self._top_p = None if top_p is None else checks.real("top_p", top_p, above=0, most=1)
        self._generator = Generator.for_purpose(seed, Purpose.SAMPLING)

    def choose(self, logits: HostArray) -> int:
        """Temperature first, then the `top_k` likeliest, then the fewest of those that reach `top_p`."""
        if not np.isfinite(logits).all():
            raise NonFiniteError("the model's logits are NaN or infinite, so no token can be chosen")
        if self._temperature == 0:
            return int(logits.argmax())
        likeliest = _likeliest(logits, self._top_k)
        with np.errstate(over="ignore"):
            scores = (logits[likeliest].astype(np.float64) - float(logits.max())) / self._temperature
        mass = np.cumsum(np.exp(scores))
        if self._top_p is not None:
            mass = mass[: np.searchsorted(mass, self._top_p * mass[-1]) + 1]
        return int(
            likeliest[np.searchsorted(mass[:-1], self._generator.uniform(1)[0] * mass[-1], side="right")]
        )


def _likeliest(logits: HostArray, count: int | None) -> HostArray:
    """The ids of the `count` largest logits, largest first. Of equal ones, the lower id comes first."""
    if count is None or count >= logits.size:
        return np.argsort(-logits, kind="stable")
    # A partition's own choice among ties depends on the processor, so it only finds the bar.
    contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return contenders[np.argsort(-logits[contenders], kind="stable")[:count]]
