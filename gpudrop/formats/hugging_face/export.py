"""Writing a folder that transformers or PEFT loads."""

import json
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import DType, HostArray
from gpudrop.base.errors import InputError
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.formats.hugging_face.config import config_json, family_for
from gpudrop.formats.hugging_face.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION,
    INDEX,
    WEIGHTS,
)
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.formats.hugging_face.peft import PeftAdapter
from gpudrop.formats.hugging_face.tokenizer import generation_json, special_ids_json, tokenizer_files
from gpudrop.model.config import DecoderConfig
from gpudrop.model.tensors import Tensors, write_tensors

SHARD_BYTES = 2 * 2**30


def write_model(
    folder: Path,
    config: DecoderConfig,
    weights: Tensors,
    tokenizer: Tokenizer,
    dtype: DType,
    base_family: str | None = None,
) -> None:
    family = family_for(config, base_family)
    if config.width % config.heads and not family.takes_any_width:
        raise InputError(
            f"transformers takes only a width that is a multiple of the heads, and this model has {config.width} "
            f"and {config.heads}"
        )
    texts = tokenizer_files(tokenizer, config.context)
    tensors = Layout(family, config).theirs(weights)
    shards = _shards(tensors, dtype)
    if len(shards) > 1:
        size = sum(map(math.prod, tensors.shapes.values())) * dtype.itemsize
        homes = {name: file for file, shard in shards.items() for name in shard}
        texts[INDEX] = json.dumps({"metadata": {"total_size": size}, "weight_map": homes}, indent=2)
    texts[GENERATION] = generation_json(tokenizer)
    texts[CONFIG] = json.dumps(
        config_json(family, config, dtype.name) | special_ids_json(tokenizer), indent=2
    )
    _write(folder, shards, texts, dtype, {})


def write_adapter(
    folder: Path, adapter: PeftAdapter, context: int, tokenizer: Tokenizer, dtype: DType
) -> None:
    texts = tokenizer_files(tokenizer, context) | {ADAPTER_CONFIG: json.dumps(adapter.keys, indent=2)}
    texts[GENERATION] = generation_json(tokenizer)
    _write(folder, {ADAPTER_WEIGHTS: adapter.tensors}, texts, dtype, adapter.notes)


def _write(
    folder: Path,
    files: Mapping[str, Tensors],
    texts: Mapping[str, str],
    dtype: DType,
    notes: Mapping[str, str],
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    for name, tensors in files.items():
        write_tensors(
            folder / name, tensors, dtype, {"format": "pt", **notes}, partial(_rounded, dtype=dtype)
        )


def _shards(tensors: Tensors, dtype: DType) -> dict[str, Tensors]:
    groups: list[dict[str, Shape]] = []
    room = 0
    for name, shape in tensors.shapes.items():
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > room:
            groups.append({})
            room = SHARD_BYTES
        room -= nbytes
        groups[-1][name] = shape
    files = [Tensors(shapes, tensors.__getitem__) for shapes in groups]
    if len(files) == 1:
        return {WEIGHTS: files[0]}
    return {f"model-{n:05}-of-{len(files):05}.safetensors": file for n, file in enumerate(files, 1)}


def _rounded(name: str, values: HostArray, dtype: DType) -> HostArray:
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype, copy=False)
    if not np.isfinite(rounded).all():
        raise InputError(f"{name} has values that are not finite in {dtype.name}")
    return rounded
