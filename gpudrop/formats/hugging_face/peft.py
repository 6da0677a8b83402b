"""A LoRA adapter as PEFT stores it.

PEFT gives a fused matrix one adapter, where we give one to each of its parts. So ours go out as one of several times
the rank, whose `b` is block-diagonal, and one of PEFT's own comes in with a copy of its `a` for each part.
"""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from gpudrop.backend.dtypes import FLOAT32, HostArray
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.data.tokenize.vocabulary import MOST_IDS
from gpudrop.formats.hugging_face.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Folder, is_hub_id
from gpudrop.formats.hugging_face.layout import Columns, Layout
from gpudrop.formats.hugging_face.weights import opened
from gpudrop.model.lora import MOST_RANK, NEW_ROWS, A, Adapter, B
from gpudrop.model.quantized import KINDS
from gpudrop.model.tensors import Tensors, grown

_CHOICES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "orthogonal", "eva"),  # the others rewrite the base
}
# These do not change the result, or the tensors in the file show what they did.
_HARMLESS = {
    *("auto_mapping", "inference_mode", "megatron_core", "peft_version", "qalora_group_size", "task_type"),
    *("runtime_config", "eva_config", "fan_in_fan_out", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}

_PREFIX = "base_model.model."
_LORA_A, _LORA_B, _TOKENS = ".lora_A.weight", ".lora_B.weight", ".token_adapter.trainable_tokens_delta"
# A table that it holds all of. Of several copies, the last counts.
_WHOLE = (".original_module.weight", ".token_adapter.base_layer.weight", ".weight", ".modules_to_save.weight")
# In the tensors' metadata, since PEFT warns of a key that it does not know in its config.
_QUANTIZE = "gpudrop.quantize"
LONG_ROPE = "gpudrop.long_rope"  # it learned with LongRoPE's long factors, which short texts then need too

_Named = dict[str, HostArray]
_UNEVEN = "it has a rank_pattern or an alpha_pattern, and gpudrop implements one rank and one alpha for all"


class AdapterConfig(msgspec.Struct):
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    def __post_init__(self) -> None:
        if not self.base_model_name_or_path:
            raise InputError("it names no base; give one as its base_model_name_or_path")
        checks.whole("r", self.r, most=MOST_RANK)
        checks.real("lora_alpha", self.lora_alpha, above=0)
        checks.real("lora_dropout", self.lora_dropout, least=0, below=1)

    @property
    def base(self) -> str:
        name = str(self.base_model_name_or_path)
        if self.revision and is_hub_id(name):  # a folder has no revisions
            return f"{name}@{self.revision}"
        return name

    @property
    def alpha(self) -> float:
        """Ours, which is always divided by the rank. rsLoRA divides by its root."""
        if self.use_rslora:
            return self.lora_alpha * math.sqrt(self.r)
        return self.lora_alpha

    def tokens_of(self, module: str, *, is_embedding: bool) -> list[int]:
        """Those whose rows of a table it trained. A plain list is the embedding's."""
        given = self.trainable_token_indices or {}
        if isinstance(given, dict):
            return next((ids for name, ids in given.items() if _leaf(name) == _leaf(module)), [])
        if is_embedding:
            return given
        return []


class Converted(NamedTuple):
    adapter: Adapter
    weights: Tensors
    vocab_size: int
    quantize: str | None = None  # the `--quantize` that it was trained with, if it says
    long_rope: bool = False


class _Change(NamedTuple):
    """What an adapter does to one table of its base: it has other `rows` for these `tokens`."""

    tokens: list[int]
    rows: HostArray


class PeftAdapter(NamedTuple):
    keys: Json  # of its config
    tensors: Tensors
    notes: dict[str, str]  # the tensors' metadata
    spared: list[str]  # the base's linear layers that we never quantize


class _Module(NamedTuple):
    """A linear layer of transformers'. `parts` gives the outputs of each of our weights in it."""

    name: str
    inputs: int
    outputs: int
    parts: dict[str, Columns]


def read_adapter_config(folder: Folder) -> AdapterConfig:
    for key, value in folder.read(ADAPTER_CONFIG, dict[str, Any]).items():
        if key in _CHOICES:
            is_implemented = value in _CHOICES[key]
        elif key.startswith("unsloth_"):  # its own notes, which PEFT passes over
            is_implemented = True
        else:  # PEFT writes every option that it has, so one that we do not know passes while it is off
            is_implemented = key in _HARMLESS or key in AdapterConfig.__struct_fields__ or not value
        if not is_implemented:
            raise InputError(f"cannot use {folder}: its {key} is {value!r}, which gpudrop does not implement")
    return folder.read(ADAPTER_CONFIG, AdapterConfig)


def read_adapter(
    folder: Folder, config: AdapterConfig, layout: Layout, base: Callable[[], Tensors]
) -> Converted:
    """The weights of its `base` are read at once only if it holds whole tables, to find the rows that differ.

    An adapter is small, so it is read whole. What it has for a part that sees is left out, as that part is.
    """
    file = opened(folder.weights_file(ADAPTER_WEIGHTS))
    usual = {layout.family.usual_name(name.removeprefix(_PREFIX)): name for name in file}
    quantize = file.metadata.get(_QUANTIZE)
    try:
        if quantize is not None:
            checks.one_of(f"its {_QUANTIZE}", quantize, KINDS)
        tensors = {
            key: file[name]
            for key, name in usual.items()
            if key and not layout.family.ignores(key, layout.config)
        }
        converted = _converted(tensors, config, layout, base)
        return converted._replace(quantize=quantize, long_rope=LONG_ROPE in file.metadata)
    except InputError as error:
        raise InputError(f"cannot use {folder}: {error}") from None


def _converted(left: _Named, config: AdapterConfig, layout: Layout, base: Callable[[], Tensors]) -> Converted:
    """Each tensor is taken out of `left` as it finds its place."""
    modules = _linear_modules(layout)
    adapted = [module for module in modules if {module.name + _LORA_A, module.name + _LORA_B} <= left.keys()]
    # Only the patterns that we write ourselves leave every part with the same rank and scale.
    patterns = config.rank_pattern or {}, config.alpha_pattern or {}
    even = _pattern(adapted, config.r), _pattern(adapted, config.lora_alpha)
    if any(patterns) and (patterns != even or config.use_rslora):
        raise InputError(_UNEVEN)
    changes, vocab_size = _changes(left, config, layout, base)
    ours: _Named = {}
    for module in adapted:
        ours |= _parts(
            module, left.pop(module.name + _LORA_A), left.pop(module.name + _LORA_B), config, layout
        )
    if left:
        raise InputError(f"its tensor {min(left)} is no adapter of a block's matrix")
    if not adapted:
        raise InputError("it adapts no matrix of the decoder")
    chosen = [name for module in adapted for name in module.parts]
    targets = _briefly(chosen, (name for module in modules for name in module.parts))
    adapter = Adapter(config.r, config.alpha, config.lora_dropout, targets)
    adapter = adapter.with_tokens(token for change in changes.values() for token in change.tokens)
    tokens, shapes = adapter.tokens, {name: values.shape for name, values in ours.items()}
    if tokens:
        shapes |= {f"{name}.{NEW_ROWS}": (len(tokens), layout.shapes[name][1]) for name in changes}

    def fetch(name: str) -> HostArray:
        if name in ours:
            return ours[name]
        table = name.removesuffix(f".{NEW_ROWS}")
        change = changes[table]
        if len(change.tokens) == len(tokens):
            return change.rows[np.argsort(change.tokens)]
        rows = grown(base()[table], (vocab_size,))[tokens]  # our tables train the same tokens
        rows[np.searchsorted(tokens, change.tokens)] = change.rows
        return rows

    return Converted(adapter, Tensors(shapes, fetch), vocab_size)


def _parts(module: _Module, a: HostArray, b: HostArray, config: AdapterConfig, layout: Layout) -> _Named:
    rank = (config.rank_pattern or {}).get(_leaf(module.name), config.r)
    if (a.shape, b.shape) != ((rank, module.inputs), (module.outputs, rank)):
        raise InputError(f"the adapter of {module.name} does not have rank {rank}, or is of another base")
    parts = {}
    for index, (name, rows) in enumerate(module.parts.items()):
        ranks = slice(None) if rank == config.r else slice(index * config.r, (index + 1) * config.r)
        if np.count_nonzero(b[rows, ranks]) != np.count_nonzero(b[rows]):  # it was trained further as one
            raise InputError(_UNEVEN)
        parts[f"{name}.{A}"] = a[ranks].T
        parts[f"{name}.{B}"] = layout.in_our_order(name, b[rows, ranks].T)
    return parts


def _changes(
    left: _Named, config: AdapterConfig, layout: Layout, base: Callable[[], Tensors]
) -> tuple[dict[str, _Change], int]:
    """For each of our tables, and then the size of the vocabulary."""
    whole, changes = _whole_tables(left, config, layout), {}
    vocab_size, width = layout.shapes["embedding"]
    if whole:
        vocab_size = len(next(iter(whole.values())))
    for name, module in _table_modules(layout).items():
        rows = left.pop(module + _TOKENS, np.empty((0, width), FLOAT32))
        if name not in layout.shapes:  # a tied head has the embedding's
            continue
        tokens = config.tokens_of(module, is_embedding=name == "embedding")
        if rows.shape != (len(tokens), width) or len({*tokens}) < len(tokens):
            raise InputError(f"its trainable_token_indices do not go with its rows of the {name}")
        beyond = sorted(token for token in tokens if not 0 <= token < vocab_size)
        if beyond and (whole or beyond[0] < 0 or beyond[-1] >= MOST_IDS):
            raise InputError(f"its trainable_token_indices have ids that the {name} cannot hold")
        if name in whole:
            whole[name][tokens] = rows
            tokens = _differing(whole[name], base()[name])
            rows = whole[name][tokens]
        changes[name] = _Change(tokens, rows)
    last = max((token for change in changes.values() for token in change.tokens), default=0)
    return changes, max(vocab_size, last + 1)


def _whole_tables(left: _Named, config: AdapterConfig, layout: Layout) -> _Named:
    """PEFT saves them after a resize, and as `modules_to_save`."""
    modules, whole = _table_modules(layout), {}
    saved = config.modules_to_save or []
    if not {*map(_leaf, saved)} <= {*map(_leaf, modules.values())}:
        raise InputError(
            f"its modules_to_save are {saved}, and gpudrop takes only the embedding and the head"
        )
    for name, module in modules.items():
        for ending in _WHOLE:
            if module + ending in left:
                whole[name] = left.pop(module + ending)
    shapes = {table.shape for table in whole.values()}
    if len(shapes) > 1 or any(
        shape[1:] != layout.shapes["embedding"][1:] or not shape[0] for shape in shapes
    ):
        raise InputError("its embedding or its head is of another base")
    if "head" in layout.shapes:
        return whole
    are_one = len(whole) == 2 and np.array_equal(whole["embedding"], whole["head"])
    if not are_one and (saved or "head" in whole):
        raise InputError(
            "its modules_to_save part a head from the embedding that it is tied to, which gpudrop does not "
            "implement; merge it in PEFT, with tie_word_embeddings off"
        )
    whole.pop("head", None)
    return whole


def _differing(table: HostArray, base: HostArray) -> list[int]:
    """The tokens from the first whose row is not the base's to the last. One run costs less than many."""
    shared = min(len(table), len(base))
    differs = np.ones(len(table), bool)
    differs[:shared] = (table[:shared] != base[:shared]).any(axis=1)
    found = np.flatnonzero(differs)
    if not found.size:
        return []
    return list(range(found[0], found[-1] + 1))


def to_peft(
    adapter: Adapter, own: Tensors, layout: Layout, base: str, *, quantize: str | None
) -> PeftAdapter:
    """`own` has the adapter's weights, and `quantize` is how the `base` was kept in training."""
    tensors, new_tokens = {}, {}
    for name, table in _table_modules(layout).items():
        if adapter.new_rows and f"{name}.{NEW_ROWS}" in own:
            tensors[table + _TOKENS] = own[f"{name}.{NEW_ROWS}"]
            new_tokens[_leaf(table)] = adapter.tokens
    modules = _linear_modules(layout)
    adapted = [module for module in modules if any(f"{name}.{A}" in own for name in module.parts)]
    for module in adapted:
        a, b = _joined(module, adapter.rank, own, layout)
        tensors |= {module.name + _LORA_A: a, module.name + _LORA_B: b}

    targets = [layout.in_whole(module.name) for module in adapted]
    if not layout.within:  # a part that sees has a `q_proj` too, so only full names will do there
        targets = list(_briefly(targets, (module.name for module in modules)))
    revision = ""
    if is_hub_id(base):
        base, _, revision = base.partition("@")
    keys = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision or None,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": targets,
        "rank_pattern": _pattern(adapted, adapter.rank),
        "alpha_pattern": _pattern(adapted, adapter.alpha),
        "fan_in_fan_out": not layout.family.stores_outputs_first,
        "trainable_token_indices": new_tokens or None,
    }
    named = {_PREFIX + layout.in_whole(name): values for name, values in tensors.items()}
    spared = list(dict.fromkeys(_leaf(theirs.removesuffix(".weight")) for theirs in layout.spared))
    notes, scaling = {_QUANTIZE: quantize} if quantize else {}, layout.config.rope_scaling
    if scaling and scaling.kind == "longrope" and scaling.short_factors == scaling.long_factors:
        notes[LONG_ROPE] = "true"
    return PeftAdapter(keys, Tensors.of(named), notes, spared)


