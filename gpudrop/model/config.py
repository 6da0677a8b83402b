"""The shape of a decoder, and the presets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gpudrop.base import checks
from gpudrop.model.families.gemma4 import Gemma4Settings
from gpudrop.model.families.granite import GraniteSettings
from gpudrop.model.families.lfm import Lfm2Settings, Lfm3Settings
from gpudrop.model.families.ministral3 import Ministral3Settings
from gpudrop.model.families.qwen35 import Qwen35Settings
from gpudrop.model.outline import Layer, Outline
from gpudrop.model.sizes import FIELDS, REQUIRED, Sizes, checked
from gpudrop.model.transformer import Transformer

# `checked` knows the families that are imported here.
__all__ = ["FIELDS", "PRESETS", "DecoderConfig", "checked"]

PRESETS = {
    "reference": (266, 4, 1, 1, 1, 4, 4),
    "bridge": (266, 16, 2, 2, 2, 20, 16),
    "tiny": (256, 128, 4, 4, 4, 336, 64),
    "laptop": (16_384, 512, 8, 8, 2, 1_536, 512),
    "production": (128_000, 8_192, 80, 64, 8, 28_672, 32_768),
}


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(Sizes):
    """A decoder, by default Llama's. `head_size` defaults to `width / heads`; `tied` makes the embedding the head."""

    # Each family is listed here, so that a stored one can be read.
    family: (
        Gemma4Settings
        | GraniteSettings
        | Lfm2Settings
        | Lfm3Settings
        | Ministral3Settings
        | Qwen35Settings
        | None
    ) = None

    @classmethod
    def preset(cls, name: str, **changes: Any) -> DecoderConfig:
        """A named shape, with any fields changed."""
        sizes: dict[str, Any] = dict(
            zip(REQUIRED, PRESETS[checks.one_of("the preset", name, PRESETS)], strict=True)
        )
        return cls(**sizes | changes)

    def build(self) -> Layer:
        """The layers of the built-in decoder, with no memory yet."""
        if self.family is None:
            return Transformer(self)
        return self.family.model(self) or Transformer(self)

    @property
    def parameter_count(self) -> int:
        """Of the built-in decoder."""
        return sum(weight.size for weight in Outline(self.build()).weights.values())
