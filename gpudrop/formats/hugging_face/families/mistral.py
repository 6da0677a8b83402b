"""Mistral: Llama with a window on every layer, which it has unless its config says null."""

from typing import ClassVar

from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.family import Family
from gpudrop.model.config import DecoderConfig


class Mistral(Family):
    model_type, architecture = "mistral", "MistralForCausalLM"
    defaults: ClassVar = {
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    refused: ClassVar = {"layer_types": ("windows on only some layers", ())}

    def options(self, keys: Json) -> Json:
        return super().options(keys) | {"window": keys.get("sliding_window")}

    def keys(self, config: DecoderConfig) -> Json:
        return super().keys(config) | {"sliding_window": config.window}
