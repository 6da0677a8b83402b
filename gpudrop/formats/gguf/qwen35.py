"""Qwen3.5 as llama.cpp has it.

Our value heads that share a key head are neighbours, and there they lie `key_heads` apart. So all that has something
for each value head is reordered.
"""

from typing import ClassVar

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base.records import Json
from gpudrop.formats.gguf.architecture import Architecture
from gpudrop.formats.hugging_face.qwen35 import rope_sections
from gpudrop.model.config import DecoderConfig
from gpudrop.model.families.qwen35 import DELTA, Qwen35Settings
from gpudrop.model.sizes import ATTENTION

_ONE_A_HEAD = ("delta_beta", "delta_step", "delta_step_bias", "delta_log_rate")
# The axis of each of our weights that ends with the value heads.
_AXES = {"delta_qkv": -1, "delta_gate": -1, "delta_taps": 0, "delta_output": 0} | dict.fromkeys(
    _ONE_A_HEAD, -1
)


class Qwen35(Architecture):
    name, settings = "qwen35", Qwen35Settings
    follows, scalings = ("head_size", "rope_size"), ()
    by_head, unsuffixed = ("query", "attention_gate"), ("delta_step_bias", "delta_log_rate")
    names: ClassVar = {
        **Architecture.names,
        "attention_gate": "attn_q",
        "ffn_gain": "post_attention_norm",
        "delta_qkv": "attn_qkv",
        "delta_taps": "ssm_conv1d",
        "delta_beta": "ssm_beta",
        "delta_step": "ssm_alpha",
        "delta_step_bias": "ssm_dt.bias",
        "delta_log_rate": "ssm_a",
        "delta_gate": "attn_gate",
        "delta_norm": "ssm_norm",
        "delta_output": "ssm_out",
    }

    def imposed(self, config: DecoderConfig) -> Json:
        period, own = _period(config), _settings(config)
        return {
            "qk_norm": True,
            "mixers": tuple(DELTA if (index + 1) % period else ATTENTION for index in range(config.layers)),
            "family": Qwen35Settings(own.key_heads, own.value_heads, own.key_size, own.key_size, own.taps),
        }

    def keys(self, config: DecoderConfig) -> Json:
        own = _settings(config)
        return super().keys(config) | {
            "rope.dimension_sections": [*rope_sections(config), 0],
            "full_attention_interval": _period(config),
            "ssm.conv_kernel": own.taps,
            "ssm.state_size": own.key_size,
            "ssm.group_count": own.key_heads,
            "ssm.time_step_rank": own.value_heads,
            "ssm.inner_size": own.value_heads * own.value_size,
        }

    def stored(self, role: str, values: HostArray, config: DecoderConfig) -> HostArray:
        if role == "delta_log_rate":
            values = -np.exp(values)
        return _reordered(role, values, _settings(config), _settings(config).key_heads)

    def restored(self, role: str, values: HostArray, config: DecoderConfig) -> HostArray:
        own = _settings(config)
        if role == "delta_log_rate":
            values = np.log(-values)
        return _reordered(role, values, own, own.value_heads // own.key_heads)


def _settings(config: DecoderConfig) -> Qwen35Settings:
    assert isinstance(config.family, Qwen35Settings)
    return config.family


def _period(config: DecoderConfig) -> int:
    """The last of every so many layers attends."""
    return [*(config.mixers or ()), ATTENTION].index(ATTENTION) + 1


def _reordered(role: str, values: HostArray, own: Qwen35Settings, groups: int) -> HostArray:
    """The value heads lie in so many `groups`, and are dealt out: the first of each, then the second of each."""
    if role not in _AXES:
        return values
    size = 1 if role in _ONE_A_HEAD else own.value_size
    order = np.arange(values.shape[_AXES[role]])
    heads = order[-own.value_heads * size :]
    heads[:] = heads.reshape(groups, -1, size).swapaxes(0, 1).flatten()
    return values.take(order, _AXES[role])
