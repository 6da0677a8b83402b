"""GPT-2: layer norms, learned positions, biases everywhere, and a GELU with no gate."""

from typing import ClassVar

from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.family import Family, activation
from gpudrop.formats.hugging_face.keys import typed
from gpudrop.model.config import DecoderConfig

_SIZES = {
    "vocab_size": "vocab_size",
    "width": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
    "norm_eps": "layer_norm_epsilon",
}


class Gpt2(Family):
    model_type, architecture = "gpt2", "GPT2LMHeadModel"
    defaults: ClassVar = {
        "vocab_size": 50_257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    }
    refused: ClassVar = {
        "scale_attn_by_inverse_layer_idx": ("scores that shrink with the depth", (False,)),
        "add_cross_attention": ("cross-attention", (False,)),
    }
    block, stores_outputs_first = "transformer.h.{}", False
    names: ClassVar = {
        "embedding": "transformer.wte",
        "positions": "transformer.wpe",
        "attention_gain": "ln_1",
        **dict.fromkeys(("query", "key", "value"), "attn.c_attn"),
        "output": "attn.c_proj",
        "ffn_gain": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
        "final_gain": "transformer.ln_f",
        "head": "lm_head",
    }

    def options(self, keys: Json) -> Json:
        return {
            **{ours: keys[theirs] for ours, theirs in _SIZES.items()},
            **dict.fromkeys(("context", "learned_positions"), keys["n_positions"]),
            **dict.fromkeys(("qkv_bias", "output_bias", "ffn_bias"), True),
            "kv_heads": keys["n_head"],
            "ffn_width": keys.get("n_inner", 4 * typed(keys, "n_embd", int)),
            "tied": keys.get("tie_word_embeddings", False),
            "norm": "layer",
            "activation": activation(keys, "activation_function", "gelu_new"),
            "gated": False,
            "attention_scale": None if keys.get("scale_attn_weights") else 1.0,
        }

    def keys(self, config: DecoderConfig) -> Json:
        return {
            **{theirs: getattr(config, ours) for ours, theirs in _SIZES.items()},
            "n_positions": config.learned_positions or config.context,
            "n_inner": config.ffn_width,
            "tie_word_embeddings": config.tied,
            "activation_function": "gelu_new" if config.activation == "gelu" else config.activation,
            "scale_attn_weights": config.attention_scale is None,
        }

    def usual_name(self, stored: str) -> str | None:
        """The first files have no prefix, and hold the causal masks."""
        if stored.endswith((".attn.bias", ".attn.masked_bias")):
            return None
        return stored if stored.startswith(("transformer.", "lm_head.")) else f"transformer.{stored}"
