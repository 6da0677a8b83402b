"""The built-in decoder. It is made only of what users have too."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeGuard

import numpy as np

from gpudrop.autograd.activations import activate
from gpudrop.autograd.arithmetic import add_bias
from gpudrop.autograd.attention import attention
from gpudrop.autograd.masks import Draw
from gpudrop.autograd.norms import Branch
from gpudrop.autograd.recompute import recomputable
from gpudrop.autograd.rope import prepare_heads
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tiles import is_long, tiled
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend.ops import Halves
from gpudrop.backend.watch import region
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.model.layers import Embedding, Head, LayerNorm, Positions, Residual, RMSNorm
from gpudrop.model.linear import Linear
from gpudrop.model.outline import Layer, Outline
from gpudrop.model.sites import DropoutSite
from gpudrop.model.sizes import Sizes
from gpudrop.model.state import State
from gpudrop.model.weight import Weight

_Rest = tuple[Tensor | None, Draw | None]  # a waiting branch's bias and dropout


class Attention(Layer):
    """Causal attention with grouped heads. Any bias of its output is the block's."""

    cacheable = True

    def __init__(self, config: Sizes) -> None:
        self.config = config
        heads, kv_heads, size = config.head_layout
        widths = {"query": heads * size, "key": kv_heads * size, "value": kv_heads * size}
        self.qkv = Linear(config.width, widths, bias=config.qkv_bias).named("")
        self.norms = []
        if config.qk_norm:
            self.norms = [
                RMSNorm(size, eps=config.norm_eps).named(name) for name in ("query_gain", "key_gain")
            ]
        gains = [norm.gain for norm in self.norms]
        for weight in (*self.qkv.weights[:2], *self.qkv.biases[:2], *gains):  # of queries and keys
            weight.halves = Halves(size, config.rotation.turned)
        self.dropout = DropoutSite(heads, kind="attention").named("attention_probabilities")
        self.output = Linear(heads * size, config.width, scale=1 / math.sqrt(config.layers))

    def forward(self, x: Tensor, tokens: Tokens | None = None) -> Tensor:
        return self.output(self.attend(x, tokens))

    def attend(self, x: Tensor, tokens: Tokens | None) -> Tensor:
        """All but the last product."""
        return self._mix(self._project(x, tokens), tokens)

    def _project(self, x: Tensor, tokens: Tokens | None) -> Tensor:
        """Each token's query, key and value."""
        config, heads = self.config, self.config.head_layout
        norms = (self.norms[0].how, self.norms[1].how) if self.norms else None
        return prepare_heads(self.qkv.product(x), tokens, heads, config.rotation, self.qkv.bias, norms)

    def _mix(self, qkv: Tensor, tokens: Tokens | None) -> Tensor:
        """The one part in which tokens meet."""
        config, heads = self.config, self.config.head_layout
        return attention(
            qkv,
            tokens,
            heads=heads.query,
            kv_heads=heads.kv,
            window=config.window,
            scale=config.attention_scale,
            dropout=self.dropout,
        )


class FeedForward(Layer):
    """SwiGLU, unless the config has another activation or no gate. Any bias of its output is the block's."""

    cacheable = True

    def __init__(self, config: Sizes) -> None:
        self.config = config
        widths = {"gate": config.ffn_width, "up": config.ffn_width}
        if not config.gated:
            del widths["gate"]
        self.gate_up = Linear(config.width, widths, bias=config.ffn_bias).named("")
        self.down = Linear(config.ffn_width, config.width, scale=1 / math.sqrt(config.layers))

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and is_long(x.shape) and keep_tokens_apart(self.down):
            return tiled(self._of_tile, x)
        return self._of_tile(x)

    def _of_tile(self, x: Tensor) -> Tensor:
        gelu, gated = self.config.activation == "gelu", self.config.gated
        return self.down(activate(self.gate_up.product(x), self.gate_up.bias, gelu=gelu, gated=gated))


