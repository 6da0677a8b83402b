"""The keys and values of the tokens so far."""

from gpudrop.autograd.parameter import Store
from gpudrop.backend.program import Programs
from gpudrop.errors import InputError, StateError
from gpudrop.model.network import Network


class KVCache:
    """Make one with `Decoder.cache`, and fill it with `Decoder.decode`. `length` counts the tokens in it."""

    def __init__(self, network: Network, rows: int, capacity: int) -> None:
        config, store = network.config, network.weights.store
        self.rows, self.capacity, self.length = rows, capacity, 0
        self.programs = Programs(network.arena())  # its own, as their graphs point into this cache
        self._store, self._revision = store, store.revision
        shape = (rows, capacity, 2 * config.kv_heads * config.head_layout.size)
        self._memory = store.backend.reserve((config.layers, *shape), network.dtype, "kv_cache")
        self.layers = [self._memory[layer : layer + 1].reshape(*shape) for layer in range(config.layers)]

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    def clear(self) -> None:
        self.length, self._revision = 0, self._store.revision

    def check(self, store: Store, shape: tuple[int, ...]) -> None:
        """Refuse tokens that cannot follow those in the cache."""
        rows, length = shape
        if store is not self._store:
            raise InputError("this cache belongs to another model")
        if store.revision != self._revision:
            raise StateError("the weights changed after this cache was made; clear it")
        if rows != self.rows:
            raise InputError(f"the cache has {self.rows} rows, but the tokens have {rows}")
        if self.length + length > self.capacity:
            raise InputError(
                f"the cache holds {self.length} of {self.capacity} tokens; {length} more do not fit"
            )
