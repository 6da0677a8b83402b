"""Gemma 4's E2B and E4B as transformers has them, by themselves or as the text part of a larger model."""

import re
from typing import ClassVar

from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.families import Gemma3
from gpudrop.formats.hugging_face.family import typed, unimplemented
from gpudrop.model.config import DecoderConfig
from gpudrop.model.families.gemma4 import Gemma4Settings

_SETTINGS = {
    "full_head_size": "global_head_dim",
    "shared_layers": "num_kv_shared_layers",
    "doubled_ffn": "use_double_wide_mlp",
    "layer_width": "hidden_size_per_layer_input",
}
_OF_GEMMA_3 = ("query_pre_attn_scalar", "rope_local_base_freq", "rope_theta", "rope_scaling")


class Gemma4(Gemma3):
    model_type, architecture, settings = "gemma4_text", "Gemma4ForCausalLM", Gemma4Settings
    wholes = ("gemma4",)
    skipped = ("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.")
    defaults: ClassVar = Gemma3.defaults | {
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        },
    }
    refused: ClassVar = {
        **Gemma3.refused,
        "attention_k_eq_v": ("keys that are also its values, as Gemma 4 has from 12B up", (False,)),
        "enable_moe_block": ("a mixture of experts", (False,)),
    }
    gain_offset = 0.0
    unsuffixed = ("stream_scale",)
    across_blocks = ("layer_embedding", "layer_projection")
    names: ClassVar = {
        **Gemma3.names,
        "layer_embedding": "model.embed_tokens_per_layer",
        "layer_projection": "model.per_layer_model_projection",
        "layer_projection_gain": "model.per_layer_projection_norm",
        "layer_gate": "per_layer_input_gate",
        "layer_output": "per_layer_projection",
        "layer_output_gain": "post_per_layer_input_norm",
        "stream_scale": "layer_scalar",
    }

    def options(self, keys: Json) -> Json:
        options = super().options(keys)
        if options["activation"] != "gelu":
            raise unimplemented("an activation other than GELU", "hidden_activation", options["activation"])
        # transformers gives the last layer no window, whatever the keys say.
        options["full_layers"] = full = {*options["full_layers"], keys["num_hidden_layers"] - 1}
        given = {ours: keys[theirs] for ours, theirs in _SETTINGS.items()}
        if "per_layer_config" in keys:
            given["full_head_size"] = _full_head_size(keys, full)
        settings, rows = Gemma4Settings(**given), keys["vocab_size_per_layer_input"]
        if settings.layer_width and rows != keys["vocab_size"]:
            raise unimplemented("layers' embeddings for other tokens", "vocab_size_per_layer_input", rows)
        return options | {"family": settings, "full_layers": sorted(full)}

    def keys(self, config: DecoderConfig) -> Json:
        keys = {key: value for key, value in super().keys(config).items() if key not in _OF_GEMMA_3}
        own = {theirs: getattr(config.family, ours) for ours, theirs in _SETTINGS.items()}
        return keys | own | {"vocab_size_per_layer_input": config.vocab_size}

    def ignores(self, usual: str, config: DecoderConfig) -> bool:
        """The first files, and adapters of them, have keys and values for the layers that borrow theirs."""
        assert isinstance(config.family, Gemma4Settings)
        found = re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", usual)
        return found is not None and int(found[1]) in config.family.lenders(config)


def _full_head_size(keys: Json, full: set[int]) -> object:
    """Later releases of transformers write it for each full layer, in place of `global_head_dim`."""
    changes = typed(keys, "per_layer_config", dict[str, Json])
    usual = {"head_dim": keys["head_dim"]}
    layers = [usual] * keys["num_hidden_layers"]
    for index, change in changes.items():
        if not index.isdecimal() or int(index) >= len(layers):
            raise InputError(f"its per_layer_config has {index!r}, which is not a layer's number")
        layers[int(index)] = usual | change
    wide = {"head_dim": layers[-1]["head_dim"]}
    if any(own != (wide if index in full else usual) for index, own in enumerate(layers)):
        raise unimplemented(
            "layers that differ in more than the full ones' heads", "per_layer_config", changes
        )
    return wide["head_dim"]
