"""`config.json`: which family a model is of, and which family can hold a model of ours."""

import dataclasses
from typing import Any, NamedTuple

from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.families import Gemma3, Gpt2, Llama, Mistral, Phi3, Qwen2, Qwen3, SmolLm3
from gpudrop.formats.hugging_face.family import TEXT_PART, Family, typed, unimplemented
from gpudrop.formats.hugging_face.folder import CONFIG, WEIGHTS, Folder
from gpudrop.formats.hugging_face.gemma4 import Gemma4
from gpudrop.formats.hugging_face.granite import Granite, Granite4
from gpudrop.formats.hugging_face.lfm import Lfm2, Lfm3
from gpudrop.formats.hugging_face.ministral3 import Ministral3
from gpudrop.formats.hugging_face.qwen35 import Qwen35
from gpudrop.formats.hugging_face.weights import FourBits, opened, read_four_bits
from gpudrop.model.config import DecoderConfig

_MOST_LAYERS = 1024
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
# The keys that name a dropout, with the setting that is its equal.
_DROPOUTS = {
    "resid_pdrop": "dropout",
    "attn_pdrop": "attention_dropout",
    "attention_dropout": "attention_dropout",
    "embd_pdrop": "embedding_dropout",
}
# As a family's `refused`, for keys that transformers follows in any model.
_REFUSED = {"is_causal": ("attention that looks both ways", (True,))}
_TIED = "tie_word_embeddings"
_OF_THE_WHOLE = {_TIED, "quantization_config"}  # all else is that part's own

# By their `model_type`. An export takes the first that can hold its model.
FAMILIES: dict[str, Family] = {
    family.model_type: family()
    for family in (
        *(Llama, Mistral, Qwen2, Qwen3, SmolLm3, Phi3, Gemma3, Gpt2, Qwen35, Lfm2, Lfm3),
        *(Granite, Granite4, Ministral3, Gemma4),
    )
}


class Described(NamedTuple):
    family: Family
    config: DecoderConfig
    within: str
    four_bits: FourBits | None
    dropouts: dict[str, float]


def read_config(folder: Folder) -> Described:
    if not folder.has(CONFIG):
        raise InputError(f"{folder} holds no model: there is no {CONFIG} in it")
    stored = folder.read(CONFIG, dict[str, Any])
    try:
        model_type, within = str(stored["model_type"]), ""
        text = typed(stored, "text_config", Json | None, {}) or stored
        _refuse_experts(model_type, text)
        holders = [name for name, family in FAMILIES.items() if model_type in family.wholes]
        if holders:
            shared = {key: stored[key] for key in _OF_THE_WHOLE if key in stored}
            # transformers 5 saves any mistral3 as tied, and then does not tie one that has a head of its own.
            if model_type == "mistral3" and text.get(_TIED) is False and not _lacks_head(folder):
                shared.pop(_TIED, None)
            stored, within = typed(stored, "text_config", Json) | shared, TEXT_PART
            model_type = str(stored.get("model_type") or holders[0])
        if model_type not in FAMILIES:
            raise InputError(
                f"its model_type is {model_type!r}, and gpudrop implements only {', '.join(FAMILIES)}"
            )
        family = FAMILIES[model_type]
        four_bits = read_four_bits(stored)
        return Described(family, _config(family, stored), within, four_bits, _dropouts(stored))
    except KeyError as error:
        raise InputError(f"cannot use {folder}: its {CONFIG} has no {error}") from None
    except (InputError, OverflowError) as error:
        raise InputError(f"cannot use {folder}: {error}") from None


def family_for(config: DecoderConfig, preferred: str | None = None) -> Family:
    """A family can hold a model if what it reads from its own keys is that model."""
    families = [family for family in FAMILIES.values() if family.suits(config)]
    families.sort(key=lambda family: family.model_type != preferred)
    nearest = min(families, key=lambda family: len(_lost(family, config)))
    lost = _lost(nearest, config)
    if lost:
        options = ", ".join(f"{name} = {getattr(config, name)!r}" for name in lost)
        raise InputError(
            f"no family of transformers' can hold this model: the nearest, {nearest.model_type}, cannot have {options}"
        )
    return nearest


def config_json(family: Family, config: DecoderConfig, dtype: str) -> Json:
    """The dtype is written twice, as transformers 4 ignores the key of 5."""
    named = {"architectures": [family.architecture], "model_type": family.model_type}
    return named | family.keys(config) | {"torch_dtype": dtype, "dtype": dtype}


def _lacks_head(folder: Folder) -> bool:
    """As far as can be seen with no weights fetched."""
    if folder.repository is not None or not folder.has(WEIGHTS):
        return False
    return not any(name.endswith("lm_head.weight") for name in opened(folder.path / WEIGHTS))


def _refuse_experts(model_type: str, keys: Json) -> None:
    for key in _EXPERTS:
        if keys.get(key) and keys.get("enable_moe_block", True):
            raise InputError(
                f"it is a mixture of experts ({model_type!r}, whose {key} is {keys[key]!r}), "
                "and gpudrop implements only dense models"
            )


def _dropouts(stored: Json) -> dict[str, float]:
    named = {setting: stored[key] for key, setting in _DROPOUTS.items() if key in stored}
    return {setting: p for setting, p in named.items() if isinstance(p, float) and 0 < p < 1}


def _lost(family: Family, config: DecoderConfig) -> list[str]:
    held = _config(family, family.keys(config))
    names = (field.name for field in dataclasses.fields(config) if field.name != "context")
    return [name for name in names if getattr(held, name) != getattr(config, name)]


def _config(family: Family, stored: Json) -> DecoderConfig:
    keys = {key: value for key, value in (family.defaults | stored).items() if value is not None}
    for key, (feature, harmless) in {**_REFUSED, **family.refused}.items():
        if key in keys and keys[key] not in harmless:
            raise unimplemented(feature, key, keys[key])
    for key in keys.keys() & {"num_hidden_layers", "n_layer"}:  # first, as a family may list its layers
        layers = typed(keys, key, int)
        if layers > _MOST_LAYERS:
            raise InputError(f"it has {layers:,} layers, and the most is {_MOST_LAYERS:,}")
    return DecoderConfig(**family.options(keys))
