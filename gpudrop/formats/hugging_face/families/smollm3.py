"""SmolLM3: Llama with no RoPE on some layers, which may have a window in its place."""

from typing import ClassVar

from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.families.llama import Llama
from gpudrop.formats.hugging_face.family import every_nth_layer, window_keys, windows
from gpudrop.formats.hugging_face.keys import typed
from gpudrop.model.config import DecoderConfig


class SmolLm3(Llama):
    model_type, architecture = "smollm3", "SmolLM3ForCausalLM"
    defaults: ClassVar = {
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
    }
    refused: ClassVar = {}

    def options(self, keys: Json) -> Json:
        layers, without = range(keys["num_hidden_layers"]), every_nth_layer(keys, "no_rope_layer_interval")
        if "no_rope_layers" in keys:  # in spite of its name, 1 marks a layer that has RoPE
            if len(has_rope := typed(keys, "no_rope_layers", list[int | bool])) < len(layers):
                raise InputError("its no_rope_layers must have a 0 or a 1 for each layer")
            without = [index for index in layers if not has_rope[index]]
        window = keys.get("sliding_window") if keys.get("use_sliding_window") else None
        usually_full = [index for index in layers if index not in without]
        return super().options(keys) | windows(keys, window, usually_full) | {"no_rope_layers": without}

    def keys(self, config: DecoderConfig) -> Json:
        has_rope = [int(index not in config.no_rope_layers) for index in range(config.layers)]
        own = {"no_rope_layers": has_rope, "use_sliding_window": config.window is not None}
        return super().keys(config) | window_keys(config) | own
