"""Phi-3 and Phi-4: fused matrices, a window on every layer, and RoPE on the first part of a head."""

from typing import ClassVar

from gpudrop.base import checks
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.family import Family
from gpudrop.formats.hugging_face.keys import unimplemented
from gpudrop.formats.hugging_face.rope import rope_table
from gpudrop.model.config import DecoderConfig


class Phi3(Family):
    model_type, architecture = "phi3", "Phi3ForCausalLM"
    defaults: ClassVar = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    names: ClassVar = {
        **Family.names,
        **dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj"),
        **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
    }

    def options(self, keys: Json) -> Json:
        rope = rope_table(keys)
        if rope["rope_type"] != "default":  # which it takes for LongRoPE by any name
            raise unimplemented("LongRoPE scaling", "rope_type", rope["rope_type"])
        options = super().options(keys | {"rope_scaling": rope | {"partial_rotary_factor": 1}})
        size = DecoderConfig(**options).head_layout.size
        share = checks.real("partial_rotary_factor", rope["partial_rotary_factor"], least=0, most=1)
        return options | {"rope_size": int(size * share), "window": keys.get("sliding_window")}

    def keys(self, config: DecoderConfig) -> Json:
        size, turned, base, _ = config.rotation
        rope = {"rope_theta": base, "partial_rotary_factor": turned / size}
        own = {
            "rope_scaling": None,
            "rope_parameters": {"rope_type": "default", **rope},
            "sliding_window": config.window,
        }
        return super().keys(config) | rope | own
