"""The model card of an exported folder, in the Hub's form.

It is meant to be published. So it names no file, field or folder of the run, and holds none of its text.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import JOURNAL
from gpudrop.checkpoints.journal import read_journal
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.formats.hugging_face.family import TEXT_PART
from gpudrop.formats.hugging_face.folder import is_hub_id
from gpudrop.formats.hugging_face.peft import LONG_ROPE, PeftAdapter
from gpudrop.training.recipe import Recipe

CARD = "README.md"
_OBJECTIVES = {"dpo": "DPO", "grpo": "GRPO", "own": "a custom objective"}
_FIGURES = {"dpo": ("loss", "accuracy", "margin"), "grpo": ("reward",)}
_OF_OBJECTIVES = ("beta", "sft_weight", "generations", "max_tokens", "temperature")


def card(stored: StoredModel, library: str, loading: list[str]) -> str:
    """The `library` is "transformers" or "peft"."""
    base, recipe = _base_on_the_hub(stored), stored.run.record.recipe if stored.run else None
    tags = ["gpudrop"]
    if stored.adapter is not None:
        tags.append("lora")
    if recipe is not None and recipe.objective.kind in ("dpo", "grpo"):
        tags.append(recipe.objective.kind)
    lines = ["---", f"library_name: {library}", "pipeline_tag: text-generation", f"tags: {json.dumps(tags)}"]
    if base is not None:
        lines.append(f"base_model: {base}")
    lines += ["---", "", f"# {_title(stored, library, base)}", ""]
    if recipe is None:
        lines += ["It was exported by gpudrop.", ""]
    else:
        lines += [f"It was trained with gpudrop, using {_method(recipe)}.", ""]
        lines += [*_table("Setting", _settings(recipe)), *_table("Figure", _figures(stored))]
    return "\n".join([*lines, "## Loading it", "", "```python", *loading, "```", ""])


def loading_merged(target: Path, has_tokenizer: bool) -> list[str]:
    lines = ["import transformers", "", _folder_line(target.name)]
    lines.append('model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")')
    if has_tokenizer:
        lines.append("tokenizer = transformers.AutoTokenizer.from_pretrained(folder)")
    return lines


def loading_adapter(
    target: Path, adapter: PeftAdapter, has_tokenizer: bool, *, nf4: bool, rows: int | None
) -> list[str]:
    """As it was trained: PEFT's files cannot say `nf4`, the table's `rows` or RoPE's factors."""
    lines = ["import peft", "import transformers", "", _folder_line(target.name)]
    base = adapter.keys["base_model_name_or_path"]
    if is_hub_id(base):
        lines.append(f"name = {base!r}")
    else:
        lines.append(
            "# The base model is a local folder. A relative path starts where `gpudrop export` was run."
        )
        lines.append("name = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path")
    arguments = ["name"]
    if adapter.keys["revision"]:
        arguments.append(f"revision={adapter.keys['revision']!r}")
    if LONG_ROPE in adapter.notes:
        lines += [
            f"config = transformers.AutoConfig.from_pretrained({', '.join(arguments)})",
            'config.rope_scaling["short_factor"] = config.rope_scaling["long_factor"]  # as in training',
        ]
        arguments.append("config=config")
    arguments.append('dtype="auto"')
    if nf4:
        lines += [
            "nf4 = transformers.BitsAndBytesConfig(  # as in training; a 16-bit base gives different outputs",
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
        "base.generation_config = transformers.GenerationConfig.from_pretrained(folder)",
        "model = peft.PeftModel.from_pretrained(base, folder)",
    ]
    if has_tokenizer:
        lines.append("tokenizer = transformers.AutoTokenizer.from_pretrained(folder)")
    return lines


def _folder_line(name: str) -> str:
    return f"folder = {name or '.'!r}  # the path of this folder, or its id on the Hub"


def _base_on_the_hub(stored: StoredModel) -> str | None:
    """The Hub refuses a card whose `base_model` is anything else."""
    address = stored.base.address
    if stored.adapter is None and stored.run is not None and stored.run.record.base is not None:
        address = stored.run.record.base.address
    if os.path.isabs(address) or not is_hub_id(address):
        return None
    return address.partition("@")[0]


def _title(stored: StoredModel, library: str, base: str | None) -> str:
    name = base or "a local model"
    if library == "peft":
        return f"A LoRA adapter for {name}"
    if stored.adapter is not None:
        return f"A fine-tune of {name}, with its adapter merged"
    if stored.run is not None and stored.run.record.base is not None:
        return f"A fine-tune of {name}"
    return f"A language model of {stored.config.parameter_count:,} parameters"


def _method(recipe: Recipe) -> str:
    objective = _OBJECTIVES.get(recipe.objective.kind or "", "next-token loss")
    adaptation = recipe.model.adaptation
    if adaptation is not None and adaptation.quantization is not None:
        return f"{objective}, with LoRA on a base in {adaptation.quantization.kind}"
    if adaptation is not None:
        return f"{objective}, with LoRA"
    if recipe.model.base is None:
        return f"{objective}, from random weights"
    return f"{objective}, with no adapter"


def _settings(recipe: Recipe) -> dict[str, object]:
    schedule, settings = recipe.schedule, dict[str, object]()
    if recipe.model.adaptation is not None:
        adapter = recipe.model.adaptation.adapter
        settings["LoRA"] = f"rank {adapter.rank}, alpha {adapter.alpha:g}, dropout {adapter.dropout:g}"
    for name in _OF_OBJECTIVES:
        if getattr(recipe.objective, name) is not None:
            settings[name.replace("_", " ").capitalize().replace("Sft", "SFT")] = getattr(
                recipe.objective, name
            )
    return settings | {
        "Optimizer": f"{recipe.optimizer.kind}, weight decay {recipe.optimizer.weight_decay:g}",
        "Learning rate": f"{schedule.lr:g}, {schedule.kind}, after {schedule.warmup:,} updates of warmup",
        "Effective batch size": f"{recipe.batching.batch * recipe.batching.every:,}",
        "Sequence length": f"{recipe.model.config.context:,}",
        "Precision": recipe.model.dtype,
        "Seed": recipe.seed,
    }


def _figures(stored: StoredModel) -> dict[str, object]:
    """Those of the snapshot that is exported. A journal that is lost or damaged stops no export."""
    assert stored.run is not None
    record, name, journal = stored.run.record, Path(stored.address).name, {}
    step = int(name) if name.isdecimal() else 0  # one that was set aside has no lines
    with suppress(InputError):
        journal = read_journal(stored.run.folder / JOURNAL, through=step)
    if step not in journal:
        return {}
    line, first, measured = journal[step].line(), journal[min(journal)].line(), {}
    for figure in _FIGURES.get(record.recipe.objective.kind or "", ("loss",)):
        measured[f"{figure.capitalize()} of the last update"] = line.get(figure)
        if record.parent is None:  # a branch's first line may be of another split
            measured[f"Validation {figure} before training"] = first.get(f"val_{figure}_before")
        measured[f"Validation {figure}"] = line.get(f"val_{figure}")
    figures: dict[str, object] = {
        "Updates": f"{step:,} of {record.steps:,}",
        "Tokens trained on": f"{line['tokens']:,}",
    }
    return figures | {name: f"{value:.4f}" for name, value in measured.items() if value is not None}


def _table(heading: str, rows: dict[str, object]) -> list[str]:
    if not rows:
        return []
    return [f"| {heading} | Value |", "| --- | --- |", *(f"| {name} | {rows[name]} |" for name in rows), ""]
