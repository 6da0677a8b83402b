"""A decoder's config as GGUF's keys."""

import gguf
import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.formats.gguf.architectures import window_period
from gpudrop.model.config import DecoderConfig


def add_config(writer: gguf.GGUFWriter, config: DecoderConfig) -> None:
    writer.add_block_count(config.layers)
    writer.add_context_length(config.learned_positions or config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_layout.size)
    writer.add_value_length(config.head_layout.size)
    (writer.add_layer_norm_rms_eps if config.norm == "rms" else writer.add_layer_norm_eps)(config.norm_eps)
    if config.learned_positions is None:
        writer.add_rope_freq_base(config.rope_base)
        writer.add_rope_dimension_count(config.rotation.turned)
    if (scaling := config.rope_scaling) and scaling.kind != "llama3":
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.kind))
        writer.add_rope_scaling_factor(scaling.factor)
        if scaling.kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(scaling.original_context)
    if config.window is not None:
        writer.add_sliding_window(config.window)
        writer.add_uint32(f"{writer.arch}.attention.sliding_window_pattern", window_period(config))
        writer.add_float32(f"{writer.arch}.rope.freq_base_swa", config.window_rope_base or config.rope_base)
    if config.logit_cap is not None:
        writer.add_final_logit_softcapping(config.logit_cap)


def config_tensors(config: DecoderConfig) -> dict[str, HostArray]:
    """Llama 3's scaling is no key, but a tensor of what each pair's speed is divided by."""
    if config.rope_scaling is None or config.rope_scaling.kind != "llama3":
        return {}
    slowing = config.rope_scaling.slowing(config.rotation.plain_speeds, config.rope_base)
    return {"rope_freqs.weight": 1 / np.asarray(slowing)}