def _joined(module: _Module, rank: int, own: Tensors, layout: Layout) -> tuple[HostArray, HostArray]:
    """One `a` and one `b` for all the parts, with zeros for a part that has no adapter."""
    total = len(module.parts) * rank
    a, b = np.zeros((total, module.inputs)), np.zeros((module.outputs, total))
    for index, (name, rows) in enumerate(module.parts.items()):
        if f"{name}.{A}" in own:
            ranks = slice(index * rank, (index + 1) * rank)
            a[ranks] = own[f"{name}.{A}"].T
            b[rows, ranks] = layout.in_their_order(name, own[f"{name}.{B}"]).T
    return a, b


def _linear_modules(layout: Layout) -> list[_Module]:
    modules = []
    for theirs in layout.matrices:
        inputs, outputs = layout.matrix_shape(theirs)
        modules.append(_Module(theirs.removesuffix(".weight"), inputs, outputs, layout.columns(theirs)))
    return modules


def _table_modules(layout: Layout) -> dict[str, str]:
    """By our names. A tied head is among them, though it has no weight of its own."""
    return {name: layout.their_name(name).removesuffix(".weight") for name in ("embedding", "head")}


def _pattern(modules: Iterable[_Module], each: float) -> dict[str, float]:
    """The `rank_pattern` or `alpha_pattern` that gives so much to each part of the fused modules."""
    return {_leaf(module.name): len(module.parts) * each for module in modules if len(module.parts) > 1}


def _briefly(chosen: Collection[str], everywhere: Iterable[str]) -> tuple[str, ...]:
    """By the last parts of their names, if those choose no others."""
    leaves = tuple(dict.fromkeys(map(_leaf, chosen)))
    if {name for name in everywhere if _leaf(name) in leaves} == set(chosen):
        return leaves
    return tuple(chosen)


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
