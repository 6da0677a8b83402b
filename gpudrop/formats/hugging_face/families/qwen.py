"""Qwen2 and 2.5, with biases on queries, keys and values; and Qwen3, with norms of queries and keys."""

from typing import ClassVar

from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.family import Family, window_keys, windows
from gpudrop.formats.hugging_face.keys import typed
from gpudrop.model.config import DecoderConfig


class Qwen2(Family):
    model_type, architecture = "qwen2", "Qwen2ForCausalLM"
    defaults: ClassVar = {
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    refused: ClassVar = {"dual_chunk_attention_config": ("dual chunk attention", ())}

    def options(self, keys: Json) -> Json:
        window = keys.get("sliding_window") if keys.get("use_sliding_window") else None
        first_windowed = min(typed(keys, "max_window_layers", int), keys["num_hidden_layers"])
        return super().options(keys) | windows(keys, window, [*range(first_windowed)]) | {"qkv_bias": True}

    def keys(self, config: DecoderConfig) -> Json:
        return super().keys(config) | window_keys(config) | {"use_sliding_window": config.window is not None}


class Qwen3(Qwen2):
    model_type, architecture = "qwen3", "Qwen3ForCausalLM"
    defaults: ClassVar = Qwen2.defaults | {"head_dim": 128}

    def options(self, keys: Json) -> Json:
        bias = keys.get("attention_bias", False)
        return super().options(keys) | {"qk_norm": True, "qkv_bias": bias, "output_bias": bias}

    def keys(self, config: DecoderConfig) -> Json:
        return super().keys(config) | {"attention_bias": config.output_bias}
