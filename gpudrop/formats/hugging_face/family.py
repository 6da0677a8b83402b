"""What a family of transformers' models says of itself, and readers for the keys that several of them have.

The defaults here are what most families share. RoPE's keys of transformers 4 and 5 are both read, and both written.
"""

import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar

import msgspec

from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.layout import Naming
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
TEXT_PART = "model.language_model."  # where transformers has the decoder of a model that also sees

_ORIGINAL = "original_max_position_embeddings"
_CONTEXT = {"original_context": _ORIGINAL}
# For each kind of scaling, their keys by our fields.
_SCALINGS = {
    "linear": {},
    "proportional": {"share": "partial_rotary_factor"},
    "llama3": {"low_turns": "low_freq_factor", "high_turns": "high_freq_factor", **_CONTEXT},
    "yarn": {
        "low_turns": "beta_slow",
        "high_turns": "beta_fast",
        **_CONTEXT,
        "attention_factor": "attention_factor",
        "whole_pairs": "truncate",
    },
}


class Family(Naming):
    model_type: ClassVar[str]
    architecture: ClassVar[str]
    # The `model_type`s that hold this decoder under a `text_config`, among other parts, which are `skipped`.
    wholes: ClassVar[tuple[str, ...]] = ()
    skipped: ClassVar[tuple[str, ...]] = ()  # how the names of such tensors begin, after any "model."
    defaults: ClassVar[Json] = {}  # of the keys that a `config.json` may leave out
    # For each key that we cannot follow, what it would ask of us, and the values that ask nothing.
    refused: ClassVar[Mapping[str, tuple[str, tuple[object, ...]]]] = {}
    overflows_float16: ClassVar[bool] = False
    takes_any_width: ClassVar[bool] = False  # even one that is no multiple of the heads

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
            **_read_rope(keys),
        }

    def keys(self, config: DecoderConfig) -> Json:
        """The reverse. It may drop what the family cannot hold, as an export reads the keys back to see."""
        return {
            **{theirs: getattr(config, ours) for ours, theirs in _SIZES.items()},
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.head_layout.size,
            "tie_word_embeddings": config.tied,
            "hidden_act": next(name for name, ours in _ACTIVATIONS.items() if ours == config.activation),
            **_rope_keys(config),
        }

    def usual_name(self, stored: str) -> str | None:
        """As a decoder by itself has it. A whole has two spellings for its text part, an older and a newer."""
        if stored.endswith("rotary_emb.inv_freq") or stored.removeprefix("model.").startswith(self.skipped):
            return None
        if self.wholes:
            return stored.removeprefix("language_model.").replace(TEXT_PART, "model.", 1)
        return stored


def typed(keys: Json, key: str, kind: Any, default: object = None) -> Any:
    """A key's value, which must be of this type. With no `default` the key must be there."""
    if key not in keys and default is not None:
        return default
    try:
        return msgspec.convert(keys[key], kind)
    except msgspec.ValidationError as error:
        raise InputError(f"its {key} cannot be used: {error}") from None


def unimplemented(feature: str, key: str, value: object) -> InputError:
    return InputError(
        f"it has {feature} ({key} is {value!r}), which gpudrop does not implement for its model_type"
    )


def activation(keys: Json, key: str, default: str) -> str:
    name = str(keys.get(key, default))
    if name not in _ACTIVATIONS:
        raise unimplemented("an activation other than SiLU and the tanh form of GELU", key, name)
    return _ACTIVATIONS[name]


def windows(keys: Json, window: Any, usually_full: list[int]) -> Json:
    """The options for a window on all layers but some, unless `layer_types` says which."""
    if "layer_types" not in keys:
        return {"window": window, "full_layers": usually_full}
    kinds = typed(keys, "layer_types", list[str])
    unknown = set(kinds) - {_FULL, _WINDOWED}
    if len(kinds) != keys["num_hidden_layers"] or unknown or (window is None and _WINDOWED in kinds):
        raise InputError(f"its layer_types must be {_FULL!r}, or with a window {_WINDOWED!r}, for each layer")
    return {"window": window, "full_layers": [index for index, kind in enumerate(kinds) if kind == _FULL]}


