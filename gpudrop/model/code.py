"""A user's own model: a file with a `build` function, or such a function."""

import hashlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from gpudrop.base.errors import InputError
from gpudrop.base.records import Strict

Build = Callable[[Any], object]
GivenCode = str | os.PathLike[str] | Build


class Stamp(Strict, frozen=True):
    """What is stored of the code. Its name is only for people to read, and nothing ever runs it by that."""

    name: str
    hash: str
    parameters: int  # of the model that it built


class File:
    """It is read once, and other ranks are sent its text."""

    def __init__(self, path: str, source: str) -> None:
        self.path, self._source = path, source

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return File, (self.path, self._source)

    def name_and_hash(self, layers: Iterable[object]) -> tuple[str, str]:
        return Path(self.path).name, _hashed(self._source)

    @cached_property
    def module(self) -> ModuleType:
        """This runs it."""
        module = ModuleType(f"gpudrop_code_{_hashed(self._source)}")
        module.__file__ = self.path
        sys.modules[module.__name__] = module
        folder = str(Path(self.path).absolute().parent)
        sys.path.append(folder)  # so that it finds its neighbours
        try:
            exec(compile(self._source, self.path, "exec"), vars(module))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f" at line {frame.lineno}" for frame in frames if frame.filename == self.path]
            where = "".join(lines[-1:])
            raise InputError(f"{self.path} failed{where}: {type(error).__name__}: {error}") from error
        finally:
            sys.path.remove(folder)
        return module

    @cached_property
    def build(self) -> Build:
        build: Build | None = vars(self.module).get("build")
        if not callable(build):
            raise InputError(
                f"{self.path} has no function `build(config)`, which should return the model's layers"
            )
        return build


class Function:
    """The `build` of a module is stamped as its file is. A script or a notebook holds much else, and changes."""

    def __init__(self, build: Build) -> None:
        self.build = build

    def name_and_hash(self, layers: Iterable[object]) -> tuple[str, str]:
        module = inspect.getmodule(self.build)
        if module and module.__name__ != "__main__" and vars(module).get("build") is self.build:
            return read_code(inspect.getfile(module)).name_and_hash(layers)
        kinds = dict.fromkeys(kind for layer in layers for kind in type(layer).__mro__)
        theirs = [kind for kind in kinds if kind.__module__.partition(".")[0] not in ("gpudrop", "builtins")]
        methods = [method for kind in theirs for method in vars(kind).values() if inspect.isfunction(method)]
        return _name(self.build), _hashed(_source(self.build) + "".join(map(_source, methods)))


Code = File | Function


def as_code(given: GivenCode | Code | None) -> Code | None:
    """Nothing is run yet."""
    if given is None or isinstance(given, Code):
        return given
    if isinstance(given, str | os.PathLike):
        return read_code(os.fspath(given))
    if callable(given):
        return Function(given)
    raise InputError(f"--code must be a Python file, or a function that builds the model, not {given!r}")


def read_code(path: str) -> File:
    try:
        return File(path, decode_source(Path(path).read_bytes()))
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the code in {path}: {cause}") from error


def _source(function: Build) -> str:
    with suppress(OSError, TypeError):  # typed at a prompt, or not a plain function
        return inspect.getsource(function)
    return _name(function)


def _name(function: Build) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def _hashed(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()
