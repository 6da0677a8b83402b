"""The decoder's arithmetic, written once, on the tape. Its tokens have passed `check` and are on the device."""

import weakref
from collections.abc import Callable, Collection
from functools import partial

from gpudrop import checks
from gpudrop.autograd.activations import swiglu
from gpudrop.autograd.arithmetic import product
from gpudrop.autograd.attention import attention, cached_attention, rope
from gpudrop.autograd.embedding import lookup
from gpudrop.autograd.losses import head_loss
from gpudrop.autograd.masks import Draw
from gpudrop.autograd.norms import drop_add_norm, norm
from gpudrop.autograd.recompute import recomputable
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import check_ids
from gpudrop.backend.arena import Arena
from gpudrop.backend.array import Array
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import DType, wide
from gpudrop.backend.watch import region
from gpudrop.errors import InputError
from gpudrop.model.batch import Batch, BatchRecord
from gpudrop.model.config import DecoderConfig
from gpudrop.model.weights import Weights, rope_turns

linear = partial(product, transposed=True)  # the weights are stored [out, in]

# The residual stream: its running total and, except at the start, a branch that has yet to join it.
Stream = tuple[Tensor, ...]


class Network:
    def __init__(
        self, config: DecoderConfig, backend: Backend, dtype: DType, names: Collection[str] | None = None
    ) -> None:
        self.config, self.backend, self.dtype = config, backend, dtype
        self.weights = Weights(config, backend, dtype, names)
        self._turns = backend.reserve((config.context, config.head_layout.size), wide(dtype), "weights")
        if backend.holds_values:
            self._turns.write(rope_turns(config))
        self._arena: Callable[[], Arena | None] = lambda: None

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

    def hidden(
        self, tokens: BatchRecord, draw: Draw | None = None, cache: list[Array] | None = None
    ) -> Tensor:
        """`draw` is the dropout of the whole forward, which the sites share out in order."""
        stream: Stream = (lookup(self.weights.embedding, tokens.inputs, tokens.order, tokens.bucket_ends),)
        stream = self.through(range(self.config.layers), stream, tokens, draw, cache)
        _, x = self._join(stream, self.weights.final_gain, draw, site=2 * self.config.layers - 1)
        return x

    def through(
        self, layers: range, stream: Stream, tokens: BatchRecord, draw: Draw | None, cache: list[Array] | None
    ) -> Stream:
        for layer in layers:
            with region(f"block {layer}"):
                stream = recomputable(self._block, layer, stream, tokens, draw, cache)
        return stream

    def loss(self, hidden: Tensor, tokens: BatchRecord) -> Tensor:
        with region("loss"):
            head = self.weights.padded_head
            return head_loss(hidden, head, tokens.targets, tokens.target_count, self.config.vocab_size)

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.weights.head, dtype=wide(self.dtype))

    def _block(
        self, layer: int, stream: Stream, tokens: BatchRecord, draw: Draw | None, cache: list[Array] | None
    ) -> Stream:
        weights, heads = self.weights.blocks[layer], self.config.head_layout

        total, x = self._join(stream, weights.attention_gain, draw, site=2 * layer - 1)
        x = rope(linear(x, weights.qkv), tokens.positions, self._turns, heads)
        if cache is None:
            x = attention(x, tokens.starts, tokens.ends, heads)
        else:
            x = cached_attention(x, tokens.positions, cache[layer], heads)

        total, x = self._join((total, linear(x, weights.output)), weights.ffn_gain, draw, site=2 * layer)
        return total, linear(swiglu(linear(x, weights.gate_up)), weights.down)

    def _join(self, stream: Stream, gain: Tensor, draw: Draw | None, site: int) -> list[Tensor]:
        """The new total and its norm. A branch waits for the next norm, so dropout, add and norm are one kernel."""
        total, *waiting = stream
        if not waiting:
            return [total, norm(total, gain, self.config.norm_eps, self.dtype)]
        return drop_add_norm(
            total, waiting[0], draw and draw.after(site * total.size), gain, self.config.norm_eps
        )
