"""The fields of a decoder's config, which is all of it that layers need."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import cycle, islice
from typing import ClassVar, Literal, Self

import msgspec

from gpudrop.autograd.rotation import RopeScaling, Rotation
from gpudrop.backend.ops import WIDEST_NORMED_HEAD, Heads
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json, Strict
from gpudrop.model.outline import Layer

REQUIRED = ("vocab_size", "width", "layers", "heads", "kv_heads", "ffn_width", "context")
ATTENTION = "attention"


class FamilySettings(Strict, frozen=True, kw_only=True, tag_field="name"):
    """A family that has layers of its own: their few settings as its fields, and how to make them.

    Each is a file in `families/`, has its name as its `tag`, and is listed in `config.py`.
    """

    mixers: ClassVar[tuple[str, ...]] = (ATTENTION,)  # all that it has, in their usual order, which repeats
    imposed: ClassVar[Json] = {}  # the options that all its models have
    has_own_model: ClassVar[bool] = False  # so that a plain `Transformer` of its config would be another

    def __post_init__(self) -> None:
        for field in msgspec.structs.fields(self):
            name, value = f"{self.name}'s {field.name}", getattr(self, field.name)
            if field.type is int:
                checks.whole(name, value, most=2**16)
            elif field.type is float:
                checks.real(name, value, above=0)
            elif field.type is bool:
                checks.switch(name, value)

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)

    def check(self, config: "Sizes") -> None:
        """Refuse a config, the model's or one block's, that these settings do not go with."""

    def mixer(self, config: "Sizes") -> Layer | None:
        """What a `Block` with this config has for its `attention`, if not the usual one."""
        return None

    def model(self, config: "Sizes") -> Layer | None:
        """All of it, if it is not the usual `Transformer`."""
        return None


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

    family: FamilySettings | None = None
    mixers: tuple[str, ...] | None = None  # one for each layer, if there is a family

    def __post_init__(self) -> None:
        for field in fields(Sizes):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                value = checked(field.name, value)
            self._settle(**{field.name: value})  # a default too, or msgspec would not write it
        self._settle_family()
        self._check_heads()
        for name in ("no_rope_layers", "full_layers"):
            last = max(getattr(self, name), default=0)
            if last >= self.layers:
                raise InputError(f"{name} has layer {last}, but the layers are 0 to {self.layers - 1}")
        if self.learned_positions is not None and self.context > self.learned_positions:
            raise InputError(
                f"the context is {self.context:,}, but the model learns only {self.learned_positions:,} positions"
            )
        if self.mixers is not None:  # only attention has a window
            others = (index for index, mixer in enumerate(self.mixers) if mixer != ATTENTION)
            self._settle(full_layers=tuple(sorted({*self.full_layers, *others})))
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
        if self.rope_scaling is not None and self.rotation.turned:
            self.rope_scaling.check_pairs(self.rotation.turned // 2)
            self._settle(rope_scaling=self.rope_scaling.for_context(self.context))
        if self.window_rope_base == self.rope_base and self.rope_scaling is None:
            self._settle(window_rope_base=None)
        if self.attention_scale == self.head_layout.size**-0.5:
            self._settle(attention_scale=None)
        if self.family is not None:
            self.family.check(self)

    @property
    def mixer(self) -> str:
        """That of a block, whose config is `of_layer`."""
        if self.mixers is None:
            return ATTENTION
        return self.mixers[0]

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
        others = self.scaled_embedding or self.learned_positions or self.family
        return usual and not (biases or norms or others)

    def of_layer(self, index: int) -> Self:
        """As one block sees it: with that block's own mixer, window and RoPE."""
        own = self
        if index in self.full_layers:
            own = replace(own, window=None)
        if own.window_rope_base is not None:
            own = replace(own, rope_base=own.window_rope_base, rope_scaling=None)
        if index in self.no_rope_layers:
            own = replace(own, rope_size=0)
        if self.mixers is not None:
            own = replace(own, mixers=(self.mixers[index],), full_layers=())
        return replace(own, no_rope_layers=(), full_layers=(), window_rope_base=None)

    def _settle_family(self) -> None:
        if self.family is None:
            if {*(self.mixers or ())} - {ATTENTION}:
                raise InputError(f"mixers other than {ATTENTION!r} are a family's; give the family too")
            self._settle(mixers=None)
            return
        pattern = self.mixers or self.family.mixers
        for mixer in dict.fromkeys(pattern):
            checks.one_of(f"each mixer of {self.family.name}", mixer, dict.fromkeys(self.family.mixers))
        if len(self.mixers or ()) > self.layers:
            raise InputError(f"mixers has {len(pattern)} names, but there are {self.layers} layers")
        self._settle(mixers=tuple(islice(cycle(pattern), self.layers)), **self.family.imposed)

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
        case "family":
            return _family(value)
        case "mixers":
            if not isinstance(value, list | tuple) or {*map(type, value)} != {str}:
                raise InputError(f"mixers must be a list of names, such as ['attention'], not {value!r}")
            return tuple(value)
        case _ if name in (*REQUIRED, "learned_positions", "window"):
            return checks.whole(name, value, most=2**30)
    return checks.switch(name, value)


def _family(value: object) -> FamilySettings:
    """From its name, or from a table of that and any settings."""
    if isinstance(value, FamilySettings):
        return value
    given = dict(value) if isinstance(value, Mapping) else {"name": value}
    kinds = {str(kind.__struct_config__.tag): kind for kind in FamilySettings.__subclasses__()}
    name = checks.one_of("the name of a family", given.pop("name", None), kinds)
    checks.check_names(given, ("name", *kinds[name].__struct_fields__), f"setting of {name}")
    return kinds[name](**given)


def _scaling(value: object) -> RopeScaling:
    if isinstance(value, RopeScaling):
        return value
    names = [field.name for field in fields(RopeScaling)]
    if not isinstance(value, Mapping) or "factor" not in value or value.keys() - set(names):
        raise InputError(
            f"rope_scaling must be a table with a factor and any of {', '.join(names)}, not {value!r}"
        )
    return RopeScaling(**value)
