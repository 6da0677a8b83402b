"""LFM2 as llama.cpp has it."""

from typing import ClassVar

from gpudrop.base.records import Json
from gpudrop.formats.gguf.architecture import Architecture
from gpudrop.model.config import DecoderConfig
from gpudrop.model.families.lfm import Lfm2Settings
from gpudrop.model.sizes import ATTENTION


class Lfm2(Architecture):
    name, settings, follows, scalings = "lfm2", Lfm2Settings, (), ()
    names: ClassVar = {
        **Architecture.names,
        "convolution_input": "shortconv.in_proj",
        "convolution_taps": "shortconv.conv",
        "convolution_output": "shortconv.out_proj",
        "final_gain": "token_embd_norm",
    }

    def imposed(self, config: DecoderConfig) -> Json:
        return {"qk_norm": True}

    def keys(self, config: DecoderConfig) -> Json:
        """It knows a convolution by its having no key heads."""
        assert isinstance(config.family, Lfm2Settings)
        kv_heads = [config.kv_heads if mixer == ATTENTION else 0 for mixer in config.mixers or ()]
        return super().keys(config) | {
            "attention.head_count_kv": kv_heads,
            "shortconv.l_cache": config.family.taps,
        }
