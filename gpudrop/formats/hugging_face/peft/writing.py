"""One of our adapters as one of PEFT's."""

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.folder import is_hub_id
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.formats.hugging_face.peft.modules import (
    LORA_A,
    LORA_B,
    PREFIX,
    QUANTIZE,
    TOKENS,
    Module,
    briefly,
    leaf,
    linear_modules,
    pattern,
    table_modules,
)
from gpudrop.model.lora import NEW_ROWS, A, Adapter, B
from gpudrop.model.tensors import Tensors


def adapter_config_json(adapter: Adapter, own: Tensors, layout: Layout, base: str) -> Json:
    name, _, revision = base.partition("@") if is_hub_id(base) else (base, "", "")
    adapted, new_tokens = _adapted(own, layout), [*range(*adapter.new_rows)] if adapter.new_rows else []
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision or None,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": _targets([module.name for module in adapted], layout),
        "rank_pattern": pattern(adapted, adapter.rank),
        "alpha_pattern": pattern(adapted, adapter.alpha),
        "fan_in_fan_out": not layout.family.stores_outputs_first,
        "trainable_token_indices": {leaf(module): new_tokens for module in _new_rows(own, layout)} or None,
    }


def adapter_tensors(adapter: Adapter, own: Tensors, layout: Layout) -> Tensors:
    tensors = {module + TOKENS: rows for module, rows in _new_rows(own, layout).items()}
    for module in _adapted(own, layout):
        tensors[module.name + LORA_A], tensors[module.name + LORA_B] = _joined(
            module, adapter.rank, own, layout
        )
    return Tensors.of({PREFIX + layout.in_whole(name): values for name, values in tensors.items()})


def adapter_notes(*, quantized: bool) -> dict[str, str]:
    """What PEFT has no place for: that the base was `quantized` in training."""
    return {QUANTIZE: "nf4"} if quantized else {}


def _adapted(own: Tensors, layout: Layout) -> list[Module]:
    return [module for module in linear_modules(layout) if any(f"{name}.{A}" in own for name in module.parts)]


def _new_rows(own: Tensors, layout: Layout) -> dict[str, HostArray]:
    tables = {module: f"{name}.{NEW_ROWS}" for name, module in table_modules(layout).items()}
    return {module: own[name] for module, name in tables.items() if name in own}


def _targets(names: list[str], layout: Layout) -> list[str]:
    if layout.within:  # the part that sees has a `q_proj` too
        return [*map(layout.in_whole, names)]
    return [*briefly(names, (module.name for module in linear_modules(layout)))]


def _joined(module: Module, rank: int, own: Tensors, layout: Layout) -> tuple[HostArray, HostArray]:
    """One `a` and one `b` for all the parts, with zeros for a part that has no adapter."""
    total = len(module.parts) * rank
    a, b = np.zeros((total, module.inputs)), np.zeros((module.outputs, total))
    for index, (name, rows) in enumerate(module.parts.items()):
        if f"{name}.{A}" in own:
            ranks = slice(index * rank, (index + 1) * rank)
            a[ranks], b[rows, ranks] = own[f"{name}.{A}"].T, layout.in_their_order(name, own[f"{name}.{B}"]).T
    return a, b
