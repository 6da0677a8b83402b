"""A model's layers with their memory on a device. This is what trainers run."""

import logging
import math
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpudrop.autograd.masks import Draw
from gpudrop.autograd.parameter import Parameter
from gpudrop.autograd.recompute import in_forward
from gpudrop.autograd.recording import recording_to
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Kept, States, Tokens, check_ids
from gpudrop.backend.arena import Arena, dry_run
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import DType, HostArray, wide
from gpudrop.backend.offload.parts import NO_PART, Offload
from gpudrop.backend.select import select
from gpudrop.backend.watch import region, setting
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.model.architecture import Architecture
from gpudrop.model.batch import Batch, pack, position_buckets, selection, unpack
from gpudrop.model.layers import Embedding, Head, Positions
from gpudrop.model.sites import DropoutSite
from gpudrop.model.state import State
from gpudrop.model.weight import Values, give_seats, place

Draws = Sequence[Draw | None]  # for each dropout site, in their order

_log = logging.getLogger(__name__)


class Network:
    """Its weights start as zeros. One side of a cut has memory only for those that are `held`."""

    def __init__(
        self,
        architecture: Architecture,
        backend: Backend,
        dtype: DType,
        held: Collection[str] | None = None,
        offload: Offload = NO_PART,
    ) -> None:
        if backend.card is None:  # on the CPU, all is on the host
            offload = NO_PART
        self.architecture, self.config = architecture, architecture.config
        self.backend, self.dtype, self.offload = backend, dtype, offload
        self.outline = architecture.declare(backend)
        self.weights = {
            name: one for name, one in self.outline.weights.items() if held is None or name in held
        }
        tables = {layer.table for _, layer in self.outline.layers if isinstance(layer, Embedding)}
        self._stores = place(self.weights, backend, dtype, architecture.frozen, self.offload, tables)
        give_seats(self.outline.weights, architecture.frozen)
        self._head: Head = vars(self.outline.root)["head"]
        self._sites = [layer for _, layer in self.outline.layers if isinstance(layer, DropoutSite)]
        self._learns_positions = any(isinstance(layer, Positions) for _, layer in self.outline.layers)
        self._states = [layer for _, layer in self.outline.layers if isinstance(layer, State)]
        for state in self._states:
            state.dtype = wide(dtype)
        self._tables: dict[Hashable, Array] = {}
        self._arena: Callable[[], Arena | None] = lambda: None

    @classmethod
    def on(
        cls, architecture: Architecture, device: str | Backend, dtype: str | None, offload: Offload = NO_PART
    ) -> "Network":
        backend = select(device)
        return cls(architecture, backend, backend.dtype(dtype), offload=offload)

    @property
    def serial(self) -> int:
        """Names this object in tickets."""
        return self._stores[0].serial

    @property
    def revision(self) -> int:
        """It rises with any change to a weight."""
        return max(store.revision for store in self._stores)

    def parameters(self) -> dict[str, Parameter]:
        return {name: weight for name, weight in self.weights.items() if weight.requires_grad}

    def assign(self, values: Values) -> None:
        if self.backend.holds_values:
            for name, value in values:
                self.weights[name].assign(value)

    def arena(self) -> Arena:
        """The scratch memory of its trainers and caches. It goes when the last of them does."""
        arena = self._arena() or Arena(self.backend)
        self._arena = weakref.ref(arena)
        return arena

    def check(self, batch: Batch) -> Batch:
        checks.instance("a decoder's batch", batch, Batch)
        if batch.shape[1] > self.config.context:
            raise InputError(
                f"the rows have {batch.shape[1]} tokens, but the context is {self.config.context}"
            )
        check_ids("inputs", batch.inputs, self.config.vocab_size)
        check_ids("targets", batch.targets, self.config.vocab_size, may_ignore=True)
        return batch

    def pack(self, batch: Batch, *, training: bool = False) -> HostArray:
        """What a forward needs of a batch, for one upload."""
        parts = [pack(batch)]
        if self._learns_positions:
            parts.append(position_buckets(batch))
        if training:
            parts.append(selection(batch))
        if not any(part.size for part in parts[1:]):
            return parts[0]  # which may have been packed ahead, and needs no copy
        return np.concatenate(parts)

    def tokens(self, packed: Array, shape: Shape, draws: Draws | None = None) -> Tokens:
        """For one forward over a batch that has passed `check`, and was packed and uploaded."""
        by_site = {}
        if draws:
            by_site = dict(zip(self._sites, draws, strict=True))
        fields, rest = unpack(packed, shape)
        tokens = Tokens(*fields, self.config.vocab_size, self.config.context, self._tables, by_site)
        if self._learns_positions:
            size = math.prod(shape)
            tokens = replace(tokens, position_buckets=(rest[:size], rest[size : 2 * size]))
            rest = rest[2 * size :]
        if rest.size:
            return tokens.selecting(rest)
        return tokens

    def upload(self, batch: Batch, draws: Draws | None = None, *, training: bool = False) -> Tokens:
        return self.tokens(self.backend.upload(self.pack(batch, training=training)), batch.shape, draws)

    def forward(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The hidden states and the mean loss."""
        hidden = self.hidden(tokens)
        with region("loss"), self.backend.as_default(), setting(in_forward, tokens):
            loss = self._head.loss(hidden, tokens)
        if not isinstance(loss, Tensor) or loss.size != 1:
            raise InputError("a head's `loss` must return a tensor of one element")
        return hidden, loss.astype(wide(loss.element).name)

    def cross_entropy(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        with region("loss"), self.backend.as_default(), setting(in_forward, tokens):
            return self._head.cross_entropy(hidden, tokens)

    def log_probabilities(self, hidden: Tensor, tokens: Tokens, temperature: float = 1.0) -> Tensor:
        with self.backend.as_default(), setting(in_forward, tokens):
            return self._head.log_probabilities(hidden, tokens, temperature)

    def hidden(self, tokens: Tokens) -> Tensor:
        with self.backend.as_default(), setting(in_forward, tokens):
            hidden = self.outline.root(tokens)
        rule = "the model's `forward` must return a tensor [rows, length, width]"
        if not isinstance(hidden, Tensor):
            raise InputError(f"{rule}, not a {type(hidden).__name__}")
        if hidden.shape[:-1] != tokens.shape:
            raise InputError(f"{rule}, not {hidden.shape}")
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        with self.backend.as_default():
            return self._head(hidden)

    def hidden_with(self, states: States, tokens: Tokens) -> Tensor:
        """In decoding: the hidden states of tokens that follow those of a cache, which then has them too."""
        hidden = self.hidden(replace(tokens, states=states))
        if states.unwritten:
            raise InputError("a state is first read and then written, once in each call of its layer")
        for store in states.stores:
            store()
        return hidden

    @cached_property
    def kept(self) -> list[Kept] | None:
        """The states that a forward asks for, in its order. None if a cache would give wrong results."""
        unknown = [type(layer).__name__ for _, layer in self.outline.layers if not layer.cacheable]
        if unknown and self._states and self.backend.holds_values:
            _log.warning(
                "the model has a State, but decodes with no cache, as %s does not say `cacheable = True`",
                unknown[0],
            )
        if unknown:
            return None
        found: list[Kept] = []

        def note(kept: Kept) -> Array:
            found.append(kept)
            return self.backend.empty(
                (1, 1, *kept.shape) if kept.each_token else (1, *kept.shape), kept.dtype
            )

        def one_token() -> None:
            states = States(note, False, self.backend.empty((1, 1), wide(self.dtype)))
            self.hidden_with(states, self.upload(Batch([[0]])))

        with recording_to(None):
            dry_run(self.backend, one_token, dict(self.arena().constants))  # which are then not made twice
        return found
