"""Which of a model's frozen weights are quantized, and in what form."""

from typing import Literal

from msgspec import UNSET, UnsetType

from gpudrop.base import checks
from gpudrop.base.records import Strict
from gpudrop.model.int8 import Int8Weight
from gpudrop.model.linear import Linear
from gpudrop.model.nf4 import Nf4Weight
from gpudrop.model.outline import Outline
from gpudrop.model.weight import Quantized, Weight

KINDS = ("int8", "nf4")


class Quantization(Strict, frozen=True):
    """For the weights of linear layers, but those `spared`. In NF4, the maxima of the `plain` ones are floats."""

    spared: tuple[str, ...] = ()
    plain: tuple[str, ...] = ()
    form: Literal["int8"] | UnsetType = UNSET  # NF4's records have no such key

    @classmethod
    def of(cls, kind: str) -> "Quantization":
        if checks.one_of("--quantize", kind, KINDS) == "int8":
            return cls(form="int8")
        return cls()

    @property
    def kind(self) -> str:
        """As `--quantize` names it."""
        return "nf4" if self.form is UNSET else self.form

    def apply(self, outline: Outline) -> None:
        """To layers that have no memory yet."""
        made: dict[Weight | None, Quantized] = {}
        for name, weight in outline.weights.items():
            if weight.role != "linear" or weight.spared or name in self.spared:
                continue
            if self.kind == "int8":
                made[weight] = Int8Weight(weight, made.get(weight.follows))
            else:
                made[weight] = Nf4Weight(weight, double=name not in self.plain)
        for _, layer in outline.layers:
            if isinstance(layer, Linear):
                layer.weights = [made.get(weight, weight) for weight in layer.weights]
