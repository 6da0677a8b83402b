"""The decoder that users hold: it checks what they give it, and hands the arithmetic to its network."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path

from numpy.typing import ArrayLike

from gpudrop import checks
from gpudrop.autograd.parameter import Parameter
from gpudrop.autograd.recompute import once
from gpudrop.autograd.recording import recording_to
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import as_ids, check_ids
from gpudrop.backend.array import Array
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.select import select
from gpudrop.backend.watch import region
from gpudrop.dropout.policy import Policy
from gpudrop.dropout.stream import Dropout, Mode, is_training
from gpudrop.dropout.ticket import Ticket
from gpudrop.errors import InputError, StateError
from gpudrop.model import files
from gpudrop.model.batch import Batch, pack, unpack, upload
from gpudrop.model.cache import KVCache
from gpudrop.model.config import DecoderConfig
from gpudrop.model.network import Network
from gpudrop.model.output import DecoderOutput
from gpudrop.model.replay import ForwardRecord, first_of
from gpudrop.model.sampling import Sampler
from gpudrop.model.weights import Values, initial_values
from gpudrop.rng import Generator


class Decoder:
    """The dtype defaults to float32 on the CPU, and on a GPU to bfloat16 (float16 before sm_80)."""

    def __init__(
        self,
        config: DecoderConfig,
        *,
        seed: int = 0,
        device: str | Backend = "auto",
        dtype: str | None = None,
    ) -> None:
        checks.instance("the config", config, DecoderConfig)
        self._build(_network(config, device, dtype), initial_values(config, Generator(seed)))

    def _build(self, network: Network, values: Values) -> None:
        self.network, self.config = network, network.config
        self._backend, self._weights = network.backend, network.weights
        for name, value in values if self._backend.holds_values else ():
            self._weights.named[name].assign(value)

    @property
    def device(self) -> str:
        return self._backend.name

    @property
    def dtype(self) -> str:
        return self.network.dtype.name

    def parameters(self) -> dict[str, Parameter]:
        return dict(self._weights.named)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the config and the master weights to `model.safetensors` in a folder."""
        files.save(Path(folder), self.config, {name: p.numpy() for name, p in self._weights.named.items()})

    def forward(self, batch: Batch, *, mode: Mode, dropout: Dropout | None = None) -> DecoderOutput:
        """The mean loss of a batch. If anything fails, nothing has changed, the dropout cursor included."""
        self.network.check(batch)
        if dropout is not None:
            checks.instance("dropout", dropout, Dropout)
        draw = record = None
        with ExitStack() as forward:
            if is_training(mode) and dropout is not None and dropout.p:
                words = forward.enter_context(dropout.transaction())
                record = ForwardRecord.of(self.network, batch, dropout.policy, words.position, words.run)
                draw = once(partial(words.draw, self._backend, record.words, self.network.dtype))
            tokens = upload(batch, self._backend)
            hidden = self.network.hidden(tokens, draw)
            loss = self.network.loss(hidden, tokens)
        logits = partial(self._logits_of, hidden, self._weights.store.revision)
        return DecoderOutput(loss, batch.count, logits, record)

    def replay(self, batch: Batch, tickets: Sequence[Ticket], *, run: str | None = None) -> DecoderOutput:
        """Run a training forward again from its tickets, with the same bits and no cursor."""
        self.network.check(batch)
        first = first_of(tickets)
        ForwardRecord.of(self.network, batch, Policy(first.p, first.seed), first.start, run).check(tickets)
        again = Dropout(first.p, seed=first.seed, cursor=first.start)
        with again.transaction(run=run):
            return self.forward(batch, mode="train", dropout=again)

    def logits(self, inputs: ArrayLike) -> Tensor:
        """`[rows, length, vocab]` for rows of token ids, in eval mode."""
        return self.network.logits(
            self.network.hidden(upload(self.network.check(Batch(inputs)), self._backend))
        )

    def cache(self, *, rows: int = 1, capacity: int | None = None) -> KVCache:
        """An empty cache for `decode`, by default with room for the whole context."""
        most = self.config.context
        capacity = most if capacity is None else checks.whole("capacity", capacity, most=most)
        return KVCache(self.network, checks.whole("rows", rows), capacity)

    def decode(self, inputs: ArrayLike, cache: KVCache, *, mode: Mode = "eval") -> Tensor:
        """Add tokens to a cache, and return the logits that follow the last of each row, `[rows, vocab]`."""
        if is_training(mode):
            raise InputError("cached decoding is for eval mode only: the cache holds no dropout")
        batch = self.network.check(Batch(inputs))
        cache.check(self._weights.store, batch.shape)
        rows, length = batch.shape

        def work(packed: Array) -> Array:
            hidden = self.network.hidden(unpack(packed, batch.shape), cache=cache.layers).data.matrix()
            last = hidden.like((rows, self.config.width))
            for row in range(rows):
                self._backend.copy(hidden[(row + 1) * length - 1 : (row + 1) * length], last[row : row + 1])
            return self.network.logits(Tensor(last)).data

        with region("sampling"), recording_to(None):
            logits = Tensor(cache.programs.prepare("decode", work, [pack(batch, cache.length)])())
        cache.length += length
        return logits

    def generate(
        self,
        prompt: Sequence[int] | HostArray,
        *,
        max_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: int | Collection[int] = (),
    ) -> Iterator[int]:
        """Yield up to `max_tokens` ids that follow the prompt, ending before any that is in `stop`.

        Temperature 0 is greedy. When the context is full, the model goes on from its later half.
        """
        ids = as_ids("prompt", prompt)
        if ids.ndim != 1 or ids.size == 0:
            raise InputError(f"the prompt must be a list of at least one token id, not of shape {ids.shape}")
        check_ids("prompt", ids, self.config.vocab_size)
        sampler = Sampler(temperature, top_k, top_p, seed)
        stops = set(stop) if isinstance(stop, Collection) else {stop}
        return self._continue(ids.tolist(), checks.whole("max_tokens", max_tokens, least=0), sampler, stops)

    def _continue(self, text: list[int], count: int, sampler: Sampler, stops: set[int]) -> Iterator[int]:
        cache = self.cache(capacity=min(len(text) + count, self.config.context))
        unseen = text[-cache.capacity :]
        for _ in range(count):
            if cache.length == cache.capacity:
                cache.clear()
                unseen = text[-max(cache.capacity // 2, 1) :]
            token = sampler.choose(self.decode([unseen], cache).numpy()[0])
            if token in stops:
                return
            text.append(token)
            unseen = [token]
            yield token

    def _logits_of(self, hidden: Tensor, revision: int) -> Tensor:
        if revision != self._weights.store.revision:
            raise StateError(
                "logits are computed on request, and the weights have changed since this forward"
            )
        return self.network.logits(hidden)

    # These two, and `network`, are for the rest of the package and are not public.

    @classmethod
    def holding(
        cls, config: DecoderConfig, values: Values, device: str | Backend, dtype: str | None
    ) -> Decoder:
        """A decoder with given weights. Any that are not given are zero."""
        return cls.around(_network(config, device, dtype), values)

    @classmethod
    def around(cls, network: Network, values: Values = ()) -> Decoder:
        model = cls.__new__(cls)
        model._build(network, values)
        return model


def _network(config: DecoderConfig, device: str | Backend, dtype: str | None) -> Network:
    backend = select(device)
    return Network(config, backend, backend.dtype(dtype))
