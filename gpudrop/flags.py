"""The flags of a run, as one table: each one's type, help, check and place in the recipe.

The command line makes its options from it, so nothing heavy is imported.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import msgspec

from gpudrop.backend.offload.parts import PARTS, GivenOffload, Offload, as_offload, spelled
from gpudrop.base import checks
from gpudrop.base.checks import Paths, as_level, as_paths, check_names, flag
from gpudrop.base.errors import InputError
from gpudrop.dropout.probability import probability

DEFAULT_STEPS = 750
DEFAULT_LR = 1e-3
DEFAULT_MUON_LR = 6e-3  # at a width of 128
DEFAULT_MOMENTUM = 0.9
DEFAULT_TUNING_LR = 5e-5
DEFAULT_LORA_LR = 2e-4
DEFAULT_PREFERENCE_LR = 1e-6
DEFAULT_PREFERENCE_LORA_LR = 5e-6
DEFAULT_DPO_BETA = 0.1
DEFAULT_GENERATIONS = 8
DEFAULT_SAMPLED_TOKENS = 512
MOST_VALIDATION_PROMPTS = 128
DEFAULT_TUNING_CONTEXT = 1024
DEFAULT_TUNING_EPOCHS = 3
DEFAULT_EPOCHS = 12  # by which a new model has learned what a small text can teach it
MOST_TOKENS_UNASKED = 50_000_000  # of an epoch that is made with no length given
DEFAULT_VALIDATIONS = 10
DEFAULT_EVAL_EVERY = 500  # at most
DEFAULT_BPE_SIZE = 4096  # for a preset whose own vocabulary is smaller
DEFAULT_VAL_FRACTION = 0.1
DEFAULT_VAL_TOKENS = 2**17  # the most that is held out unasked, so that evaluating a large corpus stays quick
DEFAULT_WARMUP = 100
DEFAULT_MUON_WARMUP = 10
DEFAULT_SAVE_MINUTES = 10
DEFAULT_DIFF_SECONDS = 60.0
DEFAULT_SAMPLE_TOKENS = 300
DEFAULT_SHOWN_TOKENS = 200  # of an answer while a run trains
DEFAULT_ANSWER_TOKENS = 1024
DEFAULT_PREVIEWS = 5

LORA = ("lora", "lora_alpha", "lora_dropout", "lora_targets", "quantize")
OBJECTIVES = ("sft", "dpo", "grpo")
TEMPLATE = ("chat_template", "template_option")
DROPOUTS = ("dropout", "attention_dropout", "embedding_dropout")
# These say what the weights are, so a branch keeps its parent's. It may change any other setting.
OF_THE_WEIGHTS = (
    "model",
    "shape",
    "freeze",
    "tokenizer",
    *TEMPLATE,
    "lora",
    "lora_alpha",
    "lora_targets",
    "quantize",
)
# Each pair says one thing in two ways.
RIVALS = (("steps", "epochs"), ("val", "val_fraction"), ("tokens_per_update", "every"))

# The headings of `--help`.
MODEL, ADAPTERS, DATA, UPDATES, OPTIMIZER = "Model", "Adapters", "Data", "Updates", "Optimizer"
RECORDS, OBJECTIVE, DROPOUT = "Records and chats", "Objective", "Dropout and seed"
SAVING, DEVICE = "Validation, snapshots and logs", "Device and memory"

QUANTIZE_HELP = "Hold the frozen weights in int8 (8 bits, the fastest) or nf4 (4 bits, the smallest)."


class Flag(NamedTuple):
    """`check(name, value)` returns the value as it is kept. A flag with no `topic` is no option of a command.

    One that defines the bits has its `place` in the recipe. A `changeable` one affects only speed, memory or what is
    kept, so a resume may be given it anew. The rest name or choose what the recipe then holds in another form.
    """

    topic: str | None
    help: str
    check: Callable[[str, Any], object]
    place: str | None = None
    changeable: bool = False


def memory_bytes(text: object, name: str = "--memory") -> int:
    """Units are powers of 1,024. A bare number is GB if it is under 1,024, and bytes from there on."""
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) *([kmgt]?)(i?b)?", str(text).strip().lower())
    if match:
        number, unit = float(match[1]), match[2]
        if not unit and not match[3] and number < 1024:
            unit = "g"
        nbytes = int(number * 1024 ** ["", "k", "m", "g", "t"].index(unit))
        if nbytes:
            return nbytes
    raise InputError(f"{name} must be a size such as 6GB, 7.5GB or 500MB, not {text!r}")


def offload_parts(given: GivenOffload | None) -> Offload | None:
    """None if they are the planner's to choose."""
    if given is None or given == "auto":
        return None
    return as_offload(given, "auto, none")


