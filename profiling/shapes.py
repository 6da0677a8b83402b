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


def spec_of(**flags: object) -> JobSpec:
    """The job that these keywords of a plan ask for on an 8 GB card, before any fitting."""
    resolution = Resolution(flags, foreseeing=True)
    spec = resolution.spec(resolution.origin.foreseen(), DryBackend(DESIGN_CARD))
    return replace(spec, recompute=as_level("recompute", flags.get("recompute", "none")))


def spelled_flags(flags: dict[str, object]) -> str:
    return " ".join(f"--{flag.replace('_', '-')} {value}" for flag, value in flags.items())
