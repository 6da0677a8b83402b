"""`--config`: settings in a TOML file, under the names of the flags."""

import glob
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from gpudrop import checks
from gpudrop.data.paths import is_glob
from gpudrop.data.text import BlankError, read_whole
from gpudrop.errors import InputError
from gpudrop.model.config import PRESETS
from gpudrop.runs.settings import RIVALS, AnyPath, Settings, check_names, check_setting

MOST_CHARACTERS = 2**16
_NAMES = (*Settings.__struct_fields__, "out", "stop_after")
_NOT_PATHS = {"model": PRESETS, "tokenizer": ("bytes", "bpe")}


def with_config(config: AnyPath | None, **given: Any) -> dict[str, Any]:
    """The file's settings under those that are given, where None and no data mean not given."""
    given = {name: value for name, value in given.items() if not (value is None or _is_no_data(name, value))}
    stored = {} if config is None else _read(Path(config))
    overruled = {name for rivals in RIVALS if given.keys() & set(rivals) for name in rivals}
    return {name: value for name, value in stored.items() if name not in overruled} | given


def _is_no_data(name: str, value: object) -> bool:
    return name == "data" and isinstance(value, list | tuple) and not value


def _read(path: Path) -> dict[str, Any]:
    try:
        text = read_whole(path, MOST_CHARACTERS)
        table = tomllib.loads(text)
    except BlankError:
        return {}
    except tomllib.TOMLDecodeError as error:
        raise _broken(path, text, str(error)) from None
    except InputError:
        raise
    except (RecursionError, ValueError):
        raise InputError(
            f"{path} nests its values hundreds deep, or has a number with thousands of digits"
        ) from None

    settings: dict[str, Any] = {}
    for key, value in table.items():
        at, name = key, _name(key)
        try:
            check_names([name], _NAMES, "setting")
            if name in settings:
                raise InputError(f"{name} is set twice")
            if name == "shape" and isinstance(value, dict):
                for at, size in value.items():
                    check_setting(name, {_name(at): size})
                value = {_name(field): size for field, size in value.items()}
            settings[name] = _placed(name, _checked(name, value), path.parent)
        except InputError as error:
            raise InputError(f"{path}, line {_line_of(at, text)}: {error}") from None
    return settings


def _name(key: str) -> str:
    return key.removeprefix("--").replace("-", "_")


def _checked(name: str, value: object) -> object:
    if name == "out" and not isinstance(value, str):
        raise InputError(f"--out must be the path of a folder, not {value!r}")
    if name == "stop_after":
        return checks.whole("--stop-after", value)
    if name == "model" and isinstance(value, dict):
        raise InputError("model names a preset or a model to fine-tune; sizes of your own go under [shape]")
    return value if name == "out" else check_setting(name, value)


def _placed(name: str, value: Any, folder: Path) -> Any:
    """Paths count from the file's own folder. A model or a tokenizer that is not there may be on the Hub."""
    if name == "data":
        return [_beside(folder, path) for path in value]
    if name in ("val", "out"):
        return _beside(folder, value)
    if name in _NOT_PATHS and value not in _NOT_PATHS[name] and os.path.exists(_beside(folder, value)):
        return _beside(folder, value)
    return value


def _beside(folder: Path, name: str) -> str:
    path = os.path.expanduser(name)
    return str(Path(glob.escape(str(folder)) if is_glob(path) else folder, path))


def _line_of(key: str, text: str) -> int:
    found = re.search(rf"""^[^#\n]*?(?<![\w-]){re.escape(key)}["']?[ \t]*[=.\]]""", text, re.MULTILINE)
    return text.count("\n", 0, found.start() if found else 0) + 1


def _broken(path: Path, text: str, message: str) -> InputError:
    cause, _, place = message.partition(" (at ")
    lines = text.split("\n")
    line = int(found[1]) if (found := re.match(r"line (\d+)", place)) else len(text.rstrip().split("\n"))
    hint = "; put a path with backslashes in single quotes" if "\\" in lines[line - 1] else ""
    return InputError(
        f"{path}, line {line}: this is not valid TOML ({cause}): {lines[line - 1][:80]!r}{hint}"
    )
