"""Stored records: reading one of any version, naming one by a hash, and telling two apart."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from gpudrop.base.errors import InputError

Json = dict[str, Any]
Migration = Callable[[Json], Json]
Stored = TypeVar("Stored")


class Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of stored structs. A field that we do not know may change the result, so it is never ignored."""


def newest(migrations: Sequence[Migration]) -> int:
    return len(migrations) + 1


def decode(stored: object, kind: type[Stored], migrations: Sequence[Migration], path: object) -> Stored:
    try:
        record = msgspec.convert(stored, Json)
        version = record.get("version")
        if type(version) is not int or version < 1:
            raise InputError(f"cannot read {path}: it has no format version")
        if version > newest(migrations):
            raise InputError(f"{path} has format version {version}, which needs a newer gpudrop")
        for migration in migrations[version - 1 :]:
            record = migration(record)
        return msgspec.convert(record | {"version": newest(migrations)}, kind)
    except (msgspec.ValidationError, OverflowError, UnicodeEncodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def with_defaults(stored: object, defaults: Json) -> object:
    """For a migration. What is not an object is left for the struct to refuse."""
    return defaults | stored if isinstance(stored, dict) else stored


def digest(record: object) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:32]


class Difference(NamedTuple):
    """A fact that one side lacks is None there."""

    name: str
    first: object
    second: object


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> list[Difference]:
    pairs = (Difference(name, first.get(name), second.get(name)) for name in {**first, **second})
    return [pair for pair in pairs if pair.first != pair.second]


def then_and_now(found: Iterable[Difference]) -> str:
    return "; ".join(f"{name} was {then} and is now {now}" for name, then, now in found)
