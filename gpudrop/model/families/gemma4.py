"""Gemma 4: wider heads on the full layers, late layers that borrow keys and values, and an embedding for each layer."""

import math
from dataclasses import replace
from functools import partial
from typing import ClassVar

from gpudrop.autograd.activations import gelu
from gpudrop.autograd.arithmetic import astype
from gpudrop.autograd.attention import attention
from gpudrop.autograd.layout import concatenate
from gpudrop.autograd.recompute import recomputable
from gpudrop.autograd.rope import prepare_heads
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tiles import is_long, tiled
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend.ops import WIDEST_NORMED_HEAD
from gpudrop.backend.watch import region
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.model.layers import Embedding, Residual, RMSNorm
from gpudrop.model.linear import Linear
from gpudrop.model.outline import Layer
from gpudrop.model.sizes import FamilySettings, Sizes
from gpudrop.model.state import State
from gpudrop.model.transformer import Attention, Block, Stack, Transformer, keep_tokens_apart
from gpudrop.model.weight import Weight


class Gemma4Settings(FamilySettings, frozen=True, tag="gemma4"):
    has_own_model: ClassVar = True
    imposed: ClassVar = {
        **dict.fromkeys(("qk_norm", "post_norms", "scaled_embedding"), True),
        "activation": "gelu",
        "attention_scale": 1.0,
    }

    full_head_size: int = 512  # on the layers that have no window
    shared_layers: int = 0  # the last, which have no keys and values of their own
    doubled_ffn: bool = False  # on those
    layer_width: int = 256  # of each layer's embedding; with 0 there is none

    def __post_init__(self) -> None:
        checks.whole("gemma4's full_head_size", self.full_head_size, least=2, most=WIDEST_NORMED_HEAD)
        checks.whole("gemma4's shared_layers", self.shared_layers, least=0)
        checks.switch("gemma4's doubled_ffn", self.doubled_ffn)
        checks.whole("gemma4's layer_width", self.layer_width, least=0, most=2**16)

    def check(self, config: Sizes) -> None:
        if self.full_head_size % 2:
            raise InputError(f"gemma4's full_head_size must be even, not {self.full_head_size}")
        self.lenders(config)

    def model(self, config: Sizes) -> Layer:
        return Gemma4(config, self)

    def lenders(self, config: Sizes) -> dict[int, int]:
        """For each shared layer, the last unshared one that is windowed or full as it is."""
        windowed = [config.window is not None and n not in config.full_layers for n in range(config.layers)]
        own = max(config.layers - self.shared_layers, 0)
        last = {kind: index for index, kind in enumerate(windowed[:own])}
        if not last.keys() >= {*windowed}:
            raise InputError(
                f"gemma4's {self.shared_layers} shared_layers need a layer of each of their kinds, windowed or "
                f"full, to come before them, and the model has {config.layers} layers"
            )
        return {index: last[windowed[index]] for index in range(own, config.layers)}

    def of_layer(self, config: Sizes, index: int) -> Sizes:
        """With that block's own widths."""
        own = replace(config, family=None).of_layer(index)
        if own.window is None:
            own = replace(own, head_size=self.full_head_size)
        if self.doubled_ffn and index >= config.layers - self.shared_layers:
            own = replace(own, ffn_width=2 * own.ffn_width)
        return own


class SharingAttention(Attention):
    """Its values have a norm too. With a `lender`, it has only queries, and takes that layer's keys and values."""

    cacheable = True
    lends = False

    def __init__(self, config: Sizes, lender: "SharingAttention | None") -> None:
        super().__init__(config)
        self.lender, self.earlier = lender, State()
        # The scores have no scale but these. From gains of 1, a new model's gradient would be noise in 16 bits.
        for norm in self.norms:
            norm.gain.start = config.head_layout.size**-0.25
        if lender is not None:
            lender.lends, (query, *_) = True, self.qkv.weights
            self.qkv = Linear(config.width, {"query": query.shape[1]}, bias=config.qkv_bias).named("")
            for weight in (*self.qkv.weights, *self.qkv.biases):
                weight.halves = query.halves
            del self.norms[1]

    def _project(self, x: Tensor, tokens: Tokens | None) -> Tensor:
        heads, norms = self.config.head_layout, [norm.how for norm in self.norms]
        if self.lender is not None:
            heads = heads._replace(kv=0)
        x = self.qkv.product(x)
        return prepare_heads(x, tokens, heads, self.config.rotation, self.qkv.bias, norms, value_norm=True)

    def _mix(self, qkv: Tensor, tokens: Tokens | None) -> Tensor:
        config = self.config
        return attention(
            qkv,
            tokens,
            heads=config.heads,
            kv_heads=config.kv_heads,
            window=config.window,
            scale=config.attention_scale,
            dropout=self.dropout,
            state=self.earlier if self.lends else None,
            shares=self.lender and self.lender.earlier,
        )