def cut_blocks(text: str | None) -> range | None:
    if text is None or text == "none":
        return None
    match = re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", text)
    if match and int(match[1]) < int(match[2]):
        return range(int(match[1]), int(match[2]))
    raise InputError(f"--cut must be none, or a range of blocks such as 4:8 for 4 to 7, not {text!r}")


def check_cut(text: object, ranks: int) -> None:
    """A cut that is asked for needs its two ranks. One that a run has stored waits until it has them again."""
    if text is not None and cut_blocks(str(text)) and ranks != 2:
        raise InputError(f"--cut takes two processes, not {ranks}; launch it with `mpiexec -n 2`")


def _cut(name: str, value: object) -> str:
    cut_blocks(str(value))
    return str(value)


def _memory(name: str, value: object) -> str:
    memory_bytes(value, name)
    return str(value)


def _offload(name: str, value: GivenOffload) -> str:
    parts = offload_parts(value)
    if parts is None:
        return "auto"
    return spelled(parts)


def _name(name: str, value: object) -> str:
    """Its choices are checked by the code that knows them."""
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        return os.fspath(value)
    raise InputError(f"{name} must be a name or a path, not {value!r}")


def _shape(name: str, value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise InputError(f"a shape is a table of sizes, such as width = 256, not {value!r}")
    from gpudrop.model.config import FIELDS, checked

    check_names(value, FIELDS, "field of a shape")
    if "layers" in value:
        checks.whole("layers", value["layers"], most=1024)
    kept = {field: checked(field, size) for field, size in value.items()}
    return msgspec.json.decode(msgspec.json.encode(kept), type=dict[str, object])


def _texts(name: str, value: object, wanted: str) -> list[str]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, list | tuple) and all(isinstance(one, str) for one in value):
        return list(value)
    raise InputError(f"{name} takes {wanted}, not {value!r}")


def _targets(name: str, value: object) -> str:
    return ",".join(_texts(name, value, "names, such as query,value"))


def _globs(name: str, value: object) -> list[str] | None:
    return _texts(name, value, "patterns for the names of weights, such as 'blocks.0.*'") or None


def _ignored(name: str, value: object) -> list[str] | None:
    names = _texts(name, value, "the names of fields or of parts of a chat, such as system")
    return sorted({one.strip().lower() for one in names}) or None


def _mix(name: str, value: object) -> str | None:
    if value == "none":  # for a branch whose parent has one
        return None
    with suppress(ValueError, TypeError):
        given: Any = value.split(",") if isinstance(value, str) else value
        shares = [checks.real(name, float(share), least=1e-6, most=1e6) for share in given]
        if len(shares) > 1:
            return ",".join(map(str, shares))
    raise InputError(f"{name} takes a share above 0 for each of several DATA, such as 0.7,0.3, not {value!r}")


def _warmup(name: str, value: object) -> float:
    number = _size(name, value)
    if 0 < number < 1:
        return number
    if not number.is_integer():
        raise InputError(f"{name} must be a whole number of updates, or a share below 1, not {value!r}")
    return _count_or_0(name, int(number))


