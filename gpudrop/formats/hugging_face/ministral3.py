"""Ministral 3 as transformers has it, by itself or as the text part of a model that also sees."""

from typing import ClassVar

from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.families import Mistral
from gpudrop.formats.hugging_face.family import rope_table, typed
from gpudrop.model.config import DecoderConfig
from gpudrop.model.families.ministral3 import Ministral3Settings

_GROWTH = "llama_4_scaling_beta"


class Ministral3(Mistral):
    model_type, architecture, settings = "ministral3", "Ministral3ForCausalLM", Ministral3Settings
    defaults: ClassVar = {
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": 8,
        "head_dim": 128,
    }

    def options(self, keys: Json) -> Json:
        growth = typed(rope_table(keys), _GROWTH, float)
        return super().options(keys) | {"family": Ministral3Settings(query_growth=growth)}

    def keys(self, config: DecoderConfig) -> Json:
        assert isinstance(config.family, Ministral3Settings)
        keys = super().keys(config)
        del keys["rope_theta"], keys["rope_scaling"]  # which are for transformers 4
        keys["rope_parameters"][_GROWTH] = config.family.query_growth
        return keys
