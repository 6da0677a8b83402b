"""Refusals that name the key of a `config.json`."""

from typing import Any

import msgspec

from gpudrop.base.errors import InputError
from gpudrop.base.records import Json


def typed(keys: Json, key: str, kind: Any, default: object = None) -> Any:
    """A key's value, which must be of this type. With no `default` the key must be there."""
    try:
        return msgspec.convert(keys[key] if default is None else keys.get(key, default), kind)
    except msgspec.ValidationError as error:
        raise InputError(f"its {key} cannot be used: {error}") from None


def unimplemented(feature: str, key: str, value: object) -> InputError:
    return InputError(
        f"it has {feature} ({key} is {value!r}), which gpudrop does not implement for its model_type"
    )
