"""The families that are options of the usual block. `config.FAMILIES` lists them, and those in files of their own."""

import math
from typing import ClassVar

from gpudrop.autograd.rotation import RopeScaling
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.family import (
    Family,
    activation,
    every_nth_layer,
    rope_table,
    typed,
    unimplemented,
    window_keys,
    windows,
)
from gpudrop.model.config import DecoderConfig

_ORIGINAL = "original_max_position_embeddings"
_GPT2_SIZES = {
    "vocab_size": "vocab_size",
    "width": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
    "norm_eps": "layer_norm_epsilon",
}


class Llama(Family):
    """Also SmolLM and SmolLM2."""

    model_type, architecture = "llama", "LlamaForCausalLM"
    defaults: ClassVar = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
    # Models with code of their own give themselves this type, and these keys.
    refused: ClassVar = {
        "sliding_window": ("a sliding window", ()),
        "use_qk_norm": ("q/k norms", (False,)),
        "qk_layernorm": ("q/k norms", (False,)),
        "rope_interleaved": ("interleaved RoPE", (False,)),
    }

    def options(self, keys: Json) -> Json:
        attention, ffn = keys.get("attention_bias", False), keys.get("mlp_bias", False)
        return super().options(keys) | {"qkv_bias": attention, "output_bias": attention, "ffn_bias": ffn}

    def keys(self, config: DecoderConfig) -> Json:
        return super().keys(config) | {"attention_bias": config.output_bias, "mlp_bias": config.ffn_bias}