class Block(Layer):
    """A mixer, then the feed-forward: each after a norm, and with dropout before it joins the stream.

    The mixer is attention unless the config's family has another, and is called `attention` either way.
    """

    cacheable = True

    def __init__(self, config: Sizes) -> None:
        self.attention_norm = _norm(config, "attention_gain")
        self.attention = _mixer(config).named("")
        self.attention_end = _End(config, "output", bias=config.output_bias)
        self.attention_dropout = DropoutSite(config.width).named("attention")
        self.ffn_norm = _norm(config, "ffn_gain")
        self.feed_forward = FeedForward(config).named("")
        self.ffn_end = _End(config, "down", bias=config.ffn_bias)
        self.ffn_dropout = DropoutSite(config.width).named("feed_forward")

    def forward(self, x: Residual, tokens: Tokens) -> Residual:
        after_mixer = self.attention_dropout, self.ffn_norm, self.feed_forward, self.ffn_dropout
        if is_long(x.shape) and keep_tokens_apart(*after_mixer):
            return Residual(tokens, self._in_tiles(x.value, tokens))
        x = self.attention_end(x, self.attention(self.attention_norm(x), tokens), self.attention_dropout)
        return self.ffn_end(x, self.feed_forward(self.ffn_norm(x)), self.ffn_dropout)

    def _in_tiles(self, total: Tensor, tokens: Tokens) -> Tensor:
        """`forward` for long rows. Of plain attention, only the queries, keys, values and result are ever whole."""
        mixer = self.attention
        if not (_is_plain(mixer) and keep_tokens_apart(mixer, self.attention_norm)):
            branch = mixer(self.attention_norm(Residual(tokens, total)), tokens)
            return tiled(self._after_mixer, total, branch, tokens)

        def before(total: Tensor, tile: Tokens) -> Tensor:
            return mixer._project(self.attention_norm(Residual(tile, total)), tile)

        def after(total: Tensor, mixed: Tensor, tile: Tokens) -> Tensor:
            return self._after_mixer(total, mixer.output(mixed), tile)

        return tiled(after, total, mixer._mix(tiled(before, total, tokens), tokens), tokens)

    def _after_mixer(self, total: Tensor, branch: Tensor, tile: Tokens) -> Tensor:
        x = self.attention_end(Residual(tile, total), branch, self.attention_dropout)
        return _summed(self.ffn_end(x, self.feed_forward(self.ffn_norm(x)), self.ffn_dropout))


class _End(Layer):
    """How a branch joins the stream. The bias of its last product is here, so that the stream's next norm adds it."""

    cacheable = True
    bias: Weight | None = None
    norm: RMSNorm | None = None

    def __init__(self, config: Sizes, product: str, *, bias: bool) -> None:
        if bias:
            self.bias = Weight(config.width).named(f"{product}.bias")
        if config.post_norms:
            self.norm = _norm(config, f"{product}_gain")
        self.named("")

    def forward(self, x: Residual, branch: Tensor, dropout: DropoutSite) -> Residual:
        if self.norm is None:
            return x.add(branch, dropout, bias=self.bias)
        return x.add(self.norm(add_bias(branch, self.bias)), dropout)


class Stack(Layer):
    """Blocks in a row. A block is what is recomputed, what a profile shows, and what a cut falls between."""

    cacheable = True

    def __init__(self, blocks: Iterable[Layer]) -> None:
        self._blocks = tuple(blocks)
        for block in self.blocks:
            checks.instance("a block", block, Layer)
            block._name = self.blocks.index(block)  # one that is used twice keeps its first number
        # What takes the stream through each block. A cut changes these.
        self.steps = [partial(_through, index, block) for index, block in enumerate(self.blocks)]

    @property
    def blocks(self) -> tuple[Layer, ...]:
        """They cannot be changed, as one that came later would have weights and never run."""
        return self._blocks

    def forward(self, x: Tensor | Residual, tokens: Tokens) -> Residual:
        x = _as_stream(x, tokens)
        for step in self.steps:
            x = step(x, tokens)
        return x


