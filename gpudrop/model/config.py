"""The shape of a decoder, and the presets."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from gpudrop import checks
from gpudrop.backend.array import Shape
from gpudrop.backend.ops import Heads
from gpudrop.errors import InputError

_SIZES = ("vocab_size", "width", "layers", "heads", "kv_heads", "ffn_width", "context")
PRESETS = {
    "reference": (266, 4, 1, 1, 1, 4, 4),
    "bridge": (266, 16, 2, 2, 2, 20, 16),
    "tiny": (256, 128, 4, 4, 4, 336, 64),
    "laptop": (16_384, 512, 8, 8, 2, 1_536, 512),
    "production": (128_000, 8_192, 80, 64, 8, 28_672, 32_768),
}


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3's way to a longer context. The pairs that turn slowly are slowed by `factor`.

    A pair is slow below `low_turns` in the `original_context`, fast above `high_turns`, and blended between.
    """

    factor: float
    low_turns: float
    high_turns: float
    original_context: int

    def __post_init__(self) -> None:
        checks.real("RoPE's scaling factor", self.factor, above=0)
        checks.real("RoPE's low-frequency factor", self.low_turns, above=0)
        checks.real("RoPE's high-frequency factor", self.high_turns, above=self.low_turns)
        checks.whole("RoPE's original context", self.original_context, most=2**30)


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A Llama-style decoder. `head_size` defaults to `width / heads`; `tied` makes the embedding the head."""

    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    ffn_width: int
    context: int
    head_size: int | None = None
    norm_eps: float = 1e-6
    rope_base: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    tied: bool = True

    def __post_init__(self) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in _SIZES:
            settle(name, checks.whole(name, getattr(self, name), most=2**30))
        settle("norm_eps", checks.real("norm_eps", self.norm_eps, above=0))
        settle("rope_base", checks.real("rope_base", self.rope_base, above=0))
        if not isinstance(self.tied, bool):
            raise InputError(f"tied must be True or False, not {self.tied!r}")
        if not isinstance(self.rope_scaling, RopeScaling | None):
            raise InputError(
                f"rope_scaling comes with an imported model, and cannot be {self.rope_scaling!r}"
            )
        if self.heads % self.kv_heads:
            raise InputError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.head_size is not None:
            size = checks.whole("head_size", self.head_size, most=2**16)
            # One shape has one spelling, so that equal configs compare and hash as equal.
            settle("head_size", None if size * self.heads == self.width else size)
        elif self.width % self.heads:
            raise InputError(
                f"width ({self.width}) must be a multiple of heads ({self.heads}), or set head_size"
            )
        if self.head_layout.size % 2:
            raise InputError(
                f"the head size must be even, as RoPE turns pairs, and it is {self.head_layout.size}"
            )

    @classmethod
    def preset(cls, name: str, **changes: Any) -> DecoderConfig:
        """A named shape, with any fields changed."""
        sizes: dict[str, Any] = dict(
            zip(_SIZES, PRESETS[checks.one_of("the preset", name, PRESETS)], strict=True)
        )
        return cls(**sizes | changes)

    @property
    def head_layout(self) -> Heads:
        return Heads(self.heads, self.kv_heads, self.head_size or self.width // self.heads)

    def parameter_shapes(self) -> dict[str, Shape]:
        """Every parameter, in order. Matrices are `[in, out]`; the embedding and the head are `[vocab, width]`."""
        size = self.head_layout.size
        block: dict[str, Shape] = {
            "attention_gain": (self.width,),
            "query": (self.width, self.heads * size),
            "key": (self.width, self.kv_heads * size),
            "value": (self.width, self.kv_heads * size),
            "output": (self.heads * size, self.width),
            "ffn_gain": (self.width,),
            "gate": (self.width, self.ffn_width),
            "up": (self.width, self.ffn_width),
            "down": (self.ffn_width, self.width),
        }
        return {
            "embedding": (self.vocab_size, self.width),
            **{
                f"blocks.{layer}.{name}": shape
                for layer in range(self.layers)
                for name, shape in block.items()
            },
            "final_gain": (self.width,),
            **({} if self.tied else {"head": (self.vocab_size, self.width)}),
        }

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.parameter_shapes().values()))

    def record(self) -> dict[str, Any]:
        """The fields as JSON holds them. Plain RoPE goes without saying."""
        fields = dataclasses.asdict(self)
        if self.rope_scaling is None:
            del fields["rope_scaling"]
        return fields