def _prompts(name: str, value: object) -> list[str] | None:
    return list(filter(None, _texts(name, value, "a text"))) or None


def _logs(name: str, value: object) -> str | None:
    names = ",".join(_texts(name, value, "names, such as tensorboard,wandb")).split(",")
    known = {checks.one_of(name, one.strip(), ("tensorboard", "wandb", "none")) for one in names}
    return ",".join(sorted(known - {"none"})) or None


def _options(name: str, value: object) -> list[str] | None:
    return [f"{option}={json.dumps(one)}" for option, one in checks.template_options(value).items()] or None


def _probability(name: str, value: object) -> float | str:
    if isinstance(value, str):  # as all is on the command line
        with suppress(ValueError):
            value = float(value)
    found = probability(name, value)
    if isinstance(found, float):
        return found
    return str(found)


def _objective(name: str, value: object) -> str:
    """A run keeps only the word "own" for a file, so that opening it can run nothing."""
    if isinstance(value, str | os.PathLike) and os.fspath(value).endswith(".py"):
        return os.fspath(value)
    if value == "own":
        return "own"
    return checks.one_of(name, value, (*OBJECTIVES, "FILE.py"))


def _one_of(*choices: str) -> Callable[[str, object], str]:
    return partial(checks.one_of, choices=choices)


