"""Which model: its config, the code that builds its layers, and what is frozen. It holds no memory."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import msgspec

from gpudrop.backend.array import Shape
from gpudrop.backend.base import Backend
from gpudrop.backend.dry import DryBackend
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json, Strict
from gpudrop.dropout.policy import Policy
from gpudrop.model.code import Code, File, Stamp
from gpudrop.model.config import DecoderConfig
from gpudrop.model.layers import Embedding, Head
from gpudrop.model.lora import Adapter
from gpudrop.model.outline import Layer, Outline, dotted
from gpudrop.model.quantized import Quantization
from gpudrop.model.sites import Demand, DropoutSite, Site, demand_of
from gpudrop.model.transformer import Stack
from gpudrop.model.weight import Quantized, Weight

MOST_LAYERS = 2**12


@dataclass(frozen=True)
class Architecture:
    """With no `code` it is the built-in decoder. One that never `trains` holds no more than it needs to compute.

    With an `adapter`, all else is frozen.
    """

    config: DecoderConfig
    code: Code | None = None
    freeze: tuple[str, ...] = ()
    trains: bool = True
    adapter: Adapter | None = None
    quantization: Quantization | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Other ranks get the fields alone, and build their own outline."""
        return Architecture, tuple(getattr(self, field.name) for field in fields(self))

    def declare(self, backend: Backend) -> Outline:
        """New layers, whose weights have no memory yet."""
        with backend.as_default():
            if self.code is None:
                root: object = self.config.build()
            else:
                root = self.code.build(self.config)
        if not isinstance(root, Layer) or not isinstance(getattr(root, "head", None), Head):
            raise InputError(
                "`build` must return a gpudrop.Layer whose `head` is a gpudrop.Head, such as "
                f"gpudrop.Transformer(config, MyBlock), not a {type(root).__name__}"
            )
        outline = Outline(root)
        if self.adapter is not None:
            self.adapter.attach(outline)
        if self.quantization is not None:
            self.quantization.apply(outline)
        if self.adapter or self.quantization:
            return Outline(root)
        return outline

    def with_context(self, context: int) -> Self:
        return replace(self, config=replace(self.config, context=context))

    def for_inference(self, length: int) -> Self:
        """In rows of this length. Other code may have weights that follow from its context, so that only grows."""
        if self.code is not None:
            length = max(length, self.config.context)
        return replace(self.with_context(length), trains=False)

    @cached_property
    def outline(self) -> Outline:
        """To read only."""
        return self.declare(DryBackend(None))

    @property
    def weights(self) -> dict[str, Weight]:
        return self.outline.weights

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: weight.shape for name, weight in self.weights.items()}

    @property
    def parameter_count(self) -> int:
        return sum(weight.size for weight in self.weights.values())

    @property
    def block_count(self) -> int:
        return sum(len(layer.blocks) for _, layer in self.outline.layers if isinstance(layer, Stack))

    @cached_property
    def frozen(self) -> frozenset[str]:
        if self.trains and self.adapter:
            return self.outline.matching(self.freeze) | (self.weights.keys() - self.adapter_weights.keys())
        if self.trains:
            fixed = {name for name, weight in self.weights.items() if weight.fixed}
            return self.outline.matching(self.freeze) | self.quantized | fixed
        # An embedding's rows come from the masters, so it keeps them, to give the bits that training saw.
        tables = {layer.table for _, layer in self.outline.layers if isinstance(layer, Embedding)}
        looked_up = {table for table in tables.intersection(self.changing.values()) if not table.aside}
        return frozenset(name for name, weight in self.weights.items() if weight not in looked_up)

    @cached_property
    def adapter_weights(self) -> dict[str, Weight]:
        """Those that the adapter adds to its base."""
        if self.adapter is None:
            return {}
        base = replace(self, adapter=None, quantization=None).weights.keys() - set(self.adapter.added or ())
        return {name: weight for name, weight in self.weights.items() if name not in base}

    @property
    def quantized(self) -> set[str]:
        return {name for name, weight in self.weights.items() if isinstance(weight, Quantized)}

    @property
    def changing(self) -> dict[str, Weight]:
        """Those that a snapshot holds: all of them, or only an adapter's."""
        return self.adapter_weights if self.adapter else self.weights

    @property
    def trained(self) -> dict[str, Weight]:
        return {name: weight for name, weight in self.weights.items() if name not in self.frozen}

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        """In the order of their words."""
        found = []
        for path, layer in self.outline.layers:
            if isinstance(layer, DropoutSite):
                block, within = None, path
                for at, step in enumerate(path[:-1]):
                    if isinstance(step, int):
                        block, within = step, path[at + 1 :]
                        break
                found.append(Site(block, dotted(within), layer.width, layer.p, layer.kind))
        return tuple(found)

    def demand(self, policy: Policy, tokens: Shape) -> Demand:
        """The dropout words of a forward over `(rows, length)` tokens."""
        return demand_of(self.sites, policy, tokens)

    @cached_property
    def stamp(self) -> Stamp | None:
        if self.code is None:
            return None
        return Stamp(
            *self.code.name_and_hash(layer for _, layer in self.outline.layers), self.parameter_count
        )

    @property
    def flags(self) -> list[str]:
        """That a command needs to make this model again."""
        if isinstance(self.code, File):
            return ["--code", self.code.path]
        return []

    def check_code(self, stamp: Stamp | None, where: object) -> None:
        """Refuse to stand for a model that other code built."""
        if stamp is not None and self.stamp is None:
            raise InputError(
                f"{where} was built by {stamp.name}, and gpudrop runs no code that it is not given; "
                "give that with --code"
            )
        if stamp is not None and self.stamp is not None and self.stamp.hash != stamp.hash:
            raise InputError(
                f"the code has changed: {where} was built by {stamp.name} with the hash {stamp.hash[:12]}, and "
                f"{self.stamp.name} now has {self.stamp.hash[:12]}; put it back, or train a new run"
            )

    @property
    def facts(self) -> Json:
        """What tells it from another model, in the types that JSON has."""
        facts = {
            "config": self.config,
            "code": self.stamp and self.stamp.hash,
            "adapter": self.adapter,
            "quantization": self.quantization,
        }
        return dict(msgspec.to_builtins(facts))