class Mistral(Family):
    """Llama with a window on every layer, which it has unless its config says null."""

    model_type, architecture = "mistral", "MistralForCausalLM"
    wholes, skipped = ("mistral3",), ("vision_tower.", "multi_modal_projector.")
    defaults: ClassVar = {
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    refused: ClassVar = {"layer_types": ("windows on only some layers", ())}

    def options(self, keys: Json) -> Json:
        return super().options(keys) | {"window": keys.get("sliding_window")}

    def keys(self, config: DecoderConfig) -> Json:
        return super().keys(config) | {"sliding_window": config.window}


class Qwen2(Family):
    """Also Qwen2.5. It has biases on queries, keys and values."""

    model_type, architecture = "qwen2", "Qwen2ForCausalLM"
    defaults: ClassVar = {
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    refused: ClassVar = {"dual_chunk_attention_config": ("dual chunk attention", ())}

    def options(self, keys: Json) -> Json:
        first_windowed = min(typed(keys, "max_window_layers", int), keys["num_hidden_layers"])
        return super().options(keys) | _switched_windows(keys, [*range(first_windowed)]) | {"qkv_bias": True}

    def keys(self, config: DecoderConfig) -> Json:
        return super().keys(config) | window_keys(config) | {"use_sliding_window": config.window is not None}


class Qwen3(Qwen2):
    """It has norms of queries and keys."""

    model_type, architecture = "qwen3", "Qwen3ForCausalLM"
    defaults: ClassVar = Qwen2.defaults | {"head_dim": 128}

    def options(self, keys: Json) -> Json:
        bias = keys.get("attention_bias", False)
        return super().options(keys) | {"qk_norm": True, "qkv_bias": bias, "output_bias": bias}

    def keys(self, config: DecoderConfig) -> Json:
        return super().keys(config) | {"attention_bias": config.output_bias}


class SmolLm3(Llama):
    """Llama with no RoPE on some layers, which may have a window in its place."""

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
        layers = range(keys["num_hidden_layers"])
        without = every_nth_layer(keys, "no_rope_layer_interval")
        if "no_rope_layers" in keys:  # in spite of its name, 1 marks a layer that has RoPE
            has_rope = typed(keys, "no_rope_layers", list[int | bool])
            if len(has_rope) < len(layers):
                raise InputError("its no_rope_layers must have a 0 or a 1 for each layer")
            without = [index for index in layers if not has_rope[index]]
        usually_full = [index for index in layers if index not in without]
        return super().options(keys) | _switched_windows(keys, usually_full) | {"no_rope_layers": without}

    def keys(self, config: DecoderConfig) -> Json:
        has_rope = [int(index not in config.no_rope_layers) for index in range(config.layers)]
        own = {"no_rope_layers": has_rope, "use_sliding_window": config.window is not None}
        return super().keys(config) | window_keys(config) | own


class Phi3(Family):
    """Also Phi-3.5 and Phi-4: fused matrices, a window on every layer, RoPE on a part of a head, and LongRoPE."""

    model_type, architecture = "phi3", "Phi3ForCausalLM"
    defaults: ClassVar = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    names: ClassVar = {
        **Family.names,
        **dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj"),
        **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
    }

    def options(self, keys: Json) -> Json:
        rope = rope_table(keys)
        plain = rope | {"rope_type": "default", "partial_rotary_factor": 1}
        options = super().options(keys | {"rope_scaling": plain})
        size = DecoderConfig(**options).head_layout.size
        share = checks.real("partial_rotary_factor", rope["partial_rotary_factor"], least=0, most=1)
        options |= {"rope_size": int(size * share), "window": keys.get("sliding_window")}
        if rope["rope_type"] == "default":
            return options
        if rope["rope_type"] not in ("longrope", "su", "yarn"):  # which it takes for one
            raise unimplemented("a RoPE scaling other than LongRoPE", "rope_type", rope["rope_type"])
        scaling = _long_rope(rope | {_ORIGINAL: keys.get(_ORIGINAL, 4096)}, options["context"])
        if typed(keys, "sliding_window", int, 0) >= options["context"]:
            options["window"] = None
        if scaling.short_factors != scaling.long_factors:  # a model of ours has one or the other
            options["context"] = min(options["context"], scaling.original_context)
        return options | {"rope_scaling": scaling}

    def keys(self, config: DecoderConfig) -> Json:
        size, turned, base, scaling = config.rotation
        rope = {"rope_theta": base, "partial_rotary_factor": turned / size}
        tables = {"rope_scaling": None, "rope_parameters": {"rope_type": "default", **rope}}
        keys = super().keys(config) | rope | tables | {"sliding_window": config.window}
        if scaling is None or scaling.kind != "longrope":
            return keys
        longest = max(round(scaling.original_context * scaling.factor), config.context)
        table: Json = {"type": "longrope", "short_factor": scaling.short_factors}
        table["long_factor"] = scaling.long_factors
        if _long_rope(table | {_ORIGINAL: scaling.original_context}, longest) != scaling:
            # Only then, as transformers 4 refuses these two.
            table |= {"factor": scaling.factor, "attention_factor": scaling.attention_factor}
        del keys["rope_parameters"]
        return keys | {
            "rope_scaling": table,
            _ORIGINAL: scaling.original_context,
            "max_position_embeddings": longest,
        }


class Gemma3(Family):
    """Its decoder, by itself or as the text part of a model that also sees."""

    model_type, architecture = "gemma3_text", "Gemma3ForCausalLM"
    wholes = ("gemma3",)
    skipped: ClassVar[tuple[str, ...]] = ("vision_tower.", "multi_modal_projector.")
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
    # With "vision", only an image's tokens do.
    refused: ClassVar[dict[str, tuple[str, tuple[object, ...]]]] = {
        "use_bidirectional_attention": ("attention that looks both ways", (False, "vision"))
    }
    overflows_float16 = True
    gain_offset = 1.0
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
        keys = super().keys(config) | window_keys(config)
        local = config.window_rope_base or config.rope_base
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


class Gpt2(Family):
    """Layer norms, learned positions, biases everywhere, and a GELU with no gate."""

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
    stores_outputs_first = False
    block = "transformer.h.{}"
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
            **{ours: keys[theirs] for ours, theirs in _GPT2_SIZES.items()},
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
            **{theirs: getattr(config, ours) for ours, theirs in _GPT2_SIZES.items()},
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
        if stored.startswith(("transformer.", "lm_head.")):
            return stored
        return f"transformer.{stored}"


def _long_rope(table: Json, longest: int) -> RopeScaling:
    original = checks.whole(_ORIGINAL, table[_ORIGINAL], least=2)
    factor = typed(table, "factor", float, longest / original)
    usual = math.sqrt(1 + math.log(max(factor, 1), original))
    return RopeScaling(
        kind="longrope",
        factor=factor,
        original_context=original,
        attention_factor=table.get("attention_factor", usual),
        short_factors=table["short_factor"],
        long_factors=table["long_factor"],
    )


def _switched_windows(keys: Json, usually_full: list[int]) -> Json:
    """For a family whose `sliding_window` counts only with `use_sliding_window`."""
    if keys.get("use_sliding_window"):
        return windows(keys, keys.get("sliding_window"), usually_full)
    return windows(keys, None, usually_full)
