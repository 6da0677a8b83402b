"""Short, stable names for records."""

import hashlib
import json
import struct


def digest(record: object) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:32]


def bits(value: float) -> str:
    """The 64 bits of a float in hexadecimal, which tell -0.0 from 0.0."""
    return struct.pack(">d", value).hex()


def from_bits(text: str) -> float:
    value: float = struct.unpack(">d", bytes.fromhex(text))[0]
    return value