def layer_types(keys: Json, known: Collection[str], usual: Mapping[int, str]) -> list[str]:
    """One for each layer. If the config lists none, those that have no `usual` one have the first that is `known`."""
    layers = range(keys["num_hidden_layers"])
    unlisted = [usual.get(index, next(iter(known))) for index in layers]
    kinds: list[str] = typed(keys, "layer_types", list[str], unlisted)
    if len(kinds) != len(layers) or set(kinds) - set(known):
        raise InputError(f"its layer_types must be one of {', '.join(map(repr, known))} for each layer")
    return kinds


def window_keys(config: DecoderConfig) -> Json:
    kinds = [_WINDOWED if config.of_layer(index).window else _FULL for index in range(config.layers)]
    return {"sliding_window": config.window, "layer_types": kinds}


def every_nth_layer(keys: Json, key: str) -> list[int]:
    period = typed(keys, key, Annotated[int, msgspec.Meta(gt=0)])
    return [*range(period - 1, keys["num_hidden_layers"], period)]


def rope_table(keys: Json) -> Json:
    """All of RoPE's keys in one table, under their newer names."""
    table = typed(keys, "rope_scaling" if keys.get("rope_scaling") else "rope_parameters", Json, {})
    return {
        "rope_theta": keys.get("rope_theta", 10_000),
        "rope_type": table.get("type", "default"),
        "partial_rotary_factor": keys.get("partial_rotary_factor", 1),
        _ORIGINAL: keys["max_position_embeddings"],
        **{name: value for name, value in table.items() if value is not None},
        **{name: keys[name] for name in keys.keys() & {_ORIGINAL}},
    }


def _read_rope(keys: Json) -> Json:
    table = rope_table(keys)
    kind = str(table["rope_type"])
    if table["partial_rotary_factor"] != 1 and kind != "proportional":
        raise unimplemented("RoPE on part of a head", "partial_rotary_factor", table["partial_rotary_factor"])
    if kind == "default":
        return {"rope_base": table["rope_theta"]}
    if kind not in _SCALINGS:
        raise unimplemented("a RoPE scaling other than linear, YaRN and Llama 3's", "rope_type", kind)
    if kind == "proportional":
        table = {"factor": 1} | table
    if kind == "yarn":
        usual = {"beta_slow": 1, "beta_fast": 32, "truncate": True, "attention_factor": _yarn_length(table)}
        table = usual | table
    scaling = {"kind": kind, "factor": table["factor"]}
    scaling |= {ours: table[theirs] for ours, theirs in _SCALINGS[kind].items()}
    return {"rope_base": table["rope_theta"], "rope_scaling": scaling}


def _rope_keys(config: DecoderConfig) -> Json:
    scaling, table = config.rope_scaling, {}
    if scaling and scaling.kind in _SCALINGS:
        table = {"rope_type": scaling.kind, "factor": scaling.factor}
        table |= {theirs: getattr(scaling, ours) for ours, theirs in _SCALINGS[scaling.kind].items()}
        if (scaling.kind, scaling.factor) == ("proportional", 1):  # or transformers would warn of it
            del table["factor"]
    parameters = {"rope_type": "default", "rope_theta": config.rope_base, **table}
    return {"rope_theta": config.rope_base, "rope_scaling": table or None, "rope_parameters": parameters}


def _yarn_length(table: Json) -> float:
    """What queries and keys are multiplied by, unless the table says."""
    above: float = typed(table, "mscale", float, 0)
    below: float = typed(table, "mscale_all_dim", float, 0)
    growth = 0.1 * math.log(max(typed(table, "factor", float), 1))
    if above and below:
        return (1 + above * growth) / (1 + below * growth)
    return 1 + growth
