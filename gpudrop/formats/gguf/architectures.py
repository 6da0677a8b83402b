"""The decoders that llama.cpp computes, and which of them is exactly a model of ours."""

import dataclasses
from typing import ClassVar

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.formats.gguf.architecture import Architecture
from gpudrop.formats.gguf.gemma4 import Gemma4
from gpudrop.formats.gguf.lfm import Lfm2
from gpudrop.formats.gguf.qwen35 import Qwen35
from gpudrop.model.config import DecoderConfig
from gpudrop.model.families.granite import GraniteSettings
from gpudrop.model.families.ministral3 import Ministral3Settings


class Llama(Architecture):
    name = "llama"
    pairs_neighbours = True
    follows = ("head_size", "qkv_bias", "output_bias", "ffn_bias")
    scalings = ("linear", "yarn", "llama3")


class Qwen2(Architecture):
    name, follows = "qwen2", ()

    def imposed(self, config: DecoderConfig) -> Json:
        return {"qkv_bias": True}


class Qwen3(Architecture):
    name = "qwen3"

    def imposed(self, config: DecoderConfig) -> Json:
        return {"qk_norm": True}


class SmolLm3(Architecture):
    name = "smollm3"
    pairs_neighbours = True

    def imposed(self, config: DecoderConfig) -> Json:
        return {"no_rope_layers": tuple(range(3, config.layers, 4))}


class Phi3(Architecture):
    name, follows, scalings = "phi3", ("rope_size",), ("longrope",)
    names: ClassVar = {
        **Architecture.names,
        **dict.fromkeys(("query", "key", "value"), "attn_qkv"),
        **dict.fromkeys(("gate", "up"), "ffn_up"),
    }

    def keys(self, config: DecoderConfig) -> Json:
        keys, scaling = super().keys(config), config.rope_scaling
        if scaling is not None:
            keys["rope.scaling.original_context_length"] = scaling.original_context
            keys["rope.scaling.attn_factor"] = scaling.attention_factor
        return keys

    def tensors(self, config: DecoderConfig) -> dict[str, HostArray]:
        """It chooses by the size of its cache, so both choices are the factors that the model has."""
        if config.rope_scaling is None:
            return {}
        factors = np.array(config.rope_scaling.short_factors)
        return {"rope_factors_long.weight": factors, "rope_factors_short.weight": factors}


class Granite(Architecture):
    name, settings, scalings = "granite", GraniteSettings, ()
    pairs_neighbours = True
    follows = ("head_size", "attention_scale")

    def keys(self, config: DecoderConfig) -> Json:
        assert isinstance(config.family, GraniteSettings)
        return super().keys(config) | {
            "embedding_scale": float(config.family.embedding_scale),
            "residual_scale": float(config.family.branch_scale),
            "logit_scale": float(config.family.logit_divisor),
            "attention.scale": config.attention_scale or config.head_layout.size**-0.5,
        }


class Mistral3(Architecture):
    name, settings = "mistral3", Ministral3Settings
    pairs_neighbours = True

    def imposed(self, config: DecoderConfig) -> Json:
        """With a `yarn_log_multiplier` of 1, YaRN has no attention factor."""
        assert config.rope_scaling is not None
        return {
            "rope_scaling": dataclasses.replace(config.rope_scaling, attention_factor=1, whole_pairs=True)
        }

    def keys(self, config: DecoderConfig) -> Json:
        assert isinstance(config.family, Ministral3Settings)
        assert config.rope_scaling is not None
        return super().keys(config) | {
            "rope.scaling.yarn_log_multiplier": 1.0,
            "rope.scaling.yarn_beta_fast": config.rope_scaling.high_turns,
            "rope.scaling.yarn_beta_slow": config.rope_scaling.low_turns,
            "attention.temperature_scale": float(config.family.query_growth),
            # The same, by Ollama's names.
            "rope.scaling.mscale": 1.0,
            "rope.scaling.mscale_all_dim": 1.0,
            "rope.scaling.beta_fast": config.rope_scaling.high_turns,
            "rope.scaling.beta_slow": config.rope_scaling.low_turns,
            "rope.scaling_beta": float(config.family.query_growth),
        }


class Gemma3(Architecture):
    name, scalings = "gemma3", ("linear",)
    follows = ("head_size", "window", "window_rope_base", "logit_cap")

    def imposed(self, config: DecoderConfig) -> Json:
        imposed: Json = {"qk_norm": True, "post_norms": True, "scaled_embedding": True, "activation": "gelu"}
        if config.window:
            period = _window_period(config)
            imposed["full_layers"] = tuple(range(period - 1, config.layers, period))
        # It knows the largest Gemma by its depth, and gives that one another scale.
        size = config.width // config.heads
        if config.layers == 62 and size != config.head_layout.size:
            imposed["attention_scale"] = size**-0.5
        return imposed

    def keys(self, config: DecoderConfig) -> Json:
        keys = super().keys(config)
        if config.window is not None:
            keys["attention.sliding_window"] = config.window
            keys["attention.sliding_window_pattern"] = _window_period(config)
            keys["rope.freq_base_swa"] = config.window_rope_base or config.rope_base
            keys["rope.local.freq_base"] = keys["rope.freq_base_swa"]  # Ollama's name
        return keys

    def suits_ollama(self, config: DecoderConfig) -> bool:
        return config.window is None or _window_period(config) == 6


class Gpt2(Architecture):
    name, follows, scalings = "gpt2", (), ()
    names: ClassVar = {**Architecture.names, **dict.fromkeys(("query", "key", "value"), "attn_qkv")}

    def imposed(self, config: DecoderConfig) -> Json:
        return {
            **dict.fromkeys(("qkv_bias", "output_bias", "ffn_bias"), True),
            "learned_positions": config.learned_positions or config.context,
            "kv_heads": config.heads,
            "norm": "layer",
            "activation": "gelu",
            "gated": False,
        }


ARCHITECTURES = [
    kind()
    for kind in (Llama, Qwen2, Qwen3, SmolLm3, Phi3, Gemma3, Gpt2, Qwen35, Lfm2, Granite, Mistral3, Gemma4)
]


def architecture_for(config: DecoderConfig, family: str | None = None) -> Architecture:
    """That of the model's own `family` if it will do, and else the first that does."""
    suiting = [one for one in ARCHITECTURES if one.suits(config)]
    if config.family is not None and not suiting:
        raise InputError(
            f"gpudrop knows no architecture of llama.cpp's for {config.family.name}; "
            "export a folder for transformers instead"
        )
    nearest = min(suiting, key=lambda one: (len(one.lost(config)), one.name != family))
    lost = nearest.lost(config)
    if lost:
        options = ", ".join(f"{name} = {getattr(config, name)!r}" for name in lost)
        raise InputError(
            "llama.cpp would not run this model correctly: its nearest "
            f"architecture, {nearest.name}, cannot have {options}"
        )
    return nearest


def _window_period(config: DecoderConfig) -> int:
    """The last of every so many layers has no window. llama.cpp crashes unless some layer is such a one."""
    return min(config.full_layers, default=0) + 1
