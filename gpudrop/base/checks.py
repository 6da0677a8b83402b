"""Checks of single arguments, so that every refusal reads alike. Nothing heavy is imported."""

import difflib
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, Literal

import msgspec

from gpudrop.base.errors import InputError

AnyPath = str | os.PathLike[str]
Paths = AnyPath | Sequence[AnyPath]


def whole(name: str, value: object, *, least: int = 1, most: int | None = None) -> int:
    """Return `value` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    bounds = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
    raise InputError(f"{name} must be a whole number {bounds}, not {value!r}")


def real(
    name: str,
    value: object,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
) -> float:
    """Return `value` as a float, if it is finite and within the bounds that are given."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if (
            math.isfinite(number)
            and (least is None or number >= least)
            and (above is None or number > above)
            and (most is None or number <= most)
            and (below is None or number < below)
        ):
            return number
    bounds = {"at least": least, "above": above, "at most": most, "below": below}
    wanted = " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)
    raise InputError(f"{name} must be a finite number{wanted and ' that is '}{wanted}, not {value!r}")


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value`, if it is among `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def instance(name: str, value: object, kind: type) -> None:
    """Refuse anything but an object of one of gpudrop's classes."""
    if not isinstance(value, kind):
        found = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise InputError(f"{name} must be a gpudrop.{kind.__name__}, not a {found}")


def switch(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise InputError(f"{name} must be true or false, not {value!r}")


def flag(name: str) -> str:
    """How the command line spells a setting."""
    return "--" + name.replace("_", "-")


def check_names(names: Iterable[str], known: Collection[str], kind: str) -> None:
    if unknown := set(names) - set(known):
        name = min(unknown)
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise InputError(f"there is no {kind} {name!r}; the nearest is {nearest!r}")


def as_paths(data: Paths) -> tuple[str, ...]:
    """One path or several."""
    listed = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return tuple(path("the data", item) for item in listed)


def path(name: str, value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    raise InputError(f"{name} must be the path of a text file, not {value!r}")


TemplateOptions = Mapping[str, Any] | Sequence[str] | str


def template_options(given: object) -> dict[str, Any]:
    """From a mapping, or from texts of the form NAME=VALUE, where a value that is not JSON is text."""
    if isinstance(given, Mapping):
        given = [f"{name}={json.dumps(value, default=str)}" for name, value in given.items()]
    if not isinstance(given, list | tuple):
        given = [given]
    options: dict[str, Any] = {}
    for pair in given:
        name, sign, text = str(pair).partition("=")
        if not (sign and name.isidentifier()) or re.search("[\ud800-\udfff]", text):
            raise InputError(
                f"--template-option takes NAME=VALUE, such as enable_thinking=false, not {pair!r}"
            )
        if name in ("messages", "tools", "add_generation_prompt"):
            raise InputError(f"--template-option cannot set {name}, which comes from the chat")
        options[name] = {"True": True, "False": False, "None": None}.get(text, text)
        with suppress(msgspec.DecodeError, RecursionError):
            options[name] = msgspec.json.decode(text)
    return options


# A number N lies between the last two: the first N blocks are as under "block", and the others as under "cheap".
Recompute = Literal["none", "cheap", "block"] | int
NAMED_LEVELS: tuple[Recompute, ...] = ("none", "cheap", "block")  # each keeps less than the one before


def as_level(name: str, given: object) -> Recompute:
    """A number may be given as text, as a flag's is."""
    if isinstance(given, Integral | str):
        text = str(given)
        if re.fullmatch(r"[0-9]{1,9}", text):
            return int(text)
        for level in NAMED_LEVELS:
            if text == level:
                return level
    raise InputError(f"{name} must be one of none, cheap and block, or a number of blocks, not {given!r}")


def recomputed_blocks(level: Recompute, blocks: int) -> int:
    """How many of so many blocks run again in backward."""
    if isinstance(level, int):
        return min(level, blocks)
    return blocks if level == "block" else 0
