"""All that decides a run. The command line makes its flags from these fields, so nothing heavy is imported."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta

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
DEFAULT_TUNING_CONTEXT = 1024
DEFAULT_TUNING_EPOCHS = 3
DEFAULT_BPE_SIZE = 4096  # for a preset whose own vocabulary is smaller
DEFAULT_VAL_FRACTION = 0.1
DEFAULT_VAL_TOKENS = 2**17  # the most that is held out unasked, so that evaluating a large corpus stays quick
DEFAULT_WARMUP = 100
DEFAULT_MUON_WARMUP = 10
DEFAULT_SAVE_MINUTES = 10
DEFAULT_DIFF_SECONDS = 60.0
DEFAULT_SAMPLE_TOKENS = 300
DEFAULT_ANSWER_TOKENS = 1024
DEFAULT_PREVIEWS = 5

# Every other setting defines the bits, and is fixed when a run starts. These change only speed, memory or what is
# kept, so a resume may be given them anew. The device alone can change a bit, and that is drift.
CHANGEABLE = (
    "eval_every",
    "save_every",
    "keep",
    "device",
    "recompute",
    "offload",
    "memory",
    "host_memory",
    "cut",
)
PATHS = ("data", "val")  # where the data lies; a run is held to what it says
LORA = ("lora", "lora_alpha", "lora_dropout", "lora_targets", "quantize")
SITES = ("attention_dropout", "embedding_dropout")
DROPOUTS = ("dropout", *SITES)
# These say what the weights are, so a branch keeps its parent's. It may change any other setting.
OF_THE_WEIGHTS = ("model", "shape", "freeze", "tokenizer", "lora", "lora_alpha", "lora_targets", "quantize")
RIVALS = (
    ("steps", "epochs"),
    ("val", "val_fraction"),
    ("tokens_per_update", "every"),
)  # each says it two ways

TEXT_FIELD_HELP = "The field of each record to take as its text. By default the usual layouts are found."
PROMPT_FIELD_HELP = "The field of each record that holds its prompt, which is not learned."
COMPLETION_FIELD_HELP = "The field of each record that holds the answer to its prompt."
ENCODING_HELP = "Of files with no byte-order mark, such as cp1252 for Excel's. By default UTF-8."
CONTEXT_HELP = (
    f"Tokens in a row. By default the model's, and at most {DEFAULT_TUNING_CONTEXT:,} of an imported one."
)
QUANTIZE_HELP = "nf4 keeps the frozen matrices in 4 bits."
OFFLOAD_HELP = (
    f"What a card keeps on the host, which changes no bit: auto, none, all, or some of {', '.join(PARTS)}. "
    "By default auto, which takes what it must."
)
HOST_MEMORY_HELP = (
    "The host's budget for --offload, such as 24GB. By default 7/8 of the memory that can be pinned."
)
DEVICE_HELP = "auto, cuda or cpu."
DTYPE_HELP = "float64, float32, bfloat16 or float16. By default float32 on the CPU, and 16 bits on a GPU."
DATA_TOPIC = "Data"


def _topic(title: str) -> Callable[[str], Meta]:
    """Describes a flag, which `--help` then lists under this heading."""
    return lambda description: Meta(title=title, description=description)


_model, _adapters, _data = _topic("Model"), _topic("Adapters"), _topic(DATA_TOPIC)
_updates, _optimizer, _dropout = _topic("Updates"), _topic("Optimizer"), _topic("Dropout and seed")
_saving, _device = _topic("Validation and snapshots"), _topic("Device and memory")


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A default of None depends on the model, the data or the device. A run stores the value that it chose."""

    data: tuple[str, ...] = ()
    model: Annotated[
        str,
        _model(
            "A preset (tiny, laptop, production, bridge or reference), or a model to fine-tune: "
            "a run, a folder or a Hugging Face id."
        ),
    ] = "tiny"
    shape: dict[str, Any] | None = None  # changes to a preset, by `DecoderConfig`'s names
    freeze: Annotated[
        list[str] | None,
        _model("Weights to leave as they are, such as embedding or 'blocks.[0-3]'. It may be repeated."),
    ] = None
    lora: Annotated[
        int | None, _adapters("Train adapters of this rank, such as 16, and freeze the model.")
    ] = None
    lora_alpha: Annotated[
        float | None, _adapters("Scales the adapters by this over the rank. By default the rank.")
    ] = None
    lora_dropout: Annotated[float | None, _adapters("The dropout probability of the adapters' inputs.")] = (
        None
    )
    lora_targets: Annotated[
        str | None,
        _adapters("The matrices to adapt, such as query,value. By default those of every linear layer."),
    ] = None
    quantize: Annotated[str | None, _adapters(f"With adapters, {QUANTIZE_HELP}")] = None
    tokenizer: Annotated[
        str | None,
        _data(
            "bytes, bpe (trained on the data), a tokenizer.json, or a model that has one. "
            "By default bytes, for laptop bpe, and in a fine-tune the model's own."
        ),
    ] = None
    text_field: Annotated[str | None, _data(TEXT_FIELD_HELP)] = None
    prompt_field: Annotated[str | None, _data(PROMPT_FIELD_HELP)] = None
    completion_field: Annotated[str | None, _data(COMPLETION_FIELD_HELP)] = None
    encoding: Annotated[str | None, _data(ENCODING_HELP)] = None
    val: Annotated[str | None, _data("Data to validate on, in place of a held-out tail.")] = None
    val_fraction: Annotated[
        float | None,
        _data(
            "The share of the data, at its end, that is held out; 0 for none. "
            f"By default {DEFAULT_VAL_FRACTION}, up to {DEFAULT_VAL_TOKENS:,} tokens."
        ),
    ] = None
    context: Annotated[int | None, _data(CONTEXT_HELP)] = None
    batch: Annotated[int | None, _updates("Rows in a microbatch. By default the preset's.")] = None
    every: Annotated[int, _updates("Microbatches in an update.")] = 1
    tokens_per_update: Annotated[
        int | None,
        _updates("Tokens in an update, in place of --every. --batch is then the largest that fits."),
    ] = None
    lanes: Annotated[
        int | None, _updates("Runs of microbatches that an update sums apart. By default --every, up to 8.")
    ] = None
    steps: Annotated[
        int | None,
        _updates(
            f"Updates to make. By default {DEFAULT_STEPS}, and at most {DEFAULT_TUNING_EPOCHS} epochs of a fine-tune."
        ),
    ] = None
    epochs: Annotated[int | None, _updates("Passes over the data, in place of --steps.")] = None
    optimizer: Annotated[
        str,
        _optimizer(
            "adamw, or muon: the blocks' matrices take Muon, which needs fewer updates and less memory."
        ),
    ] = "adamw"
    lr: Annotated[
        float | None,
        _optimizer(
            f"The peak learning rate. By default {DEFAULT_LR}, {DEFAULT_TUNING_LR} in a fine-tune, "
            f"and {DEFAULT_LORA_LR} with adapters. A new model with Muon takes {DEFAULT_MUON_LR} * sqrt(128 / width)."
        ),
    ] = None
    schedule: Annotated[
        str | None,
        _optimizer(
            "How the rate falls after the warm-up: cosine, linear, constant, or wsd (constant, then linear "
            "in the last fifth). By default cosine, and linear with Muon."
        ),
    ] = None
    min_lr: Annotated[
        float | None,
        _optimizer("The rate at the last update. By default a tenth of --lr after a cosine, else 0."),
    ] = None
    warmup: Annotated[
        int | None,
        _optimizer(
            f"Updates in which the rate rises. By default a tenth of all, up to {DEFAULT_WARMUP}, "
            f"or {DEFAULT_MUON_WARMUP} with Muon."
        ),
    ] = None
    beta1: Annotated[float, _optimizer("AdamW's decay of the mean gradient.")] = 0.9
    beta2: Annotated[float, _optimizer("AdamW's decay of the mean squared gradient.")] = 0.99
    momentum: Annotated[
        float | None, _optimizer(f"Muon's decay of the mean gradient. By default {DEFAULT_MOMENTUM}.")
    ] = None
    weight_decay: Annotated[float, _optimizer("The decay of the weights. Gains are exempt.")] = 0.1
    clip: Annotated[float, _optimizer("A ceiling on the gradient norm; 0 for none.")] = 1.0
    dropout: Annotated[
        float | str,
        _dropout(
            "The dropout probability of each block's two branches, or a schedule of UPDATE:P, such as 1:0,500:0.1."
        ),
    ] = 0.0
    attention_dropout: Annotated[float | str, _dropout("The same, of attention's probabilities.")] = 0.0
    embedding_dropout: Annotated[float | str, _dropout("The same, of the embedding's output.")] = 0.0
    seed: Annotated[int, _dropout("Seeds the weights, the data order and the dropout.")] = 0
    eval_every: Annotated[
        int, _saving("Validate after this many updates, and after the last; 0 for never.")
    ] = 250
    save_every: Annotated[
        int | None,
        _saving(
            f"Save after this many updates; 0 for never. By default every {DEFAULT_SAVE_MINUTES} minutes."
        ),
    ] = None
    keep: Annotated[int, _saving("Snapshots to keep, besides the best by validation loss.")] = 2
    device: Annotated[str, _device(DEVICE_HELP)] = "auto"
    dtype: Annotated[str | None, _device(DTYPE_HELP)] = None
    recompute: Annotated[
        str | None,
        _device(
            "none, cheap, block or a number of blocks. It saves memory, and changes no bit. "
            "By default the least that fits."
        ),
    ] = None
    offload: Annotated[str | None, _device(OFFLOAD_HELP)] = None
    memory: Annotated[
        str | None, _device("The budget, such as 6GB or 500MB. By default the card's total, less 1.25 GB.")
    ] = None
    host_memory: Annotated[str | None, _device(HOST_MEMORY_HELP)] = None
    cut: Annotated[
        str | None,
        _device(
            "With two ranks: blocks such as 4:8 (4 to 7) that live on the second, or none. It changes no bit."
        ),
    ] = None
    resource_profile: Annotated[
        str | None,
        _device("8gb-gpu-core: the laptop model at 64 x 1 x 512 tokens, with a limit on each part."),
    ] = None

    @classmethod
    def of(cls, data: Paths = (), **given: Any) -> Settings:
        """Settings from a caller's keywords, in which None means the default."""
        named = cls._named(given)
        for first, second in RIVALS:
            if first in named and second in named:
                raise InputError(f"give {flag(first)} or {flag(second)}, not both")
        if "resource_profile" in named:
            shape = {} if "tokens_per_update" in named else {"batch": 1, "every": 64}
            named = {"model": "laptop", **shape, **named}
        return cls(data=as_paths(data), **named)

    def changed(self, **given: Any) -> Settings:
        """These settings with a resume's changes, in which None means no change."""
        changes = self._named(given)
        if fixed := changes.keys() - set(CHANGEABLE):
            if of_the_weights := fixed.intersection(OF_THE_WEIGHTS):
                raise InputError(
                    f"{flag(min(of_the_weights))} is fixed when a run starts; train a new run to change it"
                )
            raise InputError(
                f"{flag(min(fixed))} is fixed when a run starts; "
                "to change it from here on, use `train --from` in place of `resume`"
            )
        return Settings(**msgspec.structs.asdict(self) | changes)

    @classmethod
    def checked(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Those that are not None, each by itself, in the form in which it is kept."""
        return {name: check_setting(name, value) for name, value in cls._named(given).items()}

    @classmethod
    def _named(cls, given: dict[str, Any]) -> dict[str, Any]:
        check_names(given, cls.__struct_fields__, "setting")
        return {name: value for name, value in given.items() if value is not None}

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if (value := getattr(self, name)) is not None:
                msgspec.structs.force_setattr(self, name, check_setting(name, value))
        dropouts = [f"{flag(name)} {p}" for name in DROPOUTS if (p := getattr(self, name))]
        if self.resource_profile is not None and dropouts:
            raise InputError(
                f"the profile {self.resource_profile} has no dropout; "
                f"use --model laptop --every 64 {' '.join(dropouts)} in its place"
            )
        if self.momentum is not None and self.optimizer != "muon":
            raise InputError("--momentum is Muon's; add --optimizer muon, or set AdamW's with --beta1")
        pairs = [("min_lr", "lr"), ("warmup", "steps")] + [("lanes", "every")] * (
            self.tokens_per_update is None
        )
        for lesser, greater in pairs:
            low, high = getattr(self, lesser), getattr(self, greater)
            if low is not None and high is not None and low > high:
                raise InputError(f"{flag(lesser)} ({low:,}) must be at most {flag(greater)} ({high:,})")


def check_setting(name: str, value: object) -> Any:
    """One setting by itself, in the form in which it is kept."""
    return _CHECKS[name](flag(name), value)


def memory_bytes(text: str, name: str = "--memory") -> int:
    """Units are powers of 1,024. A bare number is GB if it is under 1,024, and bytes from there on."""
    if match := re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([kmgt]?)(?:i?b)?)", text.strip().lower()):
        bare = text.strip()[-1].isdigit()
        unit = "g" if bare and float(match[1]) < 1024 else match[2]
        if nbytes := int(float(match[1]) * 1024 ** " kmgt".index(unit or " ")):
            return nbytes
    raise InputError(f"{name} must be a size such as 6GB, 7.5GB or 500MB, not {text!r}")


def offload_parts(given: GivenOffload | None) -> Offload | None:
    """None if they are the planner's to choose."""
    return None if given is None or given == "auto" else as_offload(given, "auto, none")


def cut_blocks(text: str | None) -> range | None:
    if text is None or text == "none":
        return None
    if (match := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", text)) and int(match[1]) < int(match[2]):
        return range(int(match[1]), int(match[2]))
    raise InputError(f"--cut must be none, or a run of blocks such as 4:8 for 4 to 7, not {text!r}")


def check_cut(text: object, ranks: int) -> None:
    """A cut that is asked for needs its two ranks. One that a run has stored waits until it has them again."""
    if text is not None and cut_blocks(str(text)) and ranks != 2:
        raise InputError(f"--cut takes two ranks, not {ranks}; launch it with `mpiexec -n 2`")


def _cut(name: str, value: object) -> str:
    cut_blocks(str(value))
    return str(value)


def _memory(name: str, value: object) -> str:
    memory_bytes(str(value), name)
    return str(value)


def _offload(name: str, value: GivenOffload) -> str:
    parts = offload_parts(value)
    return "auto" if parts is None else spelled(parts)


def _name(name: str, value: object) -> str:
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        return os.fspath(value)
    raise InputError(f"{name} must be a name or a path, not {value!r}")


def _shape(name: str, value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise InputError(f"a shape is a table of sizes, such as width = 256, not {value!r}")
    from gpudrop.model import sizes

    check_names(value, sizes.FIELDS, "field of a shape")
    if "layers" in value:
        checks.whole("layers", value["layers"], most=1024)
    return {
        field: msgspec.json.decode(msgspec.json.encode(sizes.checked(field, size)))
        for field, size in value.items()
    }


def _names(name: str, value: object) -> str:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(one, str) for one in names):
        raise InputError(f"{name} takes names, such as query,value, not {value!r}")
    return ",".join(names)


def _probability(name: str, value: object) -> float | str:
    if isinstance(value, str):  # as all is on the command line
        with suppress(ValueError):
            value = float(value)
    found = probability(name, value)
    return found if isinstance(found, float) else str(found)


def _globs(name: str, value: object) -> list[str] | None:
    globs = [value] if isinstance(value, str) else value
    if not isinstance(globs, list | tuple) or not all(isinstance(glob, str) for glob in globs):
        raise InputError(
            f"{name} takes patterns for the names of weights, such as 'blocks.0.*', not {value!r}"
        )
    return list(globs) or None


_count = partial(checks.whole, most=2**31 - 1)
_share = partial(checks.real, least=0, below=1)
_size = partial(checks.real, least=0)
_positive = partial(checks.real, above=0)

# The choices of a name are checked by the code that knows them.
_CHECKS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(("model", "tokenizer", "device", "dtype"), _name),
    **dict.fromkeys(("text_field", "prompt_field", "completion_field", "encoding"), _name),
    "data": lambda name, data: as_paths(data),
    "shape": _shape,
    "freeze": _globs,
    "lora": _count,
    "lora_alpha": _positive,
    "lora_dropout": _share,
    "lora_targets": _names,
    "quantize": partial(checks.one_of, choices=["nf4"]),
    "val": checks.path,
    "recompute": lambda name, level: str(as_level(name, level)),
    "offload": _offload,
    "memory": _memory,
    "host_memory": _memory,
    "cut": _cut,
    "resource_profile": partial(checks.one_of, choices=["8gb-gpu-core"]),
    "optimizer": partial(checks.one_of, choices=["adamw", "muon"]),
    "lr": _positive,
    "schedule": partial(checks.one_of, choices=["cosine", "linear", "constant", "wsd"]),
    "seed": partial(checks.whole, least=0, most=2**64 - 1),
    **dict.fromkeys(
        ("context", "batch", "every", "tokens_per_update", "lanes", "steps", "epochs", "keep"), _count
    ),
    **dict.fromkeys(("warmup", "eval_every", "save_every"), partial(_count, least=0)),
    **dict.fromkeys(("val_fraction", "beta1", "beta2", "momentum"), _share),
    **dict.fromkeys(("dropout", "attention_dropout", "embedding_dropout"), _probability),
    **dict.fromkeys(("min_lr", "weight_decay", "clip"), _size),
}
