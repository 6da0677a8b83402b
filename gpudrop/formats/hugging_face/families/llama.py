"""Llama, and SmolLM and SmolLM2, which are Llamas."""

from typing import ClassVar

from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.family import Family
from gpudrop.model.config import DecoderConfig


class Llama(Family):
    model_type, architecture = "llama", "LlamaForCausalLM"
    defaults: ClassVar = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
    # Models with code of their own give themselves this type, and these keys.
    refused: ClassVar = {
        "sliding_window": ("a sliding window", ()),
        "use_qk_norm": ("q/k norms", (False,)),
        "qk_layernorm": ("q/k norms", (False,)),
        "rope_interleaved": ("interleaved RoPE", (False,)),
    }

    def options(self, keys: Json) -> Json:
        attention, ffn = keys.get("attention_bias", False), keys.get("mlp_bias", False)
        return super().options(keys) | {"qkv_bias": attention, "output_bias": attention, "ffn_bias": ffn}

    def keys(self, config: DecoderConfig) -> Json:
        return super().keys(config) | {"attention_bias": config.output_bias, "mlp_bias": config.ffn_bias}
