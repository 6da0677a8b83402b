"""What a family of transformers' models says of itself. The defaults here are what most of them share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec

from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.keys import typed, unimplemented
from gpudrop.formats.hugging_face.layout import Naming
from gpudrop.formats.hugging_face.rope import read_rope, rope_keys
from gpudrop.model.config import DecoderConfig

_SIZES = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "ffn_width": "intermediate_size",
    "context": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
_WINDOWED, _FULL = "sliding_attention", "full_attention"


class Family(Naming):
    model_type: ClassVar[str]
    architecture: ClassVar[str]
    defaults: ClassVar[Json] = {}  # of the keys that a `config.json` may leave out
    # For each key that we cannot follow, what it would ask of us, and the values that ask nothing.
    refused: ClassVar[Mapping[str, tuple[str, tuple[object, ...]]]] = {}
    overflows_float16: ClassVar[bool] = False

    block = "model.layers.{}"
    names: ClassVar[Mapping[str, str]] = {
        "embedding": "model.embed_tokens",
        "attention_gain": "input_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "query_gain": "self_attn.q_norm",
        "key_gain": "self_attn.k_norm",
        "output": "self_attn.o_proj",
        "ffn_gain": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
        "final_gain": "model.norm",
        "head": "lm_head",
    }

    def options(self, keys: Json) -> Json:
        """The fields of a `DecoderConfig`, from the keys of a `config.json` that are not null."""
        return {
            **{ours: keys[theirs] for ours, theirs in _SIZES.items()},
            "kv_heads": keys.get("num_key_value_heads", keys["num_attention_heads"]),
            "head_size": keys.get("head_dim"),
            "tied": keys.get("tie_word_embeddings", False),
            "activation": activation(keys, "hidden_act", "silu"),
            **read_rope(keys),
        }

    def keys(self, config: DecoderConfig) -> Json:
        """The reverse. It may drop what the family cannot hold, as an export reads the keys back to see."""
        return {
            **{theirs: getattr(config, ours) for ours, theirs in _SIZES.items()},
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.head_layout.size,
            "tie_word_embeddings": config.tied,
            "hidden_act": activation_name(config),
            **rope_keys(config),
        }

    def usual_name(self, stored: str) -> str | None:
        return None if stored.endswith("rotary_emb.inv_freq") else stored


def activation(keys: Json, key: str, default: str) -> str:
    if (name := str(keys.get(key, default))) not in _ACTIVATIONS:
        raise unimplemented("an activation other than SiLU and the tanh form of GELU", key, name)
    return _ACTIVATIONS[name]


def activation_name(config: DecoderConfig) -> str:
    return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation)


def windows(keys: Json, window: Any, usually_full: list[int]) -> Json:
    """The options for a window on all layers but some, unless `layer_types` says which."""
    if "layer_types" not in keys:
        return {"window": window, "full_layers": usually_full}
    kinds = typed(keys, "layer_types", list[str])
    if len(kinds) != keys["num_hidden_layers"] or {*kinds} - {_FULL, *[_WINDOWED] * (window is not None)}:
        raise InputError(f"its layer_types must be {_FULL!r}, or with a window {_WINDOWED!r}, for each layer")
    return {"window": window, "full_layers": [index for index, kind in enumerate(kinds) if kind == _FULL]}


def window_keys(config: DecoderConfig) -> Json:
    kinds = [_WINDOWED if config.of_layer(index).window else _FULL for index in range(config.layers)]
    return {"sliding_window": config.window, "layer_types": kinds}


def every_nth_layer(keys: Json, key: str) -> list[int]:
    period = typed(keys, key, Annotated[int, msgspec.Meta(gt=0)])
    return [*range(period - 1, keys["num_hidden_layers"], period)]
