"""What each setting may be, and how its text is read. Nothing heavy is imported, as the command line needs this."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from gpudrop import checks
from gpudrop.backend.offload.parts import GivenOffload, Offload, as_offload, spelled
from gpudrop.dropout.probability import probability
from gpudrop.errors import InputError
from gpudrop.levels import as_level

AnyPath = str | os.PathLike[str]
Paths = AnyPath | Sequence[AnyPath]


def flag(name: str) -> str:
    """How the command line spells a setting."""
    return "--" + name.replace("_", "-")


def check_names(names: Iterable[str], known: Collection[str], kind: str) -> None:
    if unknown := set(names) - set(known):
        name = min(unknown)
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise InputError(f"there is no {kind} {name!r}; the nearest is {nearest!r}")


def check_setting(name: str, value: object) -> Any:
    """One setting by itself, in the form in which it is kept."""
    return _CHECKS[name](flag(name), value)


def as_paths(data: Paths) -> tuple[str, ...]:
    """One path or several."""
    listed = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return tuple(_path("the data", item) for item in listed)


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


def _path(name: str, value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    raise InputError(f"{name} must be the path of a text file, not {value!r}")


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
    "val": _path,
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
