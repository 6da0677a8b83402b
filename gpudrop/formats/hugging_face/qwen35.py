"""Qwen3.5 as transformers has it: by itself, or as the text part of a model that also sees."""

from typing import ClassVar

from gpudrop.backend.array import Shape
from gpudrop.base import checks
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.family import (
    Family,
    every_nth_layer,
    layer_types,
    rope_table,
    unimplemented,
)
from gpudrop.model.config import DecoderConfig
from gpudrop.model.families.qwen35 import DELTA, Qwen35Settings
from gpudrop.model.sizes import ATTENTION

_SETTINGS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_size": "linear_key_head_dim",
    "value_size": "linear_value_head_dim",
    "taps": "linear_conv_kernel_dim",
}
_MIXERS = {"linear_attention": DELTA, "full_attention": ATTENTION}


class Qwen35(Family):
    model_type, architecture, settings = "qwen3_5_text", "Qwen3_5ForCausalLM", Qwen35Settings
    wholes, skipped = ("qwen3_5",), ("visual.", "mtp.")  # the second guesses further tokens
    defaults: ClassVar = {
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        **dict(zip(_SETTINGS.values(), (16, 32, 128, 128, 4), strict=True)),
    }
    refused: ClassVar = {
        "attention_bias": ("biases in attention", (False,)),
        "attn_output_gate": ("attention with no gate", (True,)),
        "output_gate_type": ("a gate other than SiLU after the delta rule", ("silu", "swish")),
        "hidden_act": ("an activation other than SiLU", ("silu", "swish")),
    }
    overflows_float16 = takes_any_width = True
    gain_offset = 1.0  # but for that of the delta rule's norm
    by_head, unsuffixed = ("query", "attention_gate"), ("delta_step_bias", "delta_log_rate")
    names: ClassVar = {
        **Family.names,
        "attention_gate": "self_attn.q_proj",
        "delta_qkv": "linear_attn.in_proj_qkv",
        "delta_taps": "linear_attn.conv1d",
        "delta_beta": "linear_attn.in_proj_b",
        "delta_step": "linear_attn.in_proj_a",
        "delta_step_bias": "linear_attn.dt_bias",
        "delta_log_rate": "linear_attn.A_log",
        "delta_gate": "linear_attn.in_proj_z",
        "delta_norm": "linear_attn.norm",
        "delta_output": "linear_attn.out_proj",
    }

    def options(self, keys: Json) -> Json:
        rope = rope_table(keys)
        if rope["rope_type"] == "proportional":  # to which the share means another thing
            raise unimplemented("proportional RoPE", "rope_type", rope["rope_type"])
        options = super().options(keys | {"rope_scaling": rope | {"partial_rotary_factor": 1}})
        size = DecoderConfig(**options).head_layout.size
        share = checks.real("partial_rotary_factor", rope["partial_rotary_factor"], least=0, most=1)
        attending = every_nth_layer(keys, "full_attention_interval")
        kinds = layer_types(keys, _MIXERS, dict.fromkeys(attending, "full_attention"))
        return options | {
            "rope_size": int(size * share),
            "family": Qwen35Settings(**{ours: keys[theirs] for ours, theirs in _SETTINGS.items()}),
            "mixers": [_MIXERS[kind] for kind in kinds],
        }

    def keys(self, config: DecoderConfig) -> Json:
        keys, (size, turned, _, _) = super().keys(config), config.rotation
        del keys["rope_theta"], keys["rope_scaling"]  # which are for transformers 4
        keys["rope_parameters"] |= {
            "partial_rotary_factor": turned / size,
            "mrope_section": rope_sections(config),
            "mrope_interleaved": True,
        }
        kinds = {ours: theirs for theirs, ours in _MIXERS.items()}
        return {
            **keys,
            **{theirs: getattr(config.family, ours) for ours, theirs in _SETTINGS.items()},
            "hidden_act": "silu",
            "layer_types": [kinds[mixer] for mixer in config.mixers or ()],
        }

    def stored_shape(self, role: str, shape: Shape) -> Shape:
        if role == "delta_taps":
            return shape[0], 1, shape[1]
        return shape


def rope_sections(config: DecoderConfig) -> list[int]:
    """The pairs that follow a picture's time, its height and its width, by turns. In a text the three are one."""
    return [len(range(first, config.rotation.turned // 2, 3)) for first in range(3)]
