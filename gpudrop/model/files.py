"""A decoder on disk: one safetensors file, whose header holds the format version, the config and the code's stamp."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from safetensors import SafetensorError, safe_open

from gpudrop.backend.dtypes import DType
from gpudrop.base import disk, records
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json, Strict
from gpudrop.model.architecture import Architecture
from gpudrop.model.code import Stamp
from gpudrop.model.config import DecoderConfig
from gpudrop.model.lora import Adapter
from gpudrop.model.quantized import Quantization
from gpudrop.model.tensors import TensorFile, Tensors, write_tensors

FILE = "model.safetensors"
_KEY, _TOKENIZER = "gpudrop", "tokenizer"
_MOST_LAYERS = 2**12


class StoredScaling(Strict, frozen=True):
    factor: float
    low_turns: float
    high_turns: float
    original_context: int
    kind: str = "llama3"
    attention_factor: float = 1.0
    whole_pairs: bool = True


class StoredConfig(Strict, frozen=True):
    """A new field of `DecoderConfig` goes here too, with a new version of this file and of the run's record."""

    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    ffn_width: int
    context: int
    head_size: int | None
    norm_eps: float
    rope_base: float
    rope_scaling: StoredScaling | None
    tied: bool
    # Version 1 had none of these, and its models were what the defaults say.
    qkv_bias: bool = False
    output_bias: bool = False
    ffn_bias: bool = False
    norm: str = "rms"
    qk_norm: bool = False
    post_norms: bool = False
    activation: str = "silu"
    gated: bool = True
    learned_positions: int | None = None
    rope_size: int | None = None
    no_rope_layers: tuple[int, ...] = ()
    window: int | None = None
    full_layers: tuple[int, ...] = ()
    window_rope_base: float | None = None
    scaled_embedding: bool = False
    attention_scale: float | None = None
    logit_cap: float | None = None

    @classmethod
    def of(cls, config: DecoderConfig) -> "StoredConfig":
        return msgspec.convert(msgspec.to_builtins(config), cls)

    def config(self) -> DecoderConfig:
        return DecoderConfig(**msgspec.to_builtins(self))


def config_from_1(stored: object) -> object:
    defaults = {
        "head_size": None,
        "norm_eps": 1e-6,
        "rope_base": 10_000.0,
        "rope_scaling": None,
        "tied": True,
    }
    return records.with_defaults(stored, defaults)


class Base(Strict, frozen=True, omit_defaults=True):
    """A model that another began from: where it lay, a hash of its weights, its context and its family."""

    address: str
    identity: str
    context: int
    family: str | None = None


class Adaptation(Strict, frozen=True):
    """What makes a model an adapter. With a `base`, only the adapter's own weights are stored."""

    adapter: Adapter
    quantization: Quantization | None
    base: Base | None

    @classmethod
    def of(cls, model: Architecture, base: Base | None) -> "Adaptation | None":
        return (
            None if model.adapter is None else cls(model.adapter, model.quantization if base else None, base)
        )


class _Header(Strict, frozen=True):
    version: int
    config: StoredConfig
    code: Stamp | None
    adaptation: Adaptation | None = None


def _from_1(header: Json) -> Json:
    return header | {"config": config_from_1(header.get("config")), "code": None}


_MIGRATIONS = [_from_1]


class Saved(NamedTuple):
    config: DecoderConfig
    code: Stamp | None
    adaptation: Adaptation | None
    weights: Tensors
    tokenizer: str | None


def save(
    folder: Path,
    model: Architecture,
    weights: Tensors,
    dtype: DType,
    base: Base | None = None,
    tokenizer: str | None = None,
) -> None:
    """The file appears whole or not at all, and lasts. Of two saves at once, the later one stays."""
    if base is not None and os.path.realpath(base.address) == os.path.realpath(folder):
        raise InputError(
            f"{folder} holds this adapter's base, which this would replace; save to another folder"
        )
    try:
        if _is_ours(folder) is False or (folder / f"{FILE}.index.json").exists():
            raise InputError(
                f"{folder} holds another program's model, which this would replace; save to another folder"
            )
        disk.make_folder(folder)
        with disk.taking_turns(folder / FILE), disk.whole_file(folder / FILE) as partial:
            write(partial, model, weights, dtype, base, tokenizer)
    except OSError as error:
        raise InputError(f"cannot save the model in {folder}: {error}") from error


def write(
    path: Path,
    model: Architecture,
    weights: Tensors,
    dtype: DType,
    base: Base | None = None,
    tokenizer: str | None = None,
) -> None:
    """The `tokenizer` is packed, and means nothing here."""
    header = _Header(
        records.newest(_MIGRATIONS), StoredConfig.of(model.config), model.stamp, Adaptation.of(model, base)
    )
    metadata = {_KEY: json.dumps(msgspec.to_builtins(header), separators=(",", ":"))}
    if tokenizer:
        metadata[_TOKENIZER] = tokenizer
    write_tensors(path, weights, dtype, metadata)


def holds_saved_model(folder: Path) -> bool:
    return _is_ours(folder) is True


def read(folder: Path) -> Saved:
    """The tensors of a built-in decoder are checked against its config. Those of other code wait for that code."""
    path = folder / FILE
    if not path.is_file():
        raise InputError(f"{folder} holds no saved model: there is no {FILE} in it")
    file = TensorFile(path)
    if _KEY not in file.metadata:
        raise InputError(f"{path} was not saved by gpudrop")
    try:
        stored = json.loads(file.metadata[_KEY])
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    header = records.decode(stored, _Header, _MIGRATIONS, path)
    try:
        config = header.config.config()
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if any(dtype.itemsize < 4 for dtype in file.dtypes.values()):
        raise InputError(f"{path} is damaged: its weights are not float32 or float64")
    tokenizer = file.metadata.get(_TOKENIZER)
    if header.code is not None:
        return Saved(config, header.code, header.adaptation, file, tokenizer)
    adapted = header.adaptation
    model = Architecture(config, adapter=adapted.adapter if adapted else None)
    is_whole = adapted is None or adapted.base is None
    # The layer count is checked first, so that a damaged one cannot make us build a billion blocks.
    if config.layers < (len(file) if is_whole else _MOST_LAYERS):
        shapes = {
            name: weight.shape for name, weight in (model.weights if is_whole else model.changing).items()
        }
        if shapes == file.shapes:  # in the model's order, whatever the file's
            return Saved(config, None, adapted, Tensors(shapes, file.__getitem__), tokenizer)
    raise InputError(f"{path} is damaged: its tensors do not match its config")


def _is_ours(folder: Path) -> bool | None:
    """None if there is no file that can be read."""
    with suppress(OSError, SafetensorError):
        if (folder / FILE).is_file():
            with safe_open(folder / FILE, framework="numpy") as file:
                return _KEY in (file.metadata() or {})
    return None
