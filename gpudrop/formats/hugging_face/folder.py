"""A model's files, in a folder of this machine or on the Hub, from which they come as they are needed."""

from __future__ import annotations

import importlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from gpudrop.base.errors import InputError
from gpudrop.data.read.hub import fetching
from gpudrop.data.read.text import read_whole

CONFIG = "config.json"
GENERATION = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"  # the only one that some models with a part that sees have
MORE_TEMPLATES = "additional_chat_templates"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
BASE = "base"  # the folder in an adapter's export that holds its base, if that is gpudrop's own
_SMALL = [ADAPTER_CONFIG, CONFIG, GENERATION, TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, TEMPLATE, INDEX]
_SMALL += [PROCESSOR_TEMPLATE, f"{MORE_TEMPLATES}/*.jinja"]
_HUB_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)

Value = TypeVar("Value")


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    """`owner/name` or `owner/name@revision`. A path object, or a name that begins with a folder, is a path."""
    if not isinstance(name, str):
        return False
    match = _HUB_ID.fullmatch(name)
    return match is not None and not os.path.exists(match["owner"])


@dataclass(frozen=True)
class Folder:
    """`path` holds every file, or for a `repository` of the Hub all but the weights."""

    path: Path
    repository: str | None = None

    @classmethod
    def fetch(cls, hub_id: str) -> Folder:
        from huggingface_hub import snapshot_download

        repository, _, revision = hub_id.partition("@")
        with fetching(repository, f"there is no folder {hub_id}, and the Hugging Face Hub did not give it"):
            with _no_progress_bars():
                path = snapshot_download(repository, revision=revision or None, allow_patterns=_SMALL)
            return cls(Path(path), repository)

    @property
    def address(self) -> str:
        """A name for these same files, from any working folder and at any later time."""
        if self.repository:
            return f"{self.repository}@{self.path.name}"
        return str(self.path.absolute())

    def __str__(self) -> str:
        return self.repository or str(self.path)

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path / name)

    def weights_file(self, name: str) -> Path:
        if self.has(name):
            return self.path / name
        if self.repository is None:
            raise InputError(f"{self} has no {name}; gpudrop reads weights from safetensors files only")
        from huggingface_hub import hf_hub_download

        with fetching(self.repository, f"the Hugging Face Hub did not give {name} of {self}"):
            return Path(hf_hub_download(self.repository, name, revision=self.path.name))

    def read(self, name: str, kind: type[Value]) -> Value:
        """A JSON file, where one that is absent counts as `{}`."""
        path = self.path / name
        try:
            text = read_whole(path) if self.has(name) else "{}"
            return msgspec.convert(json.loads(text), kind)
        except InputError:
            raise
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg})") from None
        except (ValueError, OverflowError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(f"cannot read {path}: {error}") from None


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """The client's switch is no context manager in the releases that transformers 4 takes."""
    bars = importlib.import_module("huggingface_hub.utils.tqdm")  # `utils.tqdm` itself names a class
    were_shown = not bars.are_progress_bars_disabled()
    bars.disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            bars.enable_progress_bars()
