"""`run.json`. Its structs are its own, so that nothing changes the format by accident."""

from pathlib import Path

import msgspec
from msgspec.structs import asdict

from gpudrop.base import records
from gpudrop.base.disk import encode_json, read_json, write_whole
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json, Strict
from gpudrop.checkpoints.record import Environment, Parent, Record, Resumption, Source, Split
from gpudrop.data.packing import Packing
from gpudrop.data.tokenize.tokenizer import Description
from gpudrop.flags import LORA, SITES, Settings
from gpudrop.model.code import Stamp
from gpudrop.model.files import Adaptation, Base, StoredConfig, config_from_1


class _Settings(Strict, frozen=True):
    """None has a default. A new one takes a new version, whose migration says what older runs really had."""

    data: tuple[str, ...]
    model: str
    shape: Json | None
    freeze: list[str] | None
    lora: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    lora_targets: str | None
    quantize: str | None
    tokenizer: str | None
    text_field: str | None
    prompt_field: str | None
    completion_field: str | None
    encoding: str | None
    val: str | None
    val_fraction: float | None
    context: int | None
    batch: int | None
    every: int
    tokens_per_update: int | None
    lanes: int | None
    steps: int | None
    epochs: int | None
    optimizer: str
    lr: float | None
    schedule: str | None
    min_lr: float | None
    warmup: int | None
    beta1: float
    beta2: float
    momentum: float | None
    weight_decay: float
    clip: float
    dropout: float | str
    attention_dropout: float | str
    embedding_dropout: float | str
    seed: int
    eval_every: int
    save_every: int | None
    keep: int
    device: str
    dtype: str | None
    recompute: str | None
    offload: str | None
    memory: str | None
    host_memory: str | None
    cut: str | None
    resource_profile: str | None


class _Record(Strict, frozen=True):
    version: int
    identity: str
    settings: _Settings
    config: StoredConfig
    code: Stamp | None
    dropout: dict[str, str | int]
    parent: Parent | None
    base: Base | None
    adaptation: Adaptation | None
    selects_targets: bool
    tokenizer: Description
    sources: tuple[Source, ...]
    training: Split
    validation: Split | None
    reading: int
    packing: Packing
    environment: Environment
    resumes: tuple[Resumption, ...]


def _from_1(record: Json) -> Json:
    """Version 1 had no code and froze nothing. It could leave out what was unset, and its arithmetic was the first."""
    unset = dict.fromkeys(
        (
            "shape",
            "freeze",
            *LORA,
            "text_field",
            "prompt_field",
            "completion_field",
            "encoding",
            "tokens_per_update",
            "momentum",
            "recompute",
            "offload",
            "memory",
            "host_memory",
            "cut",
            "resource_profile",
        )
    )
    first = {"arithmetic": "revision 1"}
    resumes = [
        one | {"environment": records.with_defaults(one.get("environment"), first)}
        for one in msgspec.convert(record.get("resumes", []), list[Json])
    ]
    return (
        {"base": None}
        | record
        | {
            "settings": records.with_defaults(
                record.get("settings"),
                unset | dict.fromkeys(SITES, 0.0) | {"optimizer": "adamw", "schedule": "cosine"},
            ),
            "config": config_from_1(record.get("config")),
            "code": None,
            "parent": None,
            "adaptation": None,
            "selects_targets": False,
            "reading": 1,
            "packing": Packing.IN_ORDER.value,
            "environment": records.with_defaults(record.get("environment"), first),
            "resumes": resumes,
        }
    )


_MIGRATIONS = [_from_1]
VERSION = records.newest(_MIGRATIONS)


def read_record(path: Path) -> Record:
    stored = records.decode(read_json(path, object), _Record, _MIGRATIONS, path)
    try:
        parts: Json = {"settings": Settings(**asdict(stored.settings)), "config": stored.config.config()}
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    return Record(**asdict(stored) | parts)


def write_record(path: Path, record: Record) -> None:
    parts: Json = {"settings": _Settings(**asdict(record.settings)), "config": StoredConfig.of(record.config)}
    write_whole(path, encode_json(_Record(**asdict(record) | parts)))
