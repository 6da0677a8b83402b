"""RoPE's keys in a `config.json`. Those of transformers 4 and 5 are both read, and both written."""

import math

from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.keys import typed, unimplemented
from gpudrop.model.config import DecoderConfig

_ORIGINAL = "original_max_position_embeddings"
_SCALINGS = {
    "linear": {},
    "llama3": {
        "low_turns": "low_freq_factor",
        "high_turns": "high_freq_factor",
        "original_context": _ORIGINAL,
    },
    "yarn": {
        "low_turns": "beta_slow",
        "high_turns": "beta_fast",
        "original_context": _ORIGINAL,
        "attention_factor": "attention_factor",
        "whole_pairs": "truncate",
    },
}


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


def read_rope(keys: Json) -> Json:
    table = rope_table(keys)
    if table["partial_rotary_factor"] != 1:
        raise unimplemented("RoPE on part of a head", "partial_rotary_factor", table["partial_rotary_factor"])
    if (kind := str(table["rope_type"])) == "default":
        return {"rope_base": table["rope_theta"]}
    if kind not in _SCALINGS:
        raise unimplemented("a RoPE scaling other than linear, YaRN and Llama 3's", "rope_type", kind)
    if kind == "yarn":
        table = {
            "beta_slow": 1,
            "beta_fast": 32,
            "truncate": True,
            "attention_factor": _yarn_length(table),
        } | table
    scaling = {"kind": kind, "factor": table["factor"]} | {
        ours: table[theirs] for ours, theirs in _SCALINGS[kind].items()
    }
    return {"rope_base": table["rope_theta"], "rope_scaling": scaling}


def rope_keys(config: DecoderConfig) -> Json:
    scaling = config.rope_scaling and {
        "rope_type": config.rope_scaling.kind,
        "factor": config.rope_scaling.factor,
        **{
            theirs: getattr(config.rope_scaling, ours)
            for ours, theirs in _SCALINGS[config.rope_scaling.kind].items()
        },
    }
    return {
        "rope_theta": config.rope_base,
        "rope_scaling": scaling,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_base, **(scaling or {})},
    }


def _yarn_length(table: Json) -> float:
    """What queries and keys are multiplied by, unless the table says."""
    above, below = typed(table, "mscale", float, 0), typed(table, "mscale_all_dim", float, 0)
    growth = 0.1 * math.log(max(typed(table, "factor", float), 1))
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
