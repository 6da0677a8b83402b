"""Dense Granite as transformers has it: Granite 3, and Granite 4 under the type of its hybrids."""

from typing import ClassVar

from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.families import Llama
from gpudrop.formats.hugging_face.family import typed, unimplemented
from gpudrop.model.config import DecoderConfig
from gpudrop.model.families.granite import GraniteSettings

_FACTORS = {
    "embedding_scale": "embedding_multiplier",
    "branch_scale": "residual_multiplier",
    "logit_divisor": "logits_scaling",
}


class Granite(Llama):
    model_type, architecture, settings = "granite", "GraniteForCausalLM", GraniteSettings
    refused: ClassVar = {}

    def options(self, keys: Json) -> Json:
        factors = {ours: typed(keys, theirs, float, 1.0) for ours, theirs in _FACTORS.items()}
        own = {"family": GraniteSettings(**factors), "attention_scale": keys.get("attention_multiplier", 1)}
        return super().options(keys) | own

    def keys(self, config: DecoderConfig) -> Json:
        factors = {theirs: getattr(config.family, ours) for ours, theirs in _FACTORS.items()}
        scale = config.attention_scale or config.head_layout.size**-0.5
        return super().keys(config) | factors | {"attention_multiplier": scale}


class Granite4(Granite):
    """Its feed-forward is what would be the experts' shared one."""

    model_type, architecture = "granitemoehybrid", "GraniteMoeHybridForCausalLM"
    defaults: ClassVar = Granite.defaults | {"shared_intermediate_size": 1024}
    names: ClassVar = {
        **Granite.names,
        **dict.fromkeys(("gate", "up"), "shared_mlp.input_linear"),
        "down": "shared_mlp.output_linear",
    }

    def options(self, keys: Json) -> Json:
        for kind in typed(keys, "layer_types", list[str], ["mamba"]):
            if kind not in ("attention", "full_attention"):
                raise unimplemented("Mamba-2 layers", "one of its layer_types", kind)
        options = super().options(keys) | {"ffn_width": keys["shared_intermediate_size"], "ffn_bias": False}
        if keys.get("position_embedding_type") != "rope":
            options["rope_size"] = 0
        return options

    def keys(self, config: DecoderConfig) -> Json:
        return super().keys(config) | {
            "shared_intermediate_size": config.ffn_width,
            "layer_types": ["attention"] * config.layers,
            "position_embedding_type": "rope" if config.rotation.turned else "nope",
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "mamba_n_heads": 1,  # which must divide the width even so
        }
