"""The fields of a decoder's config, which is all of it that layers need."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Literal, Self

from gpudrop.autograd.rotation import RopeScaling, Rotation
from gpudrop.backend.ops import WIDEST_NORMED_HEAD, Heads
from gpudrop.base import checks
from gpudrop.base.errors import InputError

REQUIRED = ("vocab_size", "width", "layers", "heads", "kv_heads", "ffn_width", "context")


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """With its defaults it is Llama. docs/models.md says what each option does.

    One model has one spelling, so that equal configs compare and hash as equal.
    """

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

    qkv_bias: bool = False
    output_bias: bool = False
    ffn_bias: bool = False
    norm: Literal["rms", "layer"] = "rms"
    qk_norm: bool = False
    post_norms: bool = False
    activation: Literal["silu", "gelu"] = "silu"
    gated: bool = True
    learned_positions: int | None = None
    rope_size: int | None = None
    no_rope_layers: tuple[int, ...] = ()
    window: int | None = None
    full_layers: tuple[int, ...] = ()
    window_rope_base: float | None = None
    scaled_embedding: bool = False
    attention_scale: float | None = None
    logit_cap: float | None = None

    def __post_init__(self) -> None:
        for field in fields(Sizes):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                value = checked(field.name, value)
            self._settle(**{field.name: value})  # a default too, or msgspec would not write it
        self._check_heads()
        for name in ("no_rope_layers", "full_layers"):
            last = max(getattr(self, name), default=0)
            if last >= self.layers:
                raise InputError(f"{name} has layer {last}, but the layers are 0 to {self.layers - 1}")
        if self.learned_positions is not None and self.context > self.learned_positions:
            raise InputError(
                f"the context is {self.context:,}, but the model learns only {self.learned_positions:,} positions"
            )
        if self.window is None or len(self.full_layers) == self.layers:
            self._settle(window=None, full_layers=(), window_rope_base=None)
        if self.learned_positions is not None:
            self._settle(
                rope_base=Sizes.rope_base,
                rope_scaling=None,
                rope_size=None,
                no_rope_layers=(),
                window_rope_base=None,
            )
        if self.window_rope_base == self.rope_base and self.rope_scaling is None:
            self._settle(window_rope_base=None)
        if self.attention_scale == self.head_layout.size**-0.5:
            self._settle(attention_scale=None)

    @property
    def head_layout(self) -> Heads:
        return Heads(self.heads, self.kv_heads, self.head_size or self.width // self.heads)

    @property
    def rotation(self) -> Rotation:
        size = turned = self.head_layout.size
        if self.learned_positions:
            turned = 0
        elif self.rope_size is not None:
            turned = self.rope_size
        return Rotation(size, turned, self.rope_base, self.rope_scaling)

    @property
    def is_plain(self) -> bool:
        """Whether it needs only the kernels that Llama does."""
        biases, norms = self.qkv_bias or self.output_bias or self.ffn_bias, self.qk_norm or self.post_norms
        usual = (self.norm, self.activation, self.gated, self.logit_cap) == ("rms", "silu", True, None)
        return usual and not (biases or norms or self.scaled_embedding or self.learned_positions)

    def of_layer(self, index: int) -> Self:
        """As one block sees it: with that block's own window and RoPE."""
        own = self
        if index in self.full_layers:
            own = replace(own, window=None)
        if own.window_rope_base is not None:
            own = replace(own, rope_base=own.window_rope_base, rope_scaling=None)
        if index in self.no_rope_layers:
            own = replace(own, rope_size=0)
        return replace(own, no_rope_layers=(), full_layers=(), window_rope_base=None)

    def _check_heads(self) -> None:
        if self.heads % self.kv_heads:
            raise InputError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.head_size is None and self.width % self.heads:
            raise InputError(
                f"width ({self.width}) must be a multiple of heads ({self.heads}), or set head_size"
            )
        size = self.head_layout.size
        if size % 2:
            raise InputError(f"the head size must be even, as RoPE turns pairs, and it is {size}")
        if self.rope_size is not None and (self.rope_size % 2 or self.rope_size > size):
            raise InputError(
                f"rope_size must be even and at most the head size, {size}, not {self.rope_size}"
            )
        if self.qk_norm and size > WIDEST_NORMED_HEAD:
            raise InputError(f"qk_norm takes a head size of at most {WIDEST_NORMED_HEAD}, not {size}")
        if size * self.heads == self.width:
            self._settle(head_size=None)
        if self.rope_size == size:
            self._settle(rope_size=None)

    def _settle(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


FIELDS = tuple(field.name for field in fields(Sizes))


def checked(name: str, value: object) -> object:
    """One field by itself, in the form in which it is kept."""
    match name:
        case "head_size" | "rope_size":
            return checks.whole(name, value, least=int(name == "head_size"), most=2**16)
        case "norm_eps" | "rope_base" | "window_rope_base" | "logit_cap":
            return checks.real(name, value, above=0)
        case "attention_scale":
            return checks.real(name, value, least=1e-12, most=1e12)
        case "norm":
            return checks.one_of(name, value, ["rms", "layer"])
        case "activation":
            return checks.one_of(name, value, ["silu", "gelu"])
        case "no_rope_layers" | "full_layers":
            if not isinstance(value, list | tuple | range):
                raise InputError(f"{name} must be a list of layers' numbers, such as [3, 7], not {value!r}")
            return tuple(sorted({checks.whole(f"each of {name}", index, least=0) for index in value}))
        case "rope_scaling":
            return _scaling(value)
        case _ if name in (*REQUIRED, "learned_positions", "window"):
            return checks.whole(name, value, most=2**30)
    return checks.switch(name, value)


def _scaling(value: object) -> RopeScaling:
    if isinstance(value, RopeScaling):
        return value
    names = [field.name for field in fields(RopeScaling)]
    if not isinstance(value, Mapping) or "factor" not in value or value.keys() - set(names):
        raise InputError(
            f"rope_scaling must be a table with a factor and any of {', '.join(names)}, not {value!r}"
        )
    return RopeScaling(**value)
