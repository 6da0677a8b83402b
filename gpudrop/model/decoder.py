"""The decoder that users hold: it checks what they give it, and hands the arithmetic to its network."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from numpy.typing import ArrayLike

from gpudrop.autograd.parameter import Parameter
from gpudrop.autograd.recompute import once
from gpudrop.autograd.recording import recording_to
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import as_ids, check_ids
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import HostArray, wide
from gpudrop.backend.offload.parts import GivenOffload, as_offload
from gpudrop.base import checks
from gpudrop.base.errors import InputError, StateError
from gpudrop.dropout.stream import Dropout, Mode, is_training
from gpudrop.dropout.ticket import Ticket
from gpudrop.model import files
from gpudrop.model.architecture import Architecture
from gpudrop.model.batch import Batch
from gpudrop.model.cache import Cache
from gpudrop.model.code import GivenCode, as_code
from gpudrop.model.config import DecoderConfig
from gpudrop.model.decoding import Sampling
from gpudrop.model.generation import Prompt, Stream, TextGenerator
from gpudrop.model.lora import LoRA
from gpudrop.model.network import Draws, Network
from gpudrop.model.outline import Globs, as_globs
from gpudrop.model.output import DecoderOutput, ForwardRecord, dropout_of
from gpudrop.model.tensors import tensors_of
from gpudrop.model.weight import Values, first_values

_log = logging.getLogger(__name__)


class Decoder:
    """A language model: the built-in one, or the layers that `code` builds from the config.

    The dtype defaults to float32 on the CPU, and on a GPU to bfloat16 (float16 before sm_80). The weights whose
    names match `freeze` are kept only in that dtype, and never train. With `lora`, only the adapters do.
    `offload` names what is kept in RAM and not on the GPU. The results are identical.
    """

    _base: files.Source | None = None  # of an adapter, the stored model that it adapts
    read_from: str | None = None  # the address that it was loaded from, which is not public
    packed_tokenizer: str | None = None  # that model's, which is kept only to be saved, and is not public

    def __init__(
        self,
        config: DecoderConfig,
        *,
        seed: int = 0,
        device: str | Backend = "auto",
        dtype: str | None = None,
        code: GivenCode | None = None,
        freeze: Globs = (),
        lora: LoRA | None = None,
        offload: GivenOffload = "none",
    ) -> None:
        checks.instance("the config", config, DecoderConfig)
        adapter = None
        if lora is not None:
            checks.instance("lora", lora, LoRA)
            adapter = lora.adapter()
        architecture = Architecture(config, as_code(code), as_globs(freeze), adapter=adapter)
        # The adapter's come last, so that the base is the model that this seed gives without one.
        own = architecture.adapter_weights
        base = {name: weight for name, weight in architecture.weights.items() if name not in own}
        values = first_values(base | own, seed)
        self.config = config
        self.network = Network.on(architecture, device, dtype, as_offload(offload))
        self.network.assign(values)

    @property
    def device(self) -> str:
        return self.network.backend.name

    @property
    def dtype(self) -> str:
        return self.network.dtype.name

    def parameters(self) -> dict[str, Parameter]:
        """The weights that are not frozen."""
        return self.network.parameters()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the config, the master weights and any tokenizer that it came with to a folder's `model.safetensors`.

        Of an adapter on a stored model, it writes only the adapter, and the name and hash of that base. With no
        adapter, a quantized weight is written as the floats that it was rounded to, and never over its original.
        """
        network, model = self.network, self.network.architecture
        base, names = self._base, model.weights
        if base is not None:
            names = model.changing
        elif model.quantized:
            if self.read_from and os.path.realpath(self.read_from) == os.path.realpath(folder):
                raise InputError(
                    f"{folder} holds this model's weights in full, which their rounded ones would replace; "
                    "save to another folder"
                )
            _log.warning(
                "the quantized weights are saved as floats that keep their rounding; keep %s for the originals",
                self.read_from,
            )
        weights = {name: network.weights[name] for name in names}
        files.save(Path(folder), model, tensors_of(weights), wide(network.dtype), base, self.packed_tokenizer)

    def forward(self, batch: Batch, *, mode: Mode, dropout: Dropout | None = None) -> DecoderOutput:
        """The mean loss of a batch. If anything fails, nothing has changed, the dropout cursor included."""
        network = self.network
        network.check(batch)
        if dropout is not None:
            checks.instance("dropout", dropout, Dropout)
        training = is_training(mode)
        if not training:
            dropout = None
        with self._drawing(batch, dropout) as (draws, record):
            hidden, loss = network.forward(network.upload(batch, draws, training=training))
        return DecoderOutput(loss, batch.count, partial(self._logits_of, hidden, network.revision), record)

    def replay(self, batch: Batch, tickets: Sequence[Ticket], *, run: str | None = None) -> DecoderOutput:
        """Run a training forward again from its tickets, with identical results. It draws no new masks."""
        return self.forward_in(run, batch, dropout_of(tickets, self.network, batch, run))

    def logits(self, inputs: ArrayLike, *, dropout: Dropout | None = None) -> Tensor:
        """`[rows, length, vocab]` for rows of token ids: in eval mode, or under the next masks of a `dropout`."""
        batch = self.network.check(Batch(inputs))
        with self._drawing(batch, dropout) as (draws, _):
            return self.network.logits(self.network.hidden(self.network.upload(batch, draws)))

    def cache(self, *, rows: int = 1, capacity: int | None = None) -> Cache:
        """An empty cache for `decode`, by default with room for the whole context."""
        if capacity is None:
            capacity = self.config.context
        capacity = checks.whole("capacity", capacity, most=self.config.context)
        return Cache(self.network, checks.whole("rows", rows), capacity)

    def decode(self, inputs: ArrayLike, cache: Cache, *, mode: Mode = "eval") -> Tensor:
        """Add tokens to a cache, and return the logits that follow the last of each row, `[rows, vocab]`."""
        if is_training(mode):
            raise InputError("cached decoding is for eval mode only: the cache holds no dropout")
        batch = self.network.check(Batch(inputs))
        if cache.network is not self.network:
            raise InputError("this cache belongs to another model")
        return cache.extend(batch)

    def generate(
        self,
        prompt: Sequence[int] | HostArray,
        *,
        max_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int = 0,
        stop: int | Collection[int] = (),
        dropout: Dropout | None = None,
    ) -> Iterator[int]:
        """Yield up to `max_tokens` ids that follow the prompt, ending before any that is in `stop`.

        Temperature 0 is greedy. When the context is full, the model goes on from its later half.
        Under a `dropout` there is no cache: each token takes a whole forward, with new masks.
        """
        ids = as_ids("prompt", prompt)
        if ids.ndim != 1 or ids.size == 0:
            raise InputError(f"the prompt must be a list of at least one token id, not of shape {ids.shape}")
        check_ids("prompt", ids, self.config.vocab_size)
        sampling = Sampling(
            temperature=checks.real("temperature", temperature, least=0),
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
        )
        if not isinstance(stop, Collection):
            stop = [stop]
        stops, count, whole = set(stop), checks.whole("max_tokens", max_tokens, least=0), None
        if dropout is not None:
            checks.instance("dropout", dropout, Dropout)
            whole = partial(self._next, dropout)
        make = partial(TextGenerator, self.network, sampling, lambda made: made[-1] in stops, whole=whole)
        return Stream(make, len(ids) + count, self.config.context, seed).after(Prompt(ids, count))

    def _next(self, dropout: Dropout, ids: HostArray) -> Tensor:
        """The logits that follow these ids, with no cache."""
        network, batch = self.network, Batch([ids])
        with recording_to(None), self._drawing(batch, dropout) as (draws, _):
            return network.logits(network.hidden(network.upload(batch, draws))[:, -1])

    @contextmanager
    def _drawing(
        self, batch: Batch, dropout: Dropout | None
    ) -> Iterator[tuple[Draws | None, ForwardRecord | None]]:
        """The masks of one forward. The cursor moves past them if it succeeds."""
        network = self.network
        if dropout is None:
            yield None, None
            return
        checks.instance("dropout", dropout, Dropout)
        demand = network.architecture.demand(dropout.policy, batch.shape)
        if not demand.words:
            yield None, None
            return
        with dropout.transaction() as words:
            record = ForwardRecord.of(network, batch, dropout, words.position, words.run)

            def draws() -> Draws:
                words.take(demand.words, demand.storable, network.dtype)
                cursors = network.backend.upload(demand.cursors(record.start, record.update))
                return demand.draws(cursors, words.flag_on(network.backend), explicit=words.explicit)

            yield once(draws), record

    def _logits_of(self, hidden: Tensor, revision: int) -> Tensor:
        if revision != self.network.revision:
            raise StateError(
                "logits are computed on request, and the weights have changed since this forward"
            )
        return self.network.logits(hidden)

    # These, and `network`, are for the rest of the package and are not public.

    def forward_in(self, run: str | None, batch: Batch, dropout: Dropout) -> DecoderOutput:
        """A training forward whose tickets name this run."""
        with dropout.transaction(run=run):
            return self.forward(batch, mode="train", dropout=dropout)

    @classmethod
    def around(cls, network: Network, values: Values = (), base: files.Source | None = None) -> Decoder:
        """A decoder with given weights. Any that are not given are zero."""
        model = cls.__new__(cls)
        model.network, model.config, model._base = network, network.config, base
        network.assign(values)
        return model
