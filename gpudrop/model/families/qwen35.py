"""Qwen3.5: three layers of Gated DeltaNet for each one of attention, whose output has a gate too."""

import math
from typing import ClassVar

import numpy as np

from gpudrop.autograd.activations import exp, sigmoid, softplus
from gpudrop.autograd.recurrent import causal_convolution, gated_delta_rule, gated_rms_norm
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tiles import tiled
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import MOST_TAPS, WIDEST_DELTA_HEAD, WIDEST_NORMED_HEAD
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.base.rng import Generator
from gpudrop.model.families.lfm import taps
from gpudrop.model.linear import Linear
from gpudrop.model.outline import Layer
from gpudrop.model.sizes import ATTENTION, FamilySettings, Sizes
from gpudrop.model.state import State
from gpudrop.model.transformer import Attention
from gpudrop.model.weight import Weight

DELTA = "delta"


class Qwen35Settings(FamilySettings, frozen=True, tag="qwen3_5"):
    """Of its Gated DeltaNet layers. Neighbouring value heads share a key head."""

    mixers: ClassVar = (DELTA, DELTA, DELTA, ATTENTION)
    imposed: ClassVar = {"qk_norm": True}

    key_heads: int = 16
    value_heads: int = 16
    key_size: int = 128
    value_size: int = 128
    taps: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole(f"{self.name}'s key_size", self.key_size, most=WIDEST_DELTA_HEAD)
        checks.whole(f"{self.name}'s value_size", self.value_size, most=WIDEST_NORMED_HEAD)
        checks.whole(f"{self.name}'s taps", self.taps, most=MOST_TAPS)
        if self.value_heads % self.key_heads:
            raise InputError(
                f"{self.name}'s value_heads ({self.value_heads}) must be a multiple of its key_heads ({self.key_heads})"
            )

    def mixer(self, config: Sizes) -> Layer:
        if config.mixer == DELTA:
            return GatedDeltaNet(config, self)
        return GatedAttention(config)


class GatedAttention(Attention):
    """Each element of a head's output has a gate. Those have a product of their own, so that nothing is sliced."""

    cacheable = True

    def __init__(self, config: Sizes) -> None:
        super().__init__(config)
        self.attention_gate = Linear(config.width, config.heads * config.head_layout.size)

    def forward(self, x: Tensor, tokens: Tokens | None = None) -> Tensor:
        return tiled(self._gated, self.attend(x, tokens), x)

    def _gated(self, mixed: Tensor, x: Tensor) -> Tensor:
        return self.output(mixed * sigmoid(self.attention_gate(x)))


class GatedDeltaNet(Layer):
    """A short convolution of the queries, keys and values, the gated delta rule, and a gated norm of each head."""

    cacheable = True

    def __init__(self, config: Sizes, own: Qwen35Settings) -> None:
        self.own, self.eps = own, config.norm_eps
        values = own.value_heads * own.value_size
        channels = 2 * own.key_heads * own.key_size + values
        self.delta_qkv = Linear(config.width, channels)
        self.delta_taps = taps(channels, own.taps)
        self.delta_beta = Linear(config.width, own.value_heads, small=True)
        self.delta_step = Linear(config.width, own.value_heads, small=True)
        self.delta_step_bias = Weight(own.value_heads, _first_step_bias)
        self.delta_log_rate = Weight(own.value_heads, _first_log_rate)
        self.delta_gate = Linear(config.width, values)
        self.delta_norm = Weight(own.value_size, 1.0)
        self.delta_output = Linear(values, config.width, scale=1 / math.sqrt(config.layers))
        self.earlier, self.memory = State(), State()

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        qkv = causal_convolution(
            self.delta_qkv(x), self.delta_taps, tokens, activation="silu", state=self.earlier
        )
        step = softplus(self.delta_step(x) + self.delta_step_bias)  # in float32 or better, as the bias is
        mixed = gated_delta_rule(
            qkv,
            self.delta_beta(x),
            -exp(self.delta_log_rate) * step,
            tokens,
            key_heads=self.own.key_heads,
            key_size=self.own.key_size,
            state=self.memory,
        )
        return tiled(self._gated, mixed, x)

    def _gated(self, mixed: Tensor, x: Tensor) -> Tensor:
        return self.delta_output(gated_rms_norm(mixed, self.delta_gate(x), self.delta_norm, eps=self.eps))


def _first_step_bias(shape: Shape, generator: Generator) -> HostArray:
    """For steps from 0.001 to 0.1, as in Mamba. With the rates, heads remember from one token to a thousand."""
    return np.asarray(np.log(np.expm1(0.001 * 100 ** generator.uniform(*shape))))


def _first_log_rate(shape: Shape, generator: Generator) -> HostArray:
    return np.asarray(np.log(1 + 15 * generator.uniform(*shape)))
