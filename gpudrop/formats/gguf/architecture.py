"""What an architecture of llama.cpp's says of itself: what it computes, and the keys and tensors that describe it.

llama.cpp ignores many keys without a word, so each says what it does with a model's options.
"""

import dataclasses
import math
from typing import ClassVar

import numpy as np

from gpudrop.autograd.rotation import RopeScaling
from gpudrop.backend.dtypes import HostArray
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.layout import Naming
from gpudrop.model.config import DecoderConfig
from gpudrop.model.sizes import REQUIRED

_OF_ALL = (*REQUIRED, "norm_eps", "rope_base", "tied", "family", "mixers")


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

    def suits_ollama(self, config: DecoderConfig) -> bool:
        """It computes some architectures with code of its own, which reads other keys or none."""
        return True

    def keys(self, config: DecoderConfig) -> Json:
        """By their names after the architecture's. A key's type in the file follows from its value's."""
        size = config.head_layout.size
        eps = "layer_norm_rms_epsilon" if config.norm == "rms" else "layer_norm_epsilon"
        keys: Json = {
            "block_count": config.layers,
            "context_length": config.learned_positions or config.context,
            "embedding_length": config.width,
            "feed_forward_length": config.ffn_width,
            "attention.head_count": config.heads,
            "attention.head_count_kv": config.kv_heads,
            "attention.key_length": size,
            "attention.value_length": size,
            f"attention.{eps}": config.norm_eps,
        }
        if config.learned_positions is None:
            keys |= {"rope.freq_base": config.rope_base, "rope.dimension_count": config.rotation.turned}
        scaling = config.rope_scaling
        if scaling and scaling.kind in ("linear", "yarn"):
            keys |= {"rope.scaling.type": scaling.kind, "rope.scaling.factor": scaling.factor}
            if scaling.kind == "yarn":
                keys["rope.scaling.original_context_length"] = scaling.original_context
        if config.logit_cap is not None:
            keys["final_logit_softcapping"] = config.logit_cap
        return keys

    def tensors(self, config: DecoderConfig) -> dict[str, HostArray]:
        """Those that are no weights. Llama 3's scaling is one, of what each pair's speed is divided by."""
        if config.rope_scaling is None or config.rope_scaling.kind != "llama3":
            return {}
        slowing = config.rope_scaling.slowing(config.rotation.plain_speeds, config.rope_base)
        return {"rope_freqs.weight": 1 / np.asarray(slowing)}


def _as_computed(scaling: RopeScaling) -> RopeScaling:
    """Of YaRN it takes only the factor and the original context. Only LongRoPE has any attention factor."""
    if scaling.kind == "longrope":
        return scaling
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
