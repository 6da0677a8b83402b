"""LFM2 and LFM3: most layers mix tokens by a short convolution between two gates, and the rest attend."""

import math
from typing import ClassVar

import numpy as np

from gpudrop.autograd.activations import sigmoid
from gpudrop.autograd.recurrent import causal_convolution
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tiles import tiled
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import MOST_TAPS
from gpudrop.base import checks
from gpudrop.base.rng import Generator
from gpudrop.model.linear import Linear
from gpudrop.model.outline import Layer
from gpudrop.model.sizes import ATTENTION, FamilySettings, Sizes
from gpudrop.model.state import State
from gpudrop.model.transformer import Attention
from gpudrop.model.weight import Weight

CONVOLUTION = "convolution"


class Lfm2Settings(FamilySettings, frozen=True, tag="lfm2"):
    mixers: ClassVar = (CONVOLUTION, CONVOLUTION, ATTENTION)
    imposed: ClassVar = {"qk_norm": True}

    taps: int = 3

    def __post_init__(self) -> None:
        checks.whole(f"{self.name}'s taps", self.taps, most=MOST_TAPS)

    def mixer(self, config: Sizes) -> Layer | None:
        if config.mixer == CONVOLUTION:
            return GatedConvolution(config, self.taps)
        return None


class Lfm3Settings(FamilySettings, frozen=True, tag="lfm3"):
    mixers: ClassVar = (CONVOLUTION, ATTENTION)
    imposed: ClassVar = {"qk_norm": True}

    taps: int = 7
    head_gates: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole(f"{self.name}'s taps", self.taps, most=MOST_TAPS)

    def mixer(self, config: Sizes) -> Layer | None:
        if config.mixer == CONVOLUTION:
            return GatedConvolution(config, self.taps)
        if self.head_gates:
            return HeadGatedAttention(config)
        return None


class GatedConvolution(Layer):
    """One product gives the gate before the convolution, the gate after it, and the values."""

    cacheable = True

    def __init__(self, config: Sizes, count: int) -> None:
        self.convolution_input = Linear(config.width, 3 * config.width)
        self.convolution_taps = taps(config.width, count)
        self.convolution_output = Linear(config.width, config.width, scale=1 / math.sqrt(config.layers))
        self.earlier = State()

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        x = self.convolution_input(x)
        x = causal_convolution(x, self.convolution_taps, tokens, gated=True, state=self.earlier)
        return self.convolution_output(x)


class HeadGatedAttention(Attention):
    """Each head's output has one gate."""

    cacheable = True

    def __init__(self, config: Sizes) -> None:
        super().__init__(config)
        self.head_gate = Linear(config.width, config.heads, small=True)

    def forward(self, x: Tensor, tokens: Tokens | None = None) -> Tensor:
        return tiled(self._gated, self.attend(x, tokens), x)

    def _gated(self, mixed: Tensor, x: Tensor) -> Tensor:
        heads = *x.shape[:2], self.config.heads
        gated = mixed.reshape(*heads, -1) * sigmoid(self.head_gate(x)).reshape(*heads, 1)
        return self.output(gated.reshape(mixed.shape))


def taps(channels: int, count: int) -> Weight:
    """A convolution's weight, a few gains for each channel. It keeps float32, and neither decays nor suits Muon."""
    return Weight((channels, count), _first_taps, role="vector")


def _first_taps(shape: Shape, generator: Generator) -> HostArray:
    """Uniform within `1 / sqrt(taps)`, as in PyTorch."""
    return np.asarray((2 * generator.uniform(math.prod(shape)).reshape(shape) - 1) / math.sqrt(shape[1]))
