"""Gemma 4 as llama.cpp has it."""

from typing import ClassVar

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base.records import Json
from gpudrop.formats.gguf.architecture import Architecture
from gpudrop.model.config import DecoderConfig
from gpudrop.model.families.gemma4 import Gemma4Settings

_STILL = 1e30  # what the speed of a pair that does not turn is divided by


class Gemma4(Architecture):
    name, settings, scalings = "gemma4", Gemma4Settings, ("proportional",)
    follows = ("head_size", "window", "full_layers", "window_rope_base", "logit_cap")
    across_blocks = ("layer_embedding", "layer_projection")
    names: ClassVar = {
        **Architecture.names,
        "layer_embedding": "per_layer_token_embd",
        "layer_projection": "per_layer_model_proj",
        "layer_projection_gain": "per_layer_proj_norm",
        "layer_gate": "inp_gate",
        "layer_output": "proj",
        "layer_output_gain": "post_norm",
        "stream_scale": "layer_output_scale",
    }

    def imposed(self, config: DecoderConfig) -> Json:
        """Windowed layers borrow from the last unshared layer but one, and full ones from the last."""
        imposed, settings = dict(Gemma4Settings.imposed), _settings(config)
        if not config.full_layers:  # it needs layers of both kinds
            imposed["full_layers"] = (config.layers - 1,)
        if config.rope_scaling:  # which reaches only the full layers
            imposed["window_rope_base"] = config.window_rope_base or config.rope_base
        last = config.layers - settings.shared_layers - 1
        windowed = _windowed(config)
        if any(lender != last - windowed[index] for index, lender in settings.lenders(config).items()):
            imposed["family"] = None
        return imposed

    def keys(self, config: DecoderConfig) -> Json:
        settings, size = _settings(config), config.head_layout.size
        sizes = "attention.key_length", "attention.value_length", "rope.dimension_count"
        return super().keys(config) | {
            **dict.fromkeys(sizes, settings.full_head_size),
            **{f"{key}_swa": size for key in sizes},
            "feed_forward_length": [settings.of_layer(config, n).ffn_width for n in range(config.layers)],
            "rope.freq_base_swa": config.window_rope_base or config.rope_base,
            "attention.sliding_window": config.window,
            "attention.sliding_window_pattern": _windowed(config),
            "attention.shared_kv_layers": settings.shared_layers,
            "embedding_length_per_layer_input": settings.layer_width,
            "final_logit_softcapping": config.logit_cap or 0.0,  # or it would take 30
        }

    def tensors(self, config: DecoderConfig) -> dict[str, HostArray]:
        """What each pair's speed is divided by on the full layers."""
        slowing = np.ones(_settings(config).full_head_size // 2)
        if config.rope_scaling is not None:
            slowing *= config.rope_scaling.slowing(slowing, config.rope_base)
        return {"rope_freqs.weight": 1 / np.maximum(slowing, 1 / _STILL)}


def _settings(config: DecoderConfig) -> Gemma4Settings:
    assert isinstance(config.family, Gemma4Settings)
    return config.family


def _windowed(config: DecoderConfig) -> list[bool]:
    return [_settings(config).of_layer(config, index).window is not None for index in range(config.layers)]