class Transformer(Layer):
    """An embedding, a stack of what `block(config)` makes, a norm and a head. `forward` gives the hidden states."""

    cacheable = True

    def __init__(self, config: Sizes, block: Callable[..., Layer] = Block) -> None:
        if config.family is not None and config.family.has_own_model:
            raise InputError(
                f"{config.family.name} is more than a gpudrop.Transformer of its blocks; "
                "start from the layers that `config.build()` gives"
            )
        dropout = DropoutSite(config.width, kind="embedding").named("")
        self.embedding = Embedding(config.vocab_size, config.width, dropout=dropout)
        self.scale = math.sqrt(config.width) if config.scaled_embedding else None
        self.positions = None
        if config.learned_positions:
            self.positions = Positions(config.learned_positions, config.width, dropout=dropout)
        self.blocks = Stack(block(config.of_layer(index)) for index in range(config.layers))
        self.norm = _norm(config, "final_gain")
        tied_to = self.embedding if config.tied else None
        self.head = Head(config.vocab_size, config.width, tied_to=tied_to, cap=config.logit_cap)

    def forward(self, tokens: Tokens) -> Tensor:
        # A call of the layer itself would hold its argument, and so a second stream, until the last block is done.
        return self.norm(self.blocks.forward(self._embedded(tokens), tokens))

    def _embedded(self, tokens: Tokens) -> Tensor:
        x = self.embedding(tokens)
        if self.scale is not None:  # rounded to the model's dtype, as it was when Gemma was trained
            x *= float(np.asarray(self.scale).astype(self.embedding.table.precision))
        if self.positions is not None:
            x += self.positions(tokens)
        return x


def _mixer(config: Sizes) -> Layer:
    if config.family is None:
        return Attention(config)
    return config.family.mixer(config) or Attention(config)


def _norm(config: Sizes, name: str) -> RMSNorm:
    if config.norm == "layer":
        return LayerNorm(config.width, eps=config.norm_eps).named(name)
    return RMSNorm(config.width, eps=config.norm_eps).named(name)


def _through(index: int, block: Layer, x: Residual, tokens: Tokens) -> Residual:
    """Only tensors go into a recomputable function and come out of it, so the stream is taken apart."""
    inputs, entering = _apart(x)
    leaving = entering

    def call(*tensors: Tensor) -> list[Tensor]:
        nonlocal leaving
        y = block(_together(tokens, tensors, entering), tokens)
        out, leaving = _apart(_as_stream(y, tokens))
        return out

    with region(f"block {index}"):
        out = recomputable(call, *inputs)
        x = _together(tokens, out, leaving)
        if is_long(x.shape):  # so that the next block keeps one tensor, and not two
            return Residual(tokens, _summed(x))
    return x


def _summed(x: Residual) -> Tensor:
    if x.branch is None:
        return x.total
    return x.branch.joined(x.total)


def _is_plain(mixer: object) -> TypeGuard[Attention]:
    """Whether it is `_project`, `_mix` and `output`, one after another."""
    kind = type(mixer)
    return issubclass(kind, Attention) and (kind.forward, kind.attend) == (
        Attention.forward,
        Attention.attend,
    )


def keep_tokens_apart(*parts: object) -> bool:
    """Whether these have no state, and promise that tokens meet only in `attention`. Others are given whole rows."""
    for part in parts:
        if not isinstance(part, Layer):
            return False
        if any(not layer.cacheable or isinstance(layer, State) for _, layer in Outline(part).layers):
            return False
    return True


def _apart(x: Residual) -> tuple[list[Tensor], _Rest]:
    if x.branch is None:
        return [x.total], (None, None)
    return [x.total, x.branch.values], (x.branch.bias, x.branch.draw)


def _together(tokens: Tokens, tensors: Sequence[Tensor], rest: _Rest) -> Residual:
    if len(tensors) == 1:
        return Residual(tokens, tensors[0])
    return Residual(tokens, tensors[0], Branch(tensors[1], *rest))


def _as_stream(x: Tensor | Residual, tokens: Tokens) -> Residual:
    if isinstance(x, Residual):
        return x
    return Residual(tokens, x)
