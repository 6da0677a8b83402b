"""The decoders that llama.cpp computes, which of them is exactly a model of ours, and the keys that describe it.

It ignores many keys without a word, so each architecture here says what it does with a model's options.
"""

import dataclasses
import math
from typing import ClassVar

import gguf
import numpy as np

from gpudrop.autograd.rotation import RopeScaling
from gpudrop.backend.dtypes import HostArray
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.layout import Naming
from gpudrop.model.config import DecoderConfig
from gpudrop.model.sizes import REQUIRED

_OF_ALL = (*REQUIRED, "norm_eps", "rope_base", "tied")


class Architecture(Naming):
    name: ClassVar[str]
    follows: ClassVar[tuple[str, ...]] = ("head_size",)  # the options that it takes from a file
    scalings: ClassVar[tuple[str, ...]] = ("linear", "yarn")

    block = "blk.{}"
    names: ClassVar = {
        "embedding": "token_embd",
        "positions": "position_embd",
        "attention_gain": "attn_norm",
        "query": "attn_q",
        "key": "attn_k",
        "value": "attn_v",
        "query_gain": "attn_q_norm",
        "key_gain": "attn_k_norm",
        "output": "attn_output",
        "output_gain": "post_attention_norm",
        "ffn_gain": "ffn_norm",
        "gate": "ffn_gate",
        "up": "ffn_up",
        "down": "ffn_down",
        "down_gain": "post_ffw_norm",
        "final_gain": "output_norm",
        "head": "output",
    }

    def imposed(self, config: DecoderConfig) -> Json:
        """What it computes whatever the file says, where that is not our default."""
        return {}

    def lost(self, config: DecoderConfig) -> list[str]:
        """The options that it would compute otherwise."""
        computed = {field.name: field.default for field in dataclasses.fields(config)}
        computed |= {name: getattr(config, name) for name in (*_OF_ALL, *self.follows)}
        if config.rope_scaling and config.rope_scaling.kind in self.scalings:
            computed["rope_scaling"] = _as_computed(config.rope_scaling)
        computed |= self.imposed(config)
        return [name for name, value in computed.items() if not _same(value, getattr(config, name))]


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
    name, follows, scalings = "phi3", ("rope_size",), ()
    names: ClassVar = {
        **Architecture.names,
        **dict.fromkeys(("query", "key", "value"), "attn_qkv"),
        **dict.fromkeys(("gate", "up"), "ffn_up"),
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


ARCHITECTURES = [kind() for kind in (Llama, Qwen2, Qwen3, SmolLm3, Phi3, Gemma3, Gpt2)]


def architecture_for(config: DecoderConfig, family: str | None = None) -> Architecture:
    """That of the model's own `family` if it will do, and else the first that does."""
    nearest = min(ARCHITECTURES, key=lambda one: (len(one.lost(config)), one.name != family))
    lost = nearest.lost(config)
    if lost:
        options = ", ".join(f"{name} = {getattr(config, name)!r}" for name in lost)
        raise InputError(
            f"llama.cpp would compute another model: its nearest architecture, {nearest.name}, cannot have {options}"
        )
    return nearest


def add_config(writer: gguf.GGUFWriter, config: DecoderConfig) -> None:
    writer.add_block_count(config.layers)
    writer.add_context_length(config.learned_positions or config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_layout.size)
    writer.add_value_length(config.head_layout.size)
    if config.norm == "rms":
        writer.add_layer_norm_rms_eps(config.norm_eps)
    else:
        writer.add_layer_norm_eps(config.norm_eps)
    if config.learned_positions is None:
        writer.add_rope_freq_base(config.rope_base)
        writer.add_rope_dimension_count(config.rotation.turned)
    scaling = config.rope_scaling
    if scaling and scaling.kind != "llama3":
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.kind))
        writer.add_rope_scaling_factor(scaling.factor)
        if scaling.kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(scaling.original_context)
    if config.window is not None:
        writer.add_sliding_window(config.window)
        writer.add_uint32(f"{writer.arch}.attention.sliding_window_pattern", _window_period(config))
        writer.add_float32(f"{writer.arch}.rope.freq_base_swa", config.window_rope_base or config.rope_base)
    if config.logit_cap is not None:
        writer.add_final_logit_softcapping(config.logit_cap)


def config_tensors(config: DecoderConfig) -> dict[str, HostArray]:
    """Llama 3's scaling is no key, but a tensor of what each pair's speed is divided by."""
    if config.rope_scaling is None or config.rope_scaling.kind != "llama3":
        return {}
    slowing = config.rope_scaling.slowing(config.rotation.plain_speeds, config.rope_base)
    return {"rope_freqs.weight": 1 / np.asarray(slowing)}


def _window_period(config: DecoderConfig) -> int:
    """The last of every so many layers has no window. llama.cpp crashes unless some layer is such a one."""
    return min(config.full_layers, default=0) + 1


def _as_computed(scaling: RopeScaling) -> RopeScaling:
    """Of YaRN it takes only the factor and the original context. The other kinds have no attention factor."""
    if scaling.kind != "yarn":
        return dataclasses.replace(scaling, attention_factor=1.0)
    factor, context = scaling.factor, scaling.original_context
    usual = 1 + 0.1 * math.log(max(factor, 1))
    return RopeScaling(kind="yarn", factor=factor, original_context=context, attention_factor=usual)


def _same(computed: object, ours: object) -> bool:
    """A config may give YaRN's usual attention factor to a few places."""
    if isinstance(computed, RopeScaling) and isinstance(ours, RopeScaling):
        close = math.isclose(computed.attention_factor, ours.attention_factor, rel_tol=1e-5)
        return close and dataclasses.replace(computed, attention_factor=ours.attention_factor) == ours
    return computed == ours