class Base(Strict, frozen=True, omit_defaults=True):
    """A model that another began from: where it lay, a hash of its weights, its context and its family."""

    address: str
    identity: str
    context: int
    family: str | None = None


class Adaptation(Strict, frozen=True):
    """What makes a model an adapter. With a `base`, only the adapter's own weights are stored."""

    adapter: Adapter
    quantization: Quantization | None
    base: Base | None

    @classmethod
    def of(cls, model: Architecture, base: Base | None) -> "Adaptation | None":
        if model.adapter is None:
            return None
        if base is None:
            return cls(model.adapter, None, None)
        return cls(model.adapter, model.quantization, base)


class ModelRecipe(Strict, frozen=True, kw_only=True):
    """A run's model. Its first weights are those of its `base`, or else random."""

    config: DecoderConfig
    dtype: str
    code: Stamp | None = None
    freeze: list[str] | None = None
    base: Base | None = None
    adaptation: Adaptation | None = None

    def __post_init__(self) -> None:
        checks.whole("layers", self.config.layers, most=MOST_LAYERS)

    def architecture(self, code: Code | None, where: object) -> Architecture:
        """The `code` must be what the run at `where` had."""
        model = Architecture(self.config, code, tuple(self.freeze or ()))
        if self.adaptation is not None:
            model = replace(model, adapter=self.adaptation.adapter, quantization=self.adaptation.quantization)
        model.check_code(self.code, where)
        if code is not None and self.code is None:
            raise InputError(f"{where} has the built-in decoder, so leave --code out")
        return model
