"""Stored records: reading one strictly, naming one by a hash, and telling two apart."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import msgspec

from gpudrop.base.errors import InputError

Json = dict[str, Any]
Stored = TypeVar("Stored")


class Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of stored structs. A field that we do not know may change the result, so it is never ignored."""


class Difference(NamedTuple):
    """A fact that one side lacks is None there."""

    name: str
    first: object
    second: object


@contextmanager
def blaming(path: object) -> Iterator[None]:
    """Whatever is wrong with a record is told as a fault of its file."""
    try:
        yield
    except (msgspec.ValidationError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def version_of(stored: Json, newest: int) -> int:
    version = stored.get("version")
    if type(version) is not int or version < 1:
        raise InputError("it has no format version")
    if version > newest:
        raise InputError(f"it has format version {version}, which needs a newer gpudrop")
    return version


def decode(stored: Json, kind: type[Stored]) -> Stored:
    decoded = msgspec.convert(stored, kind)
    _check_known(stored, decoded)
    return decoded


def digest(record: object) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:32]


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> list[Difference]:
    pairs = (Difference(name, first.get(name), second.get(name)) for name in {**first, **second})
    return [pair for pair in pairs if pair.first != pair.second]


def then_and_now(found: Iterable[Difference]) -> str:
    return "; ".join(f"{name} was {then} and is now {now}" for name, then, now in found)


def _check_known(stored: object, decoded: object) -> None:
    """msgspec refuses the unknown fields of a struct, but passes over those of a dataclass."""
    if not isinstance(stored, dict) or isinstance(decoded, dict):
        return
    for name, value in stored.items():
        if dataclasses.is_dataclass(decoded) and name not in decoded.__dataclass_fields__:
            raise InputError(f"it has the unknown field `{name}`")
        _check_known(value, getattr(decoded, name))
