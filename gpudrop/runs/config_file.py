"""`--config`: settings in a TOML file, under the names of the flags."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, check_names
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.snapshots import folder_of
from gpudrop.data.read import hub
from gpudrop.data.read.text import BlankError, read_whole
from gpudrop.flags import FLAGS, RIVALS, check_setting
from gpudrop.model.config import PRESETS
from gpudrop.model.sizes import FIELDS

MOST_CHARACTERS = 2**16
# Keywords of `train` that a run does not store.
NOT_SETTINGS = ("out", "stop_after", "code", "profile", "from_run")
_NAMES = (*FLAGS, *NOT_SETTINGS)
_SIZES = {*FIELDS}
# What other trainers call these. The name that is nearest in spelling would be a wrong one.
_OTHER_NAMES = {
    "lr": ("learning_rate",),
    "steps": ("max_iters",),
    "context": ("block_size", "max_length", "max_seq_length", "seq_len"),
    "every": ("gradient_accumulation_steps",),
    "clip": ("max_grad_norm",),
    "width": ("d_model", "dim", "hidden_size", "n_embd"),
    "ffn_width": ("intermediate_size",),
}
_PATHS = {
    "out": "--out must be the path of a folder",
    "code": "--code must be the path of a file",
    "from_run": "--from must be the path of a run",
}
_NOT_PATHS = {"model": PRESETS, "base": (), "tokenizer": ("bytes", "bpe")}
_BACKSLASHES = "; put a path with backslashes in single quotes"


def with_config(config: AnyPath | None, **given: Any) -> dict[str, Any]:
    """The file's settings under those that are given, where None and no data mean not given."""
    given = {name: value for name, value in given.items() if not (value is None or _is_no_data(name, value))}
    if config is None:
        return given
    stored = _read(Path(config))
    overruled = {name for rivals in RIVALS if given.keys() & set(rivals) for name in rivals}
    return {name: value for name, value in stored.items() if name not in overruled} | given


def _is_no_data(name: str, value: object) -> bool:
    return name == "data" and isinstance(value, list | tuple) and not value


def _read(path: Path) -> dict[str, Any]:
    try:
        text = read_whole(path, MOST_CHARACTERS)
    except BlankError:
        return {}
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = _BACKSLASHES if "\\" in text else ""
        raise InputError(f"{path} is not valid TOML: {error}{hint}") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{path} nests its values hundreds deep, or has a number with thousands of digits"
        ) from None

    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = _name(key)
        try:
            _check_top(name, value)
            if name in settings:
                raise InputError(f"{name} is set twice")
            if name == "shape" and isinstance(value, dict):
                value = {_name(field): size for field, size in value.items()}
                for field in value:
                    _check_size(field)
            settings[name] = _placed(name, _checked(name, value), path.parent)
        except InputError as error:
            raise InputError(f"{path}, at {key!r}: {error}") from None
    return settings


def _name(key: str) -> str:
    name = key.removeprefix("--").replace("-", "_")
    if name == "from":
        return "from_run"
    return name


def _check_top(name: str, value: object) -> None:
    _check_other_names(name)
    if name in _NAMES:
        return
    if name in _SIZES:
        raise InputError(f"{name} is a field of a shape; put it under [shape]")
    if isinstance(value, dict) and any(_name(key) in {*_NAMES} - _SIZES for key in value):
        raise InputError(f"there is no table [{name}]; settings go at the top, and sizes under [shape]")
    check_names([name], _NAMES, "setting")


def _check_size(name: str) -> None:
    _check_other_names(name)
    if name in _NAMES and name not in _SIZES:
        raise InputError(f"{name} is not a field of a shape; put it above [shape]")


def _check_other_names(name: str) -> None:
    for ours, others in _OTHER_NAMES.items():
        if name in others:
            raise InputError(f"there is no setting {name!r}; here it is called {ours!r}")


def _checked(name: str, value: object) -> object:
    if name in _PATHS and not isinstance(value, str):
        raise InputError(f"{_PATHS[name]}, not {value!r}")
    if name == "stop_after":
        return checks.whole("--stop-after", value)
    if name == "profile":
        return checks.switch("--profile", value)
    if name == "model" and isinstance(value, dict):
        raise InputError("model names a preset or a model to fine-tune; sizes of your own go under [shape]")
    if name in NOT_SETTINGS:
        return value
    return check_setting(name, value)


def _placed(name: str, value: Any, folder: Path) -> Any:
    """Paths count from the file's own folder. A model or a tokenizer that is not there may be on the Hub."""
    if name == "data":
        return [_beside(folder, path) for path in value]
    if name in ("val", "chat_template") or name in _PATHS:
        return _beside(folder, value)
    if (name == "objective" and value.endswith(".py")) or (name == "reward" and value != "exact"):
        return _beside(folder, value)
    if name in _NOT_PATHS and value not in _NOT_PATHS[name]:
        beside = _beside(folder, value)
        if os.path.exists(folder_of(beside)):
            return beside
    return value


def _beside(folder: Path, name: str) -> str:
    """Joined as text, since a `Path` would make the folder `./tiny` into the name of a preset."""
    if hub.is_address(name):
        return name
    if re.search(r"[\b\t\n\f\r]", name):  # what TOML makes of "data\train.txt"
        raise InputError(f"the path reads as {name!r}, with a control character{_BACKSLASHES}")
    return os.path.join(folder if folder.parts else "", os.path.expanduser(name))