_count = partial(checks.whole, most=2**31 - 1)
_count_or_0 = partial(_count, least=0)
_share = partial(checks.real, least=0, below=1)
_size = partial(checks.real, least=0)
_positive = partial(checks.real, above=0)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A default of None depends on the model, the data or the device."""

    # fmt: off
    data: Annotated[tuple[str, ...], Flag(None, "", lambda name, data: as_paths(data))] = ()
    model: Annotated[str, Flag(
        MODEL, "The model to fine-tune: a Hugging Face id, a model's folder or a run. Or a preset to train from "
        "scratch: tiny, laptop, production, bridge or reference.", _name)] = "tiny"
    shape: Annotated[dict[str, Any] | None, Flag(None, "Changes to a preset, by its config's names.", _shape)] = None
    freeze: Annotated[list[str] | None, Flag(
        MODEL, "Weights not to train, such as embedding or 'blocks.[0-3]'. It may be repeated.",
        _globs, "model.freeze")] = None

    lora: Annotated[int | None, Flag(
        ADAPTERS, "Train a LoRA adapter of this rank, such as 16, in place of the model's own weights.",
        _count, "model.adaptation.adapter.rank")] = None
    lora_alpha: Annotated[float | None, Flag(
        ADAPTERS, "LoRA's alpha: the adapter's output is scaled by alpha / rank. By default equal to the rank.",
        _positive, "model.adaptation.adapter.alpha")] = None
    lora_dropout: Annotated[float | None, Flag(
        ADAPTERS, "The dropout probability of the adapter's inputs.",
        _share, "model.adaptation.adapter.dropout")] = None
    lora_targets: Annotated[str | None, Flag(
        ADAPTERS, "The matrices to adapt, such as query,value. By default every large linear layer.",
        _targets)] = None
    quantize: Annotated[str | None, Flag(
        ADAPTERS, f"{QUANTIZE_HELP} It needs --lora; with nf4, that is QLoRA.", _one_of("int8", "nf4"))] = None
    base: Annotated[str | None, Flag(
        ADAPTERS, "Where an adapter's base model is, if it has moved: a folder or Hugging Face id with the same "
        "weights.", _name, changeable=True)] = None

    tokenizer: Annotated[str | None, Flag(
        DATA, "bytes, bpe (trained on the data), a tokenizer.json, or a model that has one. By default the model's "
        "own in a fine-tune, bpe for the laptop preset, and otherwise bytes.", _name)] = None
    chat_template: Annotated[str | None, Flag(
        RECORDS, "A Jinja file to use in place of the tokenizer's chat template.", checks.path)] = None
    template_option: Annotated[list[str] | None, Flag(
        RECORDS, "Set a variable of the chat template, as NAME=VALUE, such as enable_thinking=false. "
        "It may be repeated.", _options)] = None
    text_field: Annotated[str | None, Flag(
        RECORDS, "The field or column that holds plain text to learn. By default the usual names are recognized.",
        _name, "data.text_field")] = None
    prompt_field: Annotated[str | None, Flag(
        RECORDS, "The field or column that holds the prompt, which is not learned.",
        _name, "data.prompt_field")] = None
    completion_field: Annotated[str | None, Flag(
        RECORDS, "The field or column that holds the answer.",
        _name, "data.completion_field")] = None
    ignore: Annotated[list[str] | None, Flag(
        RECORDS, "Leave out a field of the records or a part of a chat, such as system, tools, calls, reasoning or "
        "images; `dropped` means whatever the chat template drops. It may be repeated.",
        _ignored, "data.ignore")] = None
    encoding: Annotated[str | None, Flag(
        DATA, "The encoding of the data files, such as cp1252 for Excel's CSV. By default UTF-8, or what a "
        "byte-order mark says.", _name, "data.encoding")] = None
    mix: Annotated[str | None, Flag(
        DATA, "The share of the tokens to take from each DATA, such as 0.7,0.3. Small ones are repeated as needed.",
        _mix, "data.mix")] = None
    val: Annotated[str | None, Flag(
        DATA, "Data to validate on, in place of holding out part of DATA.", checks.path)] = None
    val_fraction: Annotated[float | None, Flag(
        DATA, f"The share of the data to hold out for validation; 0 for none. By default {DEFAULT_VAL_FRACTION}, up "
        f"to {DEFAULT_VAL_TOKENS:,} tokens.", _share, "data.val_fraction")] = None
    context: Annotated[int | None, Flag(
        DATA, "The sequence length: the tokens in one row of a batch. By default the model's, up to "
        f"{DEFAULT_TUNING_CONTEXT:,} for a Hugging Face model; more if the examples need it, and less if they are few.",
        _count, "model.config.context")] = None

    objective: Annotated[str | None, Flag(
        OBJECTIVE, "sft learns the answers, dpo learns to prefer chosen answers to rejected ones, and grpo learns "
        "from rewards. Or a FILE.py with your own gpudrop.Objective, which `resume` needs again. By default dpo for "
        "chosen and rejected pairs, grpo with --reward, and otherwise sft.", _objective, "objective.kind")] = None
    dpo_beta: Annotated[float | None, Flag(
        OBJECTIVE, f"DPO's beta. Higher keeps the model closer to where it began. By default {DEFAULT_DPO_BETA}.",
        _positive, "objective.beta")] = None
    sft_weight: Annotated[float | None, Flag(
        OBJECTIVE, "The weight of an SFT loss on the chosen answers, added to DPO's loss. By default 0.",
        _size, "objective.sft_weight")] = None
    reward: Annotated[str | None, Flag(
        OBJECTIVE, "Train by GRPO with this reward: `exact` for matching the record's own answer, or a FILE.py with "
        "functions named reward*, which `resume` needs again.", _name, "objective.reward")] = None
    generations: Annotated[int | None, Flag(
        OBJECTIVE, f"The answers that GRPO samples for each prompt. By default {DEFAULT_GENERATIONS}.",
        partial(checks.whole, least=2, most=2**12), "objective.generations")] = None
    max_tokens: Annotated[int | None, Flag(
        OBJECTIVE, f"The most tokens in an answer that GRPO samples. By default {DEFAULT_SAMPLED_TOKENS}.",
        _count, "objective.max_tokens")] = None
    temperature: Annotated[float | None, Flag(
        OBJECTIVE, "The temperature at which GRPO samples. By default 1.",
        partial(checks.real, least=0.01, most=100), "objective.temperature")] = None

    batch: Annotated[int | None, Flag(
        UPDATES, "The batch size: the rows in one microbatch. By default 1 in a fine-tune; a preset has its own.",
        _count, "batching.batch")] = None
    every: Annotated[int, Flag(
        UPDATES, "Gradient accumulation: the microbatches in one update.", _count, "batching.every")] = 1
    tokens_per_update: Annotated[int | None, Flag(
        UPDATES, "Tokens in an update, in place of --every. --batch is then the largest that fits.", _count)] = None
    lanes: Annotated[int | None, Flag(
        UPDATES, "The number of partial sums in which an update's gradients are added up, which is also the most "
        "GPUs that can share the run. By default equal to --every, up to 8.",
        partial(_count, most=2**16), "batching.lanes")] = None
    steps: Annotated[int | None, Flag(
        UPDATES, f"The number of updates (optimizer steps). By default {DEFAULT_STEPS}, adjusted so that a fine-tune "
        f"makes 1 to {DEFAULT_TUNING_EPOCHS} epochs. A new model makes at most {DEFAULT_EPOCHS} epochs, and at least "
        "1 of records.", _count, "schedule.steps")] = None
    epochs: Annotated[float | None, Flag(
        UPDATES, "Passes over the data, such as 3 or 0.5, in place of --steps.",
        partial(_positive, below=2**31))] = None

    optimizer: Annotated[str, Flag(
        OPTIMIZER, "adamw, or muon, which uses Muon for the blocks' matrices and keeps half as much state for them.",
        _one_of("adamw", "muon"), "optimizer.kind")] = "adamw"
    lr: Annotated[float | None, Flag(
        OPTIMIZER, f"The peak learning rate. By default {DEFAULT_LORA_LR} with --lora and {DEFAULT_TUNING_LR} for a "
        f"full fine-tune (for DPO and GRPO, {DEFAULT_PREFERENCE_LORA_LR} and {DEFAULT_PREFERENCE_LR}). A new model "
        f"takes {DEFAULT_LR}, or with Muon {DEFAULT_MUON_LR} * sqrt(128 / width).", _positive, "schedule.lr")] = None
    schedule: Annotated[str | None, Flag(
        OPTIMIZER, "How the learning rate falls after the warm-up: cosine, linear, constant, or wsd (constant, then "
        "linear in the last fifth). By default cosine, and linear with Muon.",
        _one_of("cosine", "linear", "constant", "wsd"), "schedule.kind")] = None
    min_lr: Annotated[float | None, Flag(
        OPTIMIZER, "The learning rate at the last update. By default a tenth of --lr for cosine, otherwise just "
        "above 0.", _size, "schedule.min_lr")] = None
    warmup: Annotated[float | None, Flag(
        OPTIMIZER, "The warm-up, as a number of updates or as a share of the run, such as 0.05. By default a tenth "
        f"of the run, up to {DEFAULT_WARMUP}, or {DEFAULT_MUON_WARMUP} with Muon.", _warmup, "schedule.warmup")] = None
    beta1: Annotated[float, Flag(OPTIMIZER, "AdamW's decay of the mean gradient.", _share, "optimizer.beta1")] = 0.9
    beta2: Annotated[float, Flag(
        OPTIMIZER, "AdamW's decay of the mean squared gradient.", _share, "optimizer.beta2")] = 0.99
    momentum: Annotated[float | None, Flag(
        OPTIMIZER, f"Muon's decay of the mean gradient. By default {DEFAULT_MOMENTUM}.",
        _share, "optimizer.momentum")] = None
    weight_decay: Annotated[float, Flag(
        OPTIMIZER, "The weight decay. The norms' weights are exempt.", _size, "optimizer.weight_decay")] = 0.1
    clip: Annotated[float, Flag(
        OPTIMIZER, "Clip the gradient norm to this; 0 for no clipping.", _size, "optimizer.clip")] = 1.0

    dropout: Annotated[float | str, Flag(
        DROPOUT, "The dropout probability after each block's attention and feed-forward. Or a schedule of UPDATE:P "
        "points, such as 1:0,500:0.1.", _probability, "dropout.residual")] = 0.0
    attention_dropout: Annotated[float | str, Flag(
        DROPOUT, "The same, for the attention probabilities.", _probability, "dropout.attention")] = 0.0
    embedding_dropout: Annotated[float | str, Flag(
        DROPOUT, "The same, for the embedding's output.", _probability, "dropout.embedding")] = 0.0
    seed: Annotated[int, Flag(
        DROPOUT, "Seeds the weights, the data order and the dropout.",
        partial(checks.whole, least=0, most=2**64 - 1), "seed")] = 0

    eval_every: Annotated[int | None, Flag(
        SAVING, "Validate every this many updates, and after the last; 0 for never. By default about "
        f"{DEFAULT_VALIDATIONS} times, and at least every {DEFAULT_EVAL_EVERY}.", _count_or_0, changeable=True)] = None
    save_every: Annotated[int | None, Flag(
        SAVING, "Save a snapshot (a checkpoint) every this many updates; 0 for never. By default every "
        f"{DEFAULT_SAVE_MINUTES} minutes.", _count_or_0, changeable=True)] = None
    keep: Annotated[int, Flag(
        SAVING, "Snapshots to keep, besides the best by validation loss.", _count, changeable=True)] = 2
    patience: Annotated[int | None, Flag(
        SAVING, "Early stopping: save and stop when this many validations in a row have not improved; 0 for never.",
        _count_or_0, changeable=True)] = None
    sample_prompt: Annotated[list[str] | None, Flag(
        SAVING, "Show the model's answer to this prompt at each validation, and keep it with the run. It may be "
        "repeated.", _prompts, changeable=True)] = None
    log: Annotated[str | None, Flag(
        SAVING, "Also log the metrics to tensorboard, to wandb, or to both (tensorboard,wandb). none turns that off.",
        _logs, changeable=True)] = None

    # Of the changeable ones, only this can move a bit, and that is drift.
    device: Annotated[str, Flag(DEVICE, "auto, cuda or cpu.", _name, changeable=True)] = "auto"
    dtype: Annotated[str | None, Flag(
        DEVICE, "float64, float32, bfloat16 or float16. By default float32 on the CPU, and 16 bits on a GPU.",
        _name, "model.dtype")] = None
    recompute: Annotated[str | None, Flag(
        DEVICE, "Gradient checkpointing, which saves memory with identical results: none, cheap (norms and "
        "activations), block (every block) or a number of blocks. By default the least that fits.",
        lambda name, level: str(as_level(name, level)), changeable=True)] = None
    offload: Annotated[str | None, Flag(
        DEVICE, "What to keep in RAM and not on the GPU, which is slower and gives identical results: auto, none, "
        f"all, or some of {', '.join(PARTS)}. By default auto, which moves only what does not fit.",
        _offload, changeable=True)] = None
    memory: Annotated[str | None, Flag(
        DEVICE, "The run's budget of GPU memory, such as 6GB or 500MB, and not the card's size. By default the "
        "card's total, less 1.25 GB.", _memory, changeable=True)] = None
    host_memory: Annotated[str | None, Flag(
        DEVICE, "The RAM that --offload may use, such as 24GB. By default 7/8 of the machine's, and half of that on "
        "Windows.", _memory, changeable=True)] = None
    cut: Annotated[str | None, Flag(
        DEVICE, "Split the model between two processes, with identical results: 4:8 puts blocks 4 to 7 on the second "
        "GPU, and none turns that off.", _cut, changeable=True)] = None
    resource_profile: Annotated[str | None, Flag(
        DEVICE, "8gb-gpu-core: the laptop preset with --every 64 --batch 1 --context 512, and a fixed limit on each "
        "part of its memory.", _one_of("8gb-gpu-core"))] = None
    # fmt: on

    def __post_init__(self) -> None:
        for name in FLAGS:
            if getattr(self, name) is not None:
                msgspec.structs.force_setattr(self, name, check_setting(name, getattr(self, name)))
        dropouts = [f"{flag(name)} {getattr(self, name)}" for name in DROPOUTS if getattr(self, name)]
        if self.resource_profile is not None and dropouts:
            raise InputError(
                f"the profile {self.resource_profile} has no dropout; "
                f"use --model laptop --every 64 {' '.join(dropouts)} in its place"
            )
        if self.momentum is not None and self.optimizer != "muon":
            raise InputError("--momentum is Muon's; add --optimizer muon, or set AdamW's with --beta1")
        if self.patience and 0 in (self.eval_every, self.val_fraction):
            raise InputError("--patience counts validations, and this run makes none")
        if self.sample_prompt and self.eval_every == 0:
            raise InputError("--sample-prompt is answered at each validation, and --eval-every 0 makes none")
        self._check_at_most("min_lr", "lr")
        self._check_at_most("warmup", "steps")
        if self.tokens_per_update is None:
            self._check_at_most("lanes", "every")

    @classmethod
    def of(cls, data: Paths = (), **given: Any) -> "Settings":
        """Settings from a caller's keywords, in which None means the default."""
        named = checked_settings(given)
        for first, second in RIVALS:
            if first in named and second in named:
                raise InputError(f"give {flag(first)} or {flag(second)}, not both")
        if "resource_profile" in named:
            named.setdefault("model", "laptop")
            if "tokens_per_update" not in named:
                named = {"batch": 1, "every": 64} | named
        return cls(data=as_paths(data), **named)

    def replaced(self, **choices: Any) -> "Settings":
        """With these in place of its own, and checked again."""
        return Settings(**msgspec.structs.asdict(self) | choices)

    def resumed(self, **given: Any) -> "Settings":
        """With a resume's changes, in which None means no change."""
        changes = checked_settings(given)
        fixed = sorted(name for name in changes if not FLAGS[name].changeable)
        for name in fixed:
            if name in OF_THE_WEIGHTS:
                raise InputError(f"{flag(name)} is fixed when a run starts; train a new run to change it")
        if fixed:
            raise InputError(
                f"{flag(fixed[0])} is fixed when a run starts; "
                "to change it from here on, use `train --from` in place of `resume`"
            )
        return self.replaced(**changes)

    def within(self, part: str, **chosen: Any) -> dict[str, Any]:
        """The values whose place is a field of this part of the recipe, by that field's name, but those `chosen`."""
        fields = {}
        for name, row in FLAGS.items():
            holder, _, field = (row.place or "").rpartition(".")
            if field and holder == part:
                fields[field] = getattr(self, name)
        return fields | chosen

    def unplaced(self) -> dict[str, Any]:
        """Those that are set, and that a recipe does not hold."""
        values = msgspec.structs.asdict(self) | {"data": list(self.data)}
        return {name: value for name, value in values.items() if value is not None and not FLAGS[name].place}

    def _check_at_most(self, lesser: str, greater: str) -> None:
        low, high = getattr(self, lesser), getattr(self, greater)
        if low is not None and high is not None and low > high:
            raise InputError(f"{flag(lesser)} ({low:,}) must be at most {flag(greater)} ({high:,})")


FLAGS: dict[str, Flag] = {
    name: get_args(hint)[1]
    for name, hint in get_type_hints(Settings, include_extras=True).items()
    if name in Settings.__struct_fields__
}


def usual_eval_every(steps: int) -> int:
    return min(max(round(steps / DEFAULT_VALIDATIONS), 1), DEFAULT_EVAL_EVERY)


def check_setting(name: str, value: object) -> Any:
    """One setting by itself, in the form in which it is kept."""
    return FLAGS[name].check(flag(name), value)


def checked_settings(given: Mapping[str, object]) -> dict[str, Any]:
    """Those that are not None."""
    check_names(given, FLAGS, "setting")
    return {name: check_setting(name, value) for name, value in given.items() if value is not None}
