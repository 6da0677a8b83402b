"""PEFT's names for the modules that it adapts, and for their tensors."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpudrop.formats.hugging_face.layout import Layout

PREFIX = "base_model.model."
LORA_A, LORA_B, TOKENS = ".lora_A.weight", ".lora_B.weight", ".token_adapter.trainable_tokens_delta"
QUANTIZE = "gpudrop.quantize"  # in the tensors' metadata, since PEFT warns of a key that it does not know in its config


class Module(NamedTuple):
    """A linear layer of transformers'. `parts` gives the outputs of each of our weights in it."""

    name: str
    inputs: int
    outputs: int
    parts: dict[str, slice]


def linear_modules(layout: Layout) -> list[Module]:
    modules = []
    for theirs, names in layout.matrices.items():
        parts, end = {}, 0
        for name in names:
            parts[name] = slice(end, end := end + layout.shapes[name][1])
        modules.append(Module(theirs.removesuffix(".weight"), layout.shapes[names[0]][0], end, parts))
    return modules


def table_modules(layout: Layout) -> dict[str, str]:
    """By our names. A tied head is among them, though it has no weight of its own."""
    return {name: layout.their_name(name).removesuffix(".weight") for name in ("embedding", "head")}


def pattern(modules: Iterable[Module], each: float) -> dict[str, float]:
    """The `rank_pattern` or `alpha_pattern` that gives so much to each part of the fused modules."""
    return {leaf(module.name): len(module.parts) * each for module in modules if len(module.parts) > 1}


def briefly(chosen: Collection[str], everywhere: Iterable[str]) -> tuple[str, ...]:
    """By the last parts of their names, if those choose no others."""
    leaves = tuple(dict.fromkeys(map(leaf, chosen)))
    return leaves if {name for name in everywhere if leaf(name) in leaves} == {*chosen} else tuple(chosen)


def leaf(name: str) -> str:
    return name.rpartition(".")[2]
