"""A tokenizer in the header of a saved model's file, so that the two are written together or not at all."""

import base64
import zlib
from pathlib import Path

import msgspec

from gpudrop.data.tokenizer import ByteTokenizer, Conventions, Tokenizer
from gpudrop.data.vocabulary import JsonTokenizer
from gpudrop.errors import InputError
from gpudrop.versions import Strict


class _Packed(Strict, frozen=True):
    conventions: Conventions
    source: str | None  # a `tokenizer.json`, which plain bytes do without


def pack(tokenizer: Tokenizer) -> str | None:
    """Compressed, as a header may have 100 MB and the largest vocabularies have a third of that."""
    if (kind := tokenizer.description.kind) == "none":
        return None
    packed = _Packed(tokenizer.conventions, tokenizer.as_json() if kind == "json" else None)
    return base64.b64encode(zlib.compress(msgspec.json.encode(packed), level=1)).decode()


def unpack(text: str, path: Path) -> Tokenizer:
    try:
        packed = msgspec.json.decode(zlib.decompress(base64.b64decode(text)), type=_Packed)
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        raise InputError(f"{path} is damaged: its tokenizer cannot be read ({error})") from error
    if packed.source is None:
        return ByteTokenizer(packed.conventions)
    return JsonTokenizer(packed.source, packed.conventions, str(path))
