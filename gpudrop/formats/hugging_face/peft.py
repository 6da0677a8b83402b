"""A LoRA adapter as PEFT stores it.

PEFT gives a fused matrix one adapter, where we give one to each of its parts. So ours go out as one of several times
the rank, whose `b` is block-diagonal, and one of PEFT's own comes in with a copy of its `a` for each part.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Folder, is_hub_id
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.formats.hugging_face.weights import opened
from gpudrop.model.lora import MOST_RANK, NEW_ROWS, A, Adapter, B
from gpudrop.model.tensors import Tensors

_CHOICES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "orthogonal", "eva"),  # the others rewrite the base
}
# These do not change the result, or the tensors in the file show what they did.
_HARMLESS = {
    *("auto_mapping", "inference_mode", "megatron_core", "peft_version", "qalora_group_size", "task_type"),
    *("runtime_config", "eva_config", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}


class AdapterConfig(msgspec.Struct):
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    def __post_init__(self) -> None:
        if not self.base_model_name_or_path:
            raise InputError("it names no base; give one as its base_model_name_or_path")
        checks.whole("r", self.r, most=MOST_RANK)
        checks.real("lora_alpha", self.lora_alpha, above=0)
        checks.real("lora_dropout", self.lora_dropout, least=0, below=1)

    @property
    def base(self) -> str:
        """A folder has no revisions."""
        name = str(self.base_model_name_or_path)
        return f"{name}@{self.revision}" if self.revision and is_hub_id(name) else name

    @property
    def alpha(self) -> float:
        """Ours, which is always divided by the rank. rsLoRA divides by its root."""
        return self.lora_alpha * (math.sqrt(self.r) if self.use_rslora else 1)

    @property
    def new_rows(self) -> tuple[int, int] | None:
        given = self.trainable_token_indices or []
        ids, *others = given.values() if isinstance(given, dict) else [given]
        if any(other != ids for other in others) or (ids and ids != [*range(ids[0], ids[0] + len(ids))]):
            raise InputError(
                "its trainable_token_indices are not one run of ids, which is all that gpudrop implements"
            )
        return (ids[0], ids[-1] + 1) if ids else None


def read_adapter_config(folder: Folder) -> AdapterConfig:
    for key, value in folder.read(ADAPTER_CONFIG, dict[str, Any]).items():
        if not _is_implemented(key, value):
            raise InputError(f"cannot use {folder}: its {key} is {value!r}, which gpudrop does not implement")
    return folder.read(ADAPTER_CONFIG, AdapterConfig)


def _is_implemented(key: str, value: object) -> bool:
    """PEFT writes every option that it has, so one that we do not know passes while it is off."""
    if key in _CHOICES:
        return value in _CHOICES[key]
    return key in _HARMLESS or key in AdapterConfig.__struct_fields__ or not value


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
        "trainable_token_indices": {leaf(module): new_tokens for module in _trained_rows(own, layout)}
        or None,
    }


def adapter_tensors(adapter: Adapter, own: Tensors, layout: Layout) -> Tensors:
    tensors = {module + TOKENS: rows for module, rows in _trained_rows(own, layout).items()}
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


def _trained_rows(own: Tensors, layout: Layout) -> dict[str, HostArray]:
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
