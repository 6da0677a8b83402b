"""Published models' shapes, as the keywords of a plan. No weights are needed."""

from dataclasses import replace

from gpudrop.backend.dry import DryBackend
from gpudrop.base.checks import as_level
from gpudrop.memory.budget import DESIGN_CARD
from gpudrop.runs.resolve import Resolution
from gpudrop.training.spec import JobSpec


def _shape(layers, width, heads, kv_heads, ffn_width, vocab_size, **options):
    sizes = {"layers": layers, "width": width, "heads": heads, "kv_heads": kv_heads, "ffn_width": ffn_width}
    return {"model": "laptop", "shape": sizes | {"vocab_size": vocab_size} | options}


MODELS = {
    "SmolLM2-135M": _shape(30, 576, 9, 3, 1536, 49_152),
    "SmolLM2-360M": _shape(32, 960, 15, 5, 2560, 49_152),
    "Qwen3-0.6B": _shape(28, 1024, 16, 8, 3072, 151_936, head_size=128, qk_norm=True),
    "Llama-3.2-1B": _shape(16, 2048, 32, 8, 8192, 128_256),
    "SmolLM2-1.7B": _shape(24, 2048, 32, 32, 8192, 49_152),
    "Qwen3-1.7B": _shape(28, 2048, 16, 8, 6144, 151_936, qk_norm=True),
    "Llama-3.2-3B": _shape(28, 3072, 24, 8, 8192, 128_256),
    "Qwen3-4B": _shape(36, 2560, 32, 8, 9728, 151_936, head_size=128, qk_norm=True),
    "Llama-3.1-8B": _shape(32, 4096, 32, 8, 14_336, 128_256, tied=False),
    "Qwen3-14B": _shape(40, 5120, 40, 8, 17_408, 151_936, qk_norm=True, tied=False),
    "Qwen3-32B": _shape(64, 5120, 64, 8, 25_600, 151_936, head_size=128, qk_norm=True, tied=False),
    "Llama-3.1-70B": _shape(80, 8192, 64, 8, 28_672, 128_256, tied=False),
}


def _qwen35(layers, width, heads, kv_heads, ffn_width, value_heads, **options):
    options |= {"family": {"name": "qwen3_5", "value_heads": value_heads}, "head_size": 256, "rope_size": 64}
    return _shape(layers, width, heads, kv_heads, ffn_width, 248_320, rope_base=1e7, **options)


_LFM2_MIXERS = ["attention" if layer in (2, 5, 8, 10, 12, 14) else "convolution" for layer in range(16)]
HYBRIDS = {
    "Qwen3.5-0.8B": _qwen35(24, 1024, 8, 2, 3584, 16),
    "Qwen3.5-2B": _qwen35(24, 2048, 8, 2, 6144, 16),
    "Qwen3.5-4B": _qwen35(32, 2560, 16, 4, 9216, 32),
    "Qwen3.5-9B": _qwen35(32, 4096, 16, 4, 12_288, 32, tied=False),
    "LFM2-1.2B": _shape(16, 2048, 32, 8, 8192, 65_536, family="lfm2", mixers=_LFM2_MIXERS),
}


def spec_of(**flags: object) -> JobSpec:
    """The job that these keywords of a plan ask for on an 8 GB card, before any fitting."""
    resolution = Resolution(flags, foreseeing=True)
    spec = resolution.spec(resolution.origin.foreseen(), DryBackend(DESIGN_CARD))
    return replace(spec, recompute=as_level("recompute", flags.get("recompute", "none")))


def spelled_flags(flags: dict[str, object]) -> str:
    return " ".join(f"--{flag.replace('_', '-')} {value}" for flag, value in flags.items())
