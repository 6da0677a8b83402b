"""A small model of each family, as transformers would have saved it, with large weights that follow from their names.

`recorded.json` has what transformers makes of each: its tensors' shapes, and some logits.
`python -m tests.peers.test_families` writes it.
"""

import json
import math
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import gpudrop as gd
from tests.support import random_batch

RECORDED = Path(__file__).with_name("recorded.json")
BATCH = random_batch(0, 2, 19, 40)  # its rows are longer than every window
_SIZES = {
    "vocab_size": 40,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
_WINDOW = {"sliding_window": 5, "use_sliding_window": True}
_LLAMA_3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_GEMMA = {
    "sliding_window": 5,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 5,
    "rope_theta": 300.0,
    "rope_local_base_freq": 20.0,
    "rope_scaling": {"rope_type": "linear", "factor": 3.0},
}
_GRANITE = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.2,
    "logits_scaling": 2,
    "rms_norm_eps": 0.05,
}
_KEYS = {
    "llama": {"rope_theta": 50.0, "rope_scaling": {"rope_type": "llama3", **_LLAMA_3}},
    "llama biased linear": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"type": "linear", "factor": 4.0},
    },
    "llama yarn": {
        "rope_theta": 30.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 2.0,
            "original_max_position_embeddings": 32,
            "beta_fast": 3,
        },
    },
    "mistral": {"sliding_window": 5},
    "qwen2": _WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"attention_bias": True, "rms_norm_eps": 0.01, "sliding_window": 5},
    "smollm3": _WINDOW | {"no_rope_layers": [1, 0], "rope_theta": 40.0},
    "phi3": {"sliding_window": 5, "partial_rotary_factor": 0.75, "rope_theta": 40.0},
    "phi3 longrope": {
        "partial_rotary_factor": 0.75,
        "rope_theta": 40.0,
        "head_dim": 8,
        "hidden_size": 32,
        "sliding_window": 128,
        "max_position_embeddings": 128,
        "original_max_position_embeddings": 32,
        "rope_scaling": {"type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [3, 5, 9]},
    },
    "granite": _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": _GRANITE
    | {
        "shared_intermediate_size": 28,
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "mamba_n_heads": 2,
        "tie_word_embeddings": True,
    },
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 30.0,
            "factor": 8.0,
            "original_max_position_embeddings": 8,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.4,
        }
    },
    "gemma3_text": _GEMMA | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    # Layers 3 and 4 borrow from layer 1, and layer 5 from layer 2.
    "gemma4_text": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "sliding_window": 5,
        "global_head_dim": 16,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 6,
        "vocab_size_per_layer_input": 40,
        "final_logit_softcapping": 4.0,
        "rms_norm_eps": 0.01,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 300.0,
                "partial_rotary_factor": 0.25,
            },
        },
    },
    "qwen3_5_text": {
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 40.0, "partial_rotary_factor": 0.75},
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
    },
    "lfm2": {"full_attn_idxs": [1], "block_ff_dim": 29, "block_multiple_of": 4, "rope_theta": 40.0},
    "lfm3": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "conv", "full_attention"],
        "sliding_window": 5,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 30.0, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 8.0},
        },
    },
}
CONFIGS = {name: {"model_type": name.split()[0], **_SIZES, **keys} for name, keys in _KEYS.items()}
CONFIGS["gpt2"] = {
    "model_type": "gpt2",
    "vocab_size": 40,
    "n_embd": 24,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 32,
}
CONFIGS["gpt2"] |= {"bos_token_id": None, "eos_token_id": None}
DISTINCT = [
    name for name in CONFIGS if name not in ("llama", "llama yarn", "phi3 longrope", "granite")
]  # in their kernels


def recorded(family):
    return json.loads(RECORDED.read_text())[family]


def tensors(shapes):
    def values(name, shape):
        noise = gd.Generator(zlib.crc32(name.encode())).uniform(math.prod(shape)).reshape(shape) - 0.5
        if name.endswith("A_log"):  # slow decays, or a state would be forgotten before it showed a fault
            noise = 3 * noise - 3
        return (noise + (len(shape) == 1 and name.endswith(("weight", "scalar")))).astype(np.float32)

    return {name: values(name, shape) for name, shape in shapes.items()}


def write_family(folder, family, shapes=None, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | keys))
    values = tensors(shapes or recorded(family)["shapes"])
    if (
        family == "qwen3_5_text"
    ):  # which adds 1 to these. With gains of 2, transformers' own rounding is 1e-4.
        values |= {name: values[name] - 1 for name in values if "norm" in name and "linear_attn" not in name}
    save_file(values, folder / "model.safetensors", {"format": "pt"})
    return folder
