"""The shape of a decoder, and the presets."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from gpudrop.autograd.rotation import RopeScaling
from gpudrop.base import checks
from gpudrop.model.outline import Outline
from gpudrop.model.sizes import REQUIRED, Sizes
from gpudrop.model.transformer import Transformer

_ALWAYS_RECORDED = (*REQUIRED, "head_size", "norm_eps", "rope_base", "tied", "low_turns", "high_turns")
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

    @classmethod
    def preset(cls, name: str, **changes: Any) -> DecoderConfig:
        """A named shape, with any fields changed."""
        sizes: dict[str, Any] = dict(
            zip(REQUIRED, PRESETS[checks.one_of("the preset", name, PRESETS)], strict=True)
        )
        return cls(**sizes | changes)

    @property
    def parameter_count(self) -> int:
        """Of the built-in decoder."""
        return sum(weight.size for weight in Outline(Transformer(self)).weights.values())

    def record(self) -> dict[str, Any]:
        """The fields as JSON holds them. A later field shows only if it is set, so stored runs keep their identity."""
        record = _set_fields(self, _ALWAYS_RECORDED)
        if self.rope_scaling is not None:
            record["rope_scaling"] = _set_fields(self.rope_scaling, _ALWAYS_RECORDED)
        return record


def _set_fields(config: Sizes | RopeScaling, always: Collection[str]) -> dict[str, Any]:
    values = {field: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {
        field.name: list(value) if isinstance(value, tuple) else value
        for field, value in values.items()
        if field.name in always or value != field.default
    }