class LayerInput(Layer):
    """A last branch, through which a block sees its token again: by a table of its own, and by the embedding.

    A factor before a norm only moves that norm's `eps`. So the projection's `1 / sqrt(width)` is in that of the
    `shared_norm`, and the sum's `1 / sqrt(2)` in that of the last.
    """

    cacheable = True

    def __init__(self, config: Sizes, width: int, shared_norm: RMSNorm) -> None:
        self.layer_embedding = Embedding(config.vocab_size, width)
        self.layer_embedding.table.aside = True
        self.layer_projection = Linear(config.width, width, small=True)
        self.shared_norm, self.scale = shared_norm, math.sqrt(width)
        self.layer_gate = Linear(config.width, width, small=True)
        self.layer_output = Linear(width, config.width, small=True)
        self.layer_output_gain = RMSNorm(config.width, eps=2 * config.norm_eps)

    def rows(self, tokens: Tokens) -> Tensor:
        """In the model's dtype, so that they have the same bits whether or not the table has masters."""
        return astype(self.layer_embedding(tokens), self.layer_embedding.table.precision.name)

    def forward(self, x: Tensor, embedded: Tensor, rows: Tensor) -> Tensor:
        own = self.shared_norm(self.layer_projection(embedded)) + rows * self.scale
        return self.layer_output_gain(self.layer_output(gelu(self.layer_gate(x)) * own))


class Gemma4Block(Block):
    """It ends by multiplying the whole stream by a stored number."""

    cacheable = True
    attention: SharingAttention

    def __init__(
        self, config: Sizes, lender: SharingAttention | None, layer_input: LayerInput | None
    ) -> None:
        super().__init__(config)
        self.attention = SharingAttention(config, lender).named("")
        self.layer_input = layer_input and layer_input.named("")
        self.stream_scale = Weight(1, 1.0)
        self.stream_scale.fixed = True

    def forward(self, x: Residual, tokens: Tokens) -> Residual:
        raise InputError(
            "a block of Gemma 4 needs more than the stream, so it runs only in the stack that it came in; "
            "wrap one of its parts, such as its `feed_forward`, or that whole stack"
        )

    def run(
        self, total: Tensor, *, tokens: Tokens, embedded: Tensor, borrowed: Tensor | None
    ) -> list[Tensor]:
        """The stream, and then any keys and values that it lends."""
        qkv = tiled(self._before, total, tokens)
        if borrowed is not None:
            qkv = concatenate([qkv, borrowed], axis=-1)
        mixed = self.attention._mix(qkv, tokens)
        lent = [qkv[..., mixed.shape[-1] :]] if self.attention.lends else []
        del qkv
        inputs = [embedded, self.layer_input.rows(tokens)] if self.layer_input else []
        if is_long(total.shape) and keep_tokens_apart(self.ffn_norm, self.feed_forward):
            return [tiled(self._after, total, mixed, tokens, *inputs), *lent]
        return [self._after(total, mixed, tokens, *inputs), *lent]

    def _before(self, total: Tensor, tile: Tokens) -> Tensor:
        return self.attention._project(self.attention_norm(total), tile)

    def _after(self, total: Tensor, mixed: Tensor, tile: Tokens, *inputs: Tensor) -> Tensor:
        total = self._after_mixer(total, self.attention.output(mixed), tile)
        if self.layer_input is not None:
            total = total + self.layer_input(total, *inputs)
        return total * self.stream_scale


class SharingStack(Stack):
    """More than the stream goes from block to block, so it has no `steps` for a cut."""

    cacheable = True

    def __init__(self, config: Sizes, settings: Gemma4Settings, shared_norm: RMSNorm | None) -> None:
        self.lenders, blocks = settings.lenders(config), list[Gemma4Block]()
        for index in range(config.layers):
            own = settings.of_layer(config, index)
            lender = blocks[self.lenders[index]].attention if index in self.lenders else None
            layer_input = LayerInput(own, settings.layer_width, shared_norm) if shared_norm else None
            blocks.append(Gemma4Block(own, lender, layer_input))
        super().__init__(blocks)
        self.steps, self.runs = [], [block.run for block in blocks]

    def forward(self, x: Tensor | Residual, tokens: Tokens) -> Residual:
        """What several blocks read is no input of theirs, or an offload would set it aside once for each."""
        assert isinstance(x, Tensor)
        total, lent = x, dict[int | None, Tensor]()
        for index, run in enumerate(self.runs):
            call = partial(run, tokens=tokens, embedded=x, borrowed=lent.get(self.lenders.get(index)))
            with region(f"block {index}"):
                total, *keys_and_values = recomputable(call, total)
            if keys_and_values:
                lent[index] = keys_and_values.pop()
        return Residual(tokens, total)


class Gemma4(Transformer):
    cacheable = True

    def __init__(self, config: Sizes, settings: Gemma4Settings) -> None:
        self.layer_projection_gain = None
        if settings.layer_width:
            self.layer_projection_gain = RMSNorm(settings.layer_width, eps=config.norm_eps * config.width)
        super().__init__(replace(config, family=None), lambda _: Layer())
        self.blocks = SharingStack(config, settings, self.layer_projection_gain)
