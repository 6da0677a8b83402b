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
from gpudrop.formats.hugging_face.family import TEXT_PART
from gpudrop.formats.hugging_face.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION,
    INDEX,
    WEIGHTS,
    is_hub_id,
)
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.formats.hugging_face.peft import LONG_ROPE, PeftAdapter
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
    folder: Path, adapter: PeftAdapter, context: int, tokenizer: Tokenizer, dtype: DType, card: str
) -> None:
    texts = tokenizer_files(tokenizer, context) | {ADAPTER_CONFIG: json.dumps(adapter.keys, indent=2)}
    texts[GENERATION] = generation_json(tokenizer)
    texts["README.md"] = card
    _write(folder, {ADAPTER_WEIGHTS: adapter.tensors}, texts, dtype, adapter.notes)


def adapter_card(
    target: Path, adapter: PeftAdapter, tokenizer: Tokenizer, *, nf4: bool, rows: int | None
) -> str:
    """Lines that load it as it was trained: PEFT's files cannot say `nf4`, the table's `rows` or RoPE's factors."""
    base = adapter.keys["base_model_name_or_path"]
    arguments = [repr(base)]
    if adapter.keys["revision"]:
        arguments.append(f"revision={adapter.keys['revision']!r}")
    lines = ["import transformers", "from peft import PeftModel", "", f"adapter = {target.as_posix()!r}"]
    if LONG_ROPE in adapter.notes:
        lines += [
            f"config = transformers.AutoConfig.from_pretrained({', '.join(arguments)})",
            'config.rope_scaling["short_factor"] = config.rope_scaling["long_factor"]  # as in training',
        ]
        arguments.append("config=config")
    arguments.insert(1, 'dtype="auto"')
    if nf4:
        lines += [
            "nf4 = transformers.BitsAndBytesConfig(  # as in training; in 16 bits it is another model",
            '    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True,',
        ]
        if adapter.spared:
            lines.append(f"    llm_int8_skip_modules={['lm_head', *adapter.spared]!r},")
        lines.append(")")
        arguments.append("quantization_config=nf4")
    loader = "AutoModelForCausalLM"
    if any(TEXT_PART in name for name in adapter.tensors):  # that one may load the text part by itself
        loader = "AutoModelForImageTextToText"
    lines.append(f"base = transformers.{loader}.from_pretrained({', '.join(arguments)})")
    if rows is not None:
        lines.append(f"base.resize_token_embeddings({rows})")
    lines += [
        "base.generation_config = transformers.GenerationConfig.from_pretrained(adapter)",
        "model = PeftModel.from_pretrained(base, adapter)",
    ]
    if tokenizer.description.kind != "none":
        lines.append("tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)")
    facts = ["library_name: peft"]
    if is_hub_id(base):
        facts.append(f"base_model: {base}")
    about = "These lines load it as it was trained. A relative path starts where `gpudrop export` was run."
    return "\n".join(
        ["---", *facts, "---", "# A LoRA adapter", "", about, "", "```python", *lines, "```", ""]
    )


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
