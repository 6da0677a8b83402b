"""The keys and values of the tokens so far."""

import itertools

import numpy as np

from gpudrop.autograd.recording import recording_to
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import INT32, HostArray
from gpudrop.backend.program import Programs
from gpudrop.backend.watch import region
from gpudrop.base import checks
from gpudrop.base.errors import InputError, NonFiniteError, StateError
from gpudrop.base.rng import Generator, Purpose
from gpudrop.model.batch import Batch
from gpudrop.model.network import Network


class KVCache:
    """Make one with `Decoder.cache`, and fill it with `Decoder.decode`. `length` counts the tokens in it.

    For a model whose layers are not all `cacheable` it keeps only the ids, and each call runs them all again.
    """

    def __init__(self, network: Network, rows: int, capacity: int) -> None:
        self.network, self.rows, self.capacity, self.length = network, rows, capacity, 0
        self._programs = Programs(network.arena())  # its own, as their graphs point into this cache
        self._revision, self._ids = network.revision, np.zeros((rows, capacity), INT32)
        widths, cells = network.cache_widths or [], rows * capacity
        self._memory = network.backend.reserve(
            (cells * sum(widths),), network.dtype, "kv_cache", network.offload
        )
        starts = itertools.accumulate(widths, initial=0)
        self._layers = [
            self._memory.view(cells * at, (rows, capacity, w)) for at, w in zip(starts, widths, strict=False)
        ]

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    def clear(self) -> None:
        self.length, self._revision = 0, self.network.revision

    def keep_beginning_of(self, ids: HostArray) -> None:
        """Forget the tokens from the first on which the rows differ from these."""
        shared = min(self.length, len(ids))
        differs = (self._ids[:, :shared] != ids[:shared]).any(axis=0)
        self.length = int(differs.argmax()) if differs.any() else shared

    def extend(self, batch: Batch) -> Tensor:
        """Add these tokens, and return the logits that follow the last of each row."""
        self._check(batch)
        network, end, cached = (
            self.network,
            self.length + batch.shape[1],
            self.network.cache_widths is not None,
        )
        self._ids[:, self.length : end] = batch.inputs
        first = self.length if cached else 0
        fed = batch if cached else Batch(self._ids[:, :end])

        def work(packed: Array) -> Array:
            layers = iter(self._layers)
            tokens = network.tokens(packed, fed.shape, cache=(lambda width: next(layers)) if cached else None)
            return network.logits(Tensor(_last_of_each_row(network.hidden(tokens).data))).data

        with region("sampling"), recording_to(None):
            logits = Tensor(self._programs.prepare("decode", work, [network.pack(fed, first)])())
        self.length = end
        return logits

    def _check(self, batch: Batch) -> None:
        rows, length = batch.shape
        if self.network.revision != self._revision:
            raise StateError("the weights changed after this cache was made; clear it")
        if rows != self.rows:
            raise InputError(f"the cache has {self.rows} rows, but the tokens have {rows}")
        if self.length + length > self.capacity:
            raise InputError(
                f"the cache holds {self.length} of {self.capacity} tokens; {length} more do not fit"
            )


def _last_of_each_row(hidden: Array) -> Array:
    rows, length, width = hidden.shape
    last = hidden.like((rows, width))
    for row in range(rows):
        hidden.backend.copy(hidden.view(((row + 1) * length - 1) * width, (1, width)), last[row : row + 1])
    return last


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
