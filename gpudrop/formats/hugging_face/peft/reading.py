"""One of PEFT's adapters as one of ours."""

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.formats.hugging_face.folder import ADAPTER_WEIGHTS, Folder
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.formats.hugging_face.peft.config import AdapterConfig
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
from gpudrop.formats.hugging_face.weights import opened
from gpudrop.model.lora import NEW_ROWS, A, Adapter, B
from gpudrop.model.tensors import Tensors

_Named = dict[str, HostArray]
_UNEVEN = "it has a rank_pattern or an alpha_pattern, and gpudrop implements one rank and one alpha for all"


def read_adapter(
    folder: Folder, config: AdapterConfig, layout: Layout
) -> tuple[Adapter, Tensors, str | None]:
    """With the `--quantize` that it was trained with, if it says.

    An adapter is small, so it is read whole. What it has for a part that sees is left out, as that part is.
    """
    file = opened(folder.weights_file(ADAPTER_WEIGHTS))
    usual = {layout.family.usual_name(name.removeprefix(PREFIX)): name for name in file}
    try:
        if (quantize := file.metadata.get(QUANTIZE)) is not None:
            checks.one_of(f"its {QUANTIZE}", quantize, ["nf4"])
        return *_converted({key: file[name] for key, name in usual.items() if key}, config, layout), quantize
    except InputError as error:
        raise InputError(f"cannot use {folder}: {error}") from None


def _converted(left: _Named, config: AdapterConfig, layout: Layout) -> tuple[Adapter, Tensors]:
    """Each tensor is taken out of `left` as it finds its place."""
    modules = linear_modules(layout)
    adapted = [module for module in modules if {module.name + LORA_A, module.name + LORA_B} <= left.keys()]
    _check_patterns(config, adapted)
    ours = _new_rows(left, config, layout)
    for module in adapted:
        ours |= _parts(module, left.pop(module.name + LORA_A), left.pop(module.name + LORA_B), config, layout)
    if left:
        raise InputError(f"its tensor {min(left)} is no adapter of a block's matrix")
    if not adapted:
        raise InputError("it adapts no matrix of the decoder")
    targets = briefly(_weights(adapted), _weights(modules))
    return Adapter(config.r, config.alpha, config.lora_dropout, targets, config.new_rows), Tensors.of(ours)


def _check_patterns(config: AdapterConfig, adapted: list[Module]) -> None:
    """Only those that we write ourselves leave every part with the same rank and scale."""
    given = config.rank_pattern or {}, config.alpha_pattern or {}
    ours = pattern(adapted, config.r), pattern(adapted, config.lora_alpha)
    if any(given) and (given != ours or config.use_rslora):
        raise InputError(_UNEVEN)


def _parts(module: Module, a: HostArray, b: HostArray, config: AdapterConfig, layout: Layout) -> _Named:
    rank = (config.rank_pattern or {}).get(leaf(module.name), config.r)
    if (a.shape, b.shape) != ((rank, module.inputs), (module.outputs, rank)):
        raise InputError(f"the adapter of {module.name} does not have rank {rank}, or is of another base")
    parts = {}
    for index, (name, rows) in enumerate(module.parts.items()):
        ranks = slice(None) if rank == config.r else slice(index * config.r, (index + 1) * config.r)
        if np.count_nonzero(b[rows, ranks]) != np.count_nonzero(b[rows]):  # it was trained further as one
            raise InputError(_UNEVEN)
        parts[f"{name}.{A}"], parts[f"{name}.{B}"] = a[ranks].T, layout.in_our_order(name, b[rows, ranks].T)
    return parts


def _new_rows(left: _Named, config: AdapterConfig, layout: Layout) -> _Named:
    if config.new_rows is None:
        return {}
    rows = {}
    for name, module in table_modules(layout).items():
        values = left.pop(module + TOKENS, None)
        if name not in layout.shapes:  # a tied head has the embedding's
            continue
        if values is None:
            raise InputError(
                f"its trainable_token_indices leave the {name} out, which gpudrop does not implement"
            )
        rows[f"{name}.{NEW_ROWS}"] = values
    return rows


def _weights(modules: list[Module]) -> list[str]:
    return [name for module in modules for name in module.parts]
