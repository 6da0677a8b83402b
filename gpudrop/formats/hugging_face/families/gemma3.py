"""Gemma 3's decoder, by itself or as the text part of a model that also sees."""

from typing import ClassVar

from gpudrop.base import checks
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.family import Family, activation, every_nth_layer, window_keys, windows
from gpudrop.formats.hugging_face.keys import typed, unimplemented
from gpudrop.model.config import DecoderConfig

_OTHER_PARTS = (
    "vision_tower.",
    "multi_modal_projector.",
    "model.vision_tower.",
    "model.multi_modal_projector.",
)


class Gemma3(Family):
    model_type, architecture = "gemma3_text", "Gemma3ForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    refused: ClassVar = {"use_bidirectional_attention": ("attention that looks both ways", (False,))}
    overflows_float16, gain_offset = True, 1.0
    names: ClassVar = {
        **Family.names,
        "output_gain": "post_attention_layernorm",
        "ffn_gain": "pre_feedforward_layernorm",
        "down_gain": "post_feedforward_layernorm",
    }

    def options(self, keys: Json) -> Json:
        tables = typed(keys, "rope_parameters", dict[str, Json | None], {})
        full = (tables.get("full_attention") or {}) | typed(keys, "rope_scaling", Json, {})
        local = {"rope_theta": keys["rope_local_base_freq"], "rope_type": "default"}
        local |= tables.get("sliding_attention") or {}
        if local["rope_type"] != "default":
            raise unimplemented("RoPE scaling within windows", "rope_type", local["rope_type"])
        bias = keys.get("attention_bias", False)
        scalar = checks.real("query_pre_attn_scalar", keys["query_pre_attn_scalar"], above=0)
        return {
            **super().options(keys | {"rope_parameters": full, "rope_scaling": {}, "hidden_act": "silu"}),
            **windows(keys, keys.get("sliding_window"), every_nth_layer(keys, "sliding_window_pattern")),
            **dict.fromkeys(("qk_norm", "post_norms", "scaled_embedding"), True),
            "qkv_bias": bias,
            "output_bias": bias,
            "activation": activation(keys, "hidden_activation", "gelu_pytorch_tanh"),
            "window_rope_base": local["rope_theta"],
            "attention_scale": scalar**-0.5,
            "logit_cap": keys.get("final_logit_softcapping"),
        }

    def keys(self, config: DecoderConfig) -> Json:
        keys, local = super().keys(config) | window_keys(config), config.window_rope_base or config.rope_base
        scale = config.attention_scale or config.head_layout.size**-0.5
        tables = {
            "full_attention": keys["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": local},
        }
        return {
            "hidden_activation": keys.pop("hidden_act"),
            **keys,
            "sliding_window": config.window or config.context,
            "rope_parameters": tables,
            "rope_local_base_freq": local,
            "attention_bias": config.output_bias,
            "query_pre_attn_scalar": max(round(scale**-2), 1),
            "final_logit_softcapping": config.logit_cap,
        }

    def usual_name(self, stored: str) -> str | None:
        if stored.startswith(_OTHER_PARTS):
            return None
        return super().usual_name(
            stored.removeprefix("language_model.").replace("model.language_model.", "model.", 1)
        )
