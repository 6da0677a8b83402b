"""What an `adapter_config.json` says."""

import math
from typing import Any

import msgspec

from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.formats.hugging_face.folder import ADAPTER_CONFIG, Folder, is_hub_id
from gpudrop.model.lora import MOST_RANK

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
