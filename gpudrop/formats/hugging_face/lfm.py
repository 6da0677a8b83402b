"""LFM2, with LFM2.5, and LFM3 as transformers has them."""

from typing import Annotated, ClassVar

import msgspec

from gpudrop.backend.array import Shape
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.family import Family, layer_types, typed, unimplemented
from gpudrop.model.config import DecoderConfig
from gpudrop.model.families.lfm import CONVOLUTION, Lfm2Settings, Lfm3Settings
from gpudrop.model.sizes import ATTENTION

_CONVOLVING, _FULL, _WINDOWED = "conv", "full_attention", "sliding_attention"
_MIXERS = {_CONVOLVING: CONVOLUTION, _FULL: ATTENTION, _WINDOWED: ATTENTION}


class _Lfm(Family):
    defaults: ClassVar = {
        "max_position_embeddings": 128_000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    refused: ClassVar = {"conv_bias": ("biases in its convolutions", (False,))}
    names: ClassVar = {
        **Family.names,
        "attention_gain": "operator_norm",
        "convolution_input": "conv.in_proj",
        "convolution_taps": "conv.conv",
        "convolution_output": "conv.out_proj",
        "ffn_gain": "ffn_norm",
        "gate": "feed_forward.w1",
        "up": "feed_forward.w3",
        "down": "feed_forward.w2",
        "final_gain": "model.embedding_norm",
    }

    def options(self, keys: Json) -> Json:
        """It has SiLU whatever its keys say."""
        return super().options(keys | {"rms_norm_eps": keys["norm_eps"], "hidden_act": "silu"})

    def keys(self, config: DecoderConfig) -> Json:
        assert isinstance(config.family, Lfm2Settings | Lfm3Settings)
        keys = super().keys(config)
        del keys["hidden_act"]
        keys["norm_eps"] = keys.pop("rms_norm_eps")
        return keys | {"conv_L_cache": config.family.taps}

    def stored_shape(self, role: str, shape: Shape) -> Shape:
        if role == "convolution_taps":
            return shape[0], 1, shape[1]
        return shape


class Lfm2(_Lfm):
    model_type, architecture, settings = "lfm2", "Lfm2ForCausalLM", Lfm2Settings
    defaults: ClassVar = _Lfm.defaults | {
        "intermediate_size": 12_288,
        "num_key_value_heads": 8,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    names: ClassVar = {
        **_Lfm.names,
        "query_gain": "self_attn.q_layernorm",
        "key_gain": "self_attn.k_layernorm",
        "output": "self_attn.out_proj",
    }

    def options(self, keys: Json) -> Json:
        attending = typed(keys, "full_attn_idxs", list[int], range(keys["num_hidden_layers"]))
        kinds = layer_types(keys, (_CONVOLVING, _FULL), dict.fromkeys(attending, _FULL))
        return super().options(keys) | {
            "ffn_width": _ffn_width(keys),
            "tied": keys.get("tie_embedding", keys.get("tie_word_embeddings", False)),
            "family": Lfm2Settings(taps=keys["conv_L_cache"]),
            "mixers": [_MIXERS[kind] for kind in kinds],
        }

    def keys(self, config: DecoderConfig) -> Json:
        kinds = [_FULL if mixer == ATTENTION else _CONVOLVING for mixer in config.mixers or ()]
        return super().keys(config) | {"layer_types": kinds, "block_auto_adjust_ff_dim": False}


class Lfm3(_Lfm):
    """It adds windows, with a RoPE of their own, a gate for each head, and a norm after each branch."""

    model_type, architecture, settings = "lfm3", "Lfm3ForCausalLM", Lfm3Settings
    defaults: ClassVar = _Lfm.defaults | {
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "use_sandwich_norm": True,
        "use_attention_gate": True,
        "rope_parameters": {
            _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
            _WINDOWED: {"rope_type": "default", "rope_theta": 1e4},
        },
    }
    refused: ClassVar = {**_Lfm.refused, "attention_bias": ("biases in attention", (False,))}
    names: ClassVar = {
        **_Lfm.names,
        "head_gate": "self_attn.g_proj",
        "output_gain": "post_operator_norm",
        "down_gain": "post_ffn_norm",
    }

    def options(self, keys: Json) -> Json:
        layers = range(keys["num_hidden_layers"])
        usual = dict.fromkeys(layers[2::4], _FULL) | dict.fromkeys(layers[4::4], _WINDOWED)
        kinds = layer_types(keys, _MIXERS, usual)
        if _WINDOWED in kinds and "sliding_window" not in keys:
            raise InputError(f"its layer_types has {_WINDOWED!r}, and it has no sliding_window")
        tables = typed(keys, "rope_parameters", dict[str, Json | None])
        local = tables.get(_WINDOWED) or {}
        if local.get("rope_type", "default") != "default":
            raise unimplemented("RoPE scaling within windows", "rope_type", local["rope_type"])
        return super().options(keys | {"rope_parameters": tables.get(_FULL) or {}, "rope_scaling": {}}) | {
            "post_norms": keys.get("use_sandwich_norm", False),
            "window": keys.get("sliding_window"),
            "full_layers": [index for index in layers if kinds[index] == _FULL],
            "window_rope_base": local.get("rope_theta", keys["rope_theta"]),
            "family": Lfm3Settings(
                taps=keys["conv_L_cache"], head_gates=keys.get("use_attention_gate", False)
            ),
            "mixers": [_MIXERS[kind] for kind in kinds],
        }

    def keys(self, config: DecoderConfig) -> Json:
        assert isinstance(config.family, Lfm3Settings)
        keys = super().keys(config)
        del keys["rope_theta"], keys["rope_scaling"]  # which are for transformers 4
        local = {"rope_type": "default", "rope_theta": config.window_rope_base or config.rope_base}
        return keys | {
            "layer_types": [_kind(config.of_layer(index)) for index in range(config.layers)],
            "sliding_window": config.window,
            "rope_parameters": {_FULL: keys["rope_parameters"], _WINDOWED: local},
            "use_sandwich_norm": config.post_norms,
            "use_attention_gate": config.family.head_gates,
        }

    def usual_name(self, stored: str) -> str | None:
        """The heads' gates have two names."""
        return super().usual_name(stored.replace(".self_attn.gate_proj.", ".self_attn.g_proj."))


def _ffn_width(keys: Json) -> int:
    """By default the config gives that of a feed-forward with no gate, and as many weights."""
    width: int = typed(keys, "block_ff_dim" if "block_ff_dim" in keys else "intermediate_size", int)
    if not keys.get("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if "block_ffn_dim_multiplier" not in keys:
        return width
    factor: float = typed(keys, "block_ffn_dim_multiplier", Annotated[float, msgspec.Meta(gt=0)])
    multiple: int = typed(keys, "block_multiple_of", Annotated[int, msgspec.Meta(gt=0)])
    return -(-int(factor * width) // multiple) * multiple


def _kind(block: DecoderConfig) -> str:
    if block.mixer == CONVOLUTION:
        return _CONVOLVING
    return _WINDOWED if block.window else _FULL
