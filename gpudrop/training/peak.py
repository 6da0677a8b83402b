"""How much of a card's peak arithmetic a run uses."""

from gpudrop.model.architecture import Architecture
from gpudrop.model.config import DecoderConfig
from gpudrop.model.layers import Head
from gpudrop.model.linear import Linear
from gpudrop.model.transformer import Attention

# TFLOP/s of dense 16-bit products with float32 accumulation, at the boost clock, by the driver's name for the card.
_PEAKS = {
    "NVIDIA GeForce RTX 3060": 25.5,
    "NVIDIA GeForce RTX 3070": 40.6,
    "NVIDIA GeForce RTX 3080": 59.5,
    "NVIDIA GeForce RTX 3090": 71.2,
    "NVIDIA GeForce RTX 3090 Ti": 80.0,
    "NVIDIA GeForce RTX 4060": 30.2,
    "NVIDIA GeForce RTX 4060 Ti": 44.1,
    "NVIDIA GeForce RTX 4070": 58.3,
    "NVIDIA GeForce RTX 4080": 97.5,
    "NVIDIA GeForce RTX 4090": 165.2,
    "NVIDIA GeForce RTX 5050": 26.3,
    "NVIDIA GeForce RTX 5060": 38.4,
    "NVIDIA GeForce RTX 5060 Ti": 47.4,
    "NVIDIA GeForce RTX 5070": 61.7,
    "NVIDIA GeForce RTX 5070 Ti": 87.9,
    "NVIDIA GeForce RTX 5080": 112.6,
    "NVIDIA GeForce RTX 5090": 209.5,
    "Tesla T4": 65.0,
    "NVIDIA L4": 121.0,
    "NVIDIA A100 80GB PCIe": 312.0,
    "NVIDIA A100-PCIE-40GB": 312.0,
    "NVIDIA A100-SXM4-40GB": 312.0,
    "NVIDIA A100-SXM4-80GB": 312.0,
    "NVIDIA H100 PCIe": 756.0,
    "NVIDIA H100 80GB HBM3": 989.0,
    "NVIDIA H200": 989.0,
    "NVIDIA H200 NVL": 835.0,
}


def flops_a_token(config: DecoderConfig, length: int) -> int:
    """Of the products, forward and backward, in rows of `length`: attention's causal half, and nothing done twice."""
    layers = Architecture(config).outline.layers
    matrices = [weight.shape for _, layer in layers if isinstance(layer, Linear) for weight in layer.weights]
    matrices += [layer.table.shape for _, layer in layers if isinstance(layer, Head)]
    attending = [layer.config for _, layer in layers if isinstance(layer, Attention)]
    attention = sum(own.heads * own.head_layout.size * length for own in attending)
    return 6 * (sum(rows * columns for rows, columns in matrices) + attention)


def peak_flops(card: str) -> float | None:
    if card not in _PEAKS:
        return None
    return _PEAKS[card] * 1e12


def peak_tokens_a_second(device: str, dtype: str | None, config: DecoderConfig, length: int) -> float | None:
    """`device` is a backend's description. None for an unknown card, and for the dtypes without tensor cores."""
    peak = peak_flops(device.partition(" (")[0])
    if peak is None or dtype not in ("bfloat16", "float16"):
        return None
    return peak / flops_a_token(config, length)
