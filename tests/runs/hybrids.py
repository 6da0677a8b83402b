"""The smallest models that have each kind of layer of Qwen3.5, LFM2 and Gemma 4, as changes to any shape."""

QWEN = {
    "family": {"name": "qwen3_5", "key_heads": 1, "value_heads": 2, "key_size": 8, "value_size": 8},
    "layers": 2,
    "mixers": ["delta", "attention"],
}
LFM = {"family": {"name": "lfm2"}, "layers": 2, "mixers": ["convolution", "attention"]}
GEMMA = {
    "family": {"name": "gemma4", "full_head_size": 8, "shared_layers": 1, "layer_width": 2},
    "layers": 3,
    "window": 4,
    "full_layers": [1, 2],
}
