"""Text to token ids and back."""

import codecs
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.errors import InputError


class ByteTokenizer(msgspec.Struct, frozen=True, tag_field="kind", tag="bytes"):
    """Each byte of the UTF-8 text is a token."""

    @property
    def vocab_size(self) -> int:
        return 256

    def encode(self, text: str) -> HostArray:
        try:
            return np.frombuffer(text.encode(), np.uint8)
        except UnicodeEncodeError as error:
            raise InputError(f"the text holds {text[error.start]!r}, which is not a character") from None

    def decode(self, ids: Iterable[int], broken: str = "replace") -> Iterator[str]:
        """The text as the ids arrive. A character waits for its last byte.

        `broken` names the codec's handler for bytes that make none. By default they become U+FFFD.
        """
        return codecs.iterdecode((bytes([token]) for token in ids), "utf-8", errors=broken)

    def line_ends(self, ids: HostArray) -> HostArray:
        """Where among these ids each line ends."""
        return np.flatnonzero(ids == ord("\n"))

    def byte_count(self, ids: HostArray) -> int:
        """The bytes of text that these ids stand for."""
        return ids.size
