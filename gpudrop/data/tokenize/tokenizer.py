"""Text to token ids and back: what every tokenizer does, the two that need no vocabulary, and byte-level ones."""

from __future__ import annotations

import codecs
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

import msgspec
import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base.errors import InputError
from gpudrop.base.records import Strict
from gpudrop.data.chat.messages import DEFAULT
from gpudrop.data.read.text import check_characters
from gpudrop.model.decoding import Sampling

if TYPE_CHECKING:
    import tokenizers


END = "<|endoftext|>"  # the end token of our own tokenizers

PIECE_CHARACTERS = 2**14
LEAD = "\n"  # put before a piece and then taken off, so that the piece does not count as the start of a text
# The last place before a lone space, or failing that after a lone line end, or before a special token.
_PLACES = [re.compile(rf".*{place}", re.DOTALL) for place in (r"[^\s>](?= [^\s<])", r"\S\n(?=\S)", r".(?=<)")]

# In a byte-level vocabulary of the `tokenizers` library, a printable character stands for each byte.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(0x100)) - set(_PRINTABLE))
BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + n): byte for n, byte in enumerate(_OTHERS)}

# Words with their marks, single digits, signs and spaces. llama.cpp has this very pattern, and can be given no other.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Training is quadratic in the length of a word, so it takes long ones in parts.
_SHORT_WORDS = WORDS.replace("+", "{1,32}").replace("*", "{0,32}")


class Conventions(Strict, frozen=True, kw_only=True, omit_defaults=True):
    """`specials` gives tokens' texts by role, such as `eos_token`. `stops` are more ids that end an answer."""

    specials: dict[str, str] = msgspec.field(default_factory=dict)
    stops: tuple[int, ...] = ()
    sampling: Sampling | None = None  # as the model's makers advise
    template: str | None = None
    named_templates: dict[str, str] = msgspec.field(default_factory=dict)  # all but the default one
    template_options: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def templates(self) -> dict[str, str]:
        """Every one, by its name."""
        if self.template is None:
            return self.named_templates
        return {DEFAULT: self.template} | self.named_templates


class Description(Strict, frozen=True, kw_only=True, omit_defaults=True):
    """All that there is to a tokenizer, but for the `tokenizer.json` whose hash is `identity`."""

    kind: Literal["bytes", "json", "none"]
    identity: str | None = None
    conventions: Conventions | None = None

    @property
    def of_reading(self) -> Description:
        """Only what bears on the tokens that data gives."""
        if self.conventions is None:
            return self
        return msgspec.structs.replace(
            self, conventions=msgspec.structs.replace(self.conventions, sampling=None)
        )


class Piece(NamedTuple):
    """Some of a document's text. One that `continues` gets nothing that a tokenizer adds to the start of a text."""

    text: str
    continues: bool = False


class Tokenizer(ABC):
    vocab_size: int
    conventions: Conventions
    opening: tuple[int, ...] = ()  # the ids that begin every document
    added: tuple[int, ...] = ()  # the special tokens, and others that were put beside the vocabulary
    template_name = "the chat template"

    @property
    @abstractmethod
    def description(self) -> Description: ...

    @abstractmethod
    def encode_pieces(self, pieces: Sequence[Piece]) -> list[HostArray]: ...

    @abstractmethod
    def encode_with_ends(self, texts: Sequence[str]) -> list[tuple[HostArray, HostArray]]:
        """Each text's ids, and for each id the place in the text at which its last character ends."""

    @abstractmethod
    def spelling(self, token: int) -> bytes:
        """A token's text in the middle of a document, which may be part of a character."""

    @abstractmethod
    def special(self, role: str) -> int | None: ...

    @abstractmethod
    def as_json(self) -> str | None:
        """The same tokenizer as a `tokenizer.json`."""

    @abstractmethod
    def following(self, conventions: Conventions) -> Tokenizer:
        """This tokenizer under other conventions. A special token that it lacks gets a new id."""

    @cached_property
    def end(self) -> int | None:
        return self.special("eos_token")

    @cached_property
    def ending(self) -> tuple[int, ...]:
        """The ids that end every record."""
        if self.end is None:
            return ()
        return (self.end,)

    @cached_property
    def stops(self) -> tuple[int, ...]:
        """The ids that end a sample."""
        return tuple(sorted({*self.conventions.stops, *self.ending}))

    @cached_property
    def opening_text(self) -> str:
        return "".join(self.decode(self.opening))

    @cached_property
    def end_text(self) -> str:
        return "".join(self.decode(self.ending))

    @cached_property
    def stop_texts(self) -> tuple[str, ...]:
        texts = ("".join(self.decode([stop])) for stop in self.stops if 0 <= stop < self.vocab_size)
        return tuple(filter(str.strip, texts))

    @property
    def added_texts(self) -> tuple[str, ...]:
        """The texts that stand for one token wherever they appear."""
        return self.stop_texts

    def encode(self, text: str) -> HostArray:
        check_characters(text)
        return self.encode_pieces([Piece(text)])[0]

    def encode_in_parts(self, text: str, cuts: Iterable[int]) -> tuple[HostArray, HostArray]:
        """As `encode_with_ends`, of one text in which no token spans a cut."""
        places = [0, *sorted({cut for cut in cuts if 0 < cut < len(text)}), len(text)]
        first, *rest = (text[start:end] for start, end in itertools.pairwise(places))
        (lead, _), *parts = self.encode_with_ends([LEAD, first, *(LEAD + part for part in rest)])
        for index, part in enumerate(rest, 1):
            ids, ends = parts[index]
            if np.array_equal(ids[: len(lead)], lead):
                ids, ends = ids[len(lead) :], ends[len(lead) :] - len(LEAD)
            else:
                [(ids, ends)] = self.encode_with_ends([part])
            parts[index] = ids, ends + places[index]
        return np.concatenate([ids for ids, _ in parts]), np.concatenate([ends for _, ends in parts])

    def decode(self, ids: Iterable[int], broken: str = "replace") -> Iterator[str]:
        """The text as the ids arrive. A character waits for its last byte.

        `broken` names the codec's handler for bytes that make none. By default they become U+FFFD.
        """
        return codecs.iterdecode(map(self.spelling, ids), "utf-8", errors=broken)

    @cached_property
    def byte_counts(self) -> HostArray:
        """By id, the bytes of text that a token stands for. An end token stands for none."""
        counts = np.array([len(self.spelling(token)) for token in range(self.vocab_size)])
        counts[[stop for stop in self.stops if 0 <= stop < self.vocab_size]] = 0
        return counts

    @cached_property
    def line_counts(self) -> HostArray:
        """By id, the lines that a token ends."""
        return np.array([self.spelling(token).count(b"\n") for token in range(self.vocab_size)])


class ByteTokenizer(Tokenizer):
    """Each byte of the UTF-8 text is a token. The end token, if there is one, is 256."""

    def __init__(self, conventions: Conventions | None = None) -> None:
        self.conventions = conventions or Conventions()
        self.vocab_size = 256 + (self.end is not None)
        self.added = self.ending

    @property
    def description(self) -> Description:
        if self.conventions == Conventions():
            return Description(kind="bytes")
        return Description(kind="bytes", conventions=self.conventions)

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[HostArray]:
        return [self._encode(piece.text) for piece in pieces]

    def encode_with_ends(self, texts: Sequence[str]) -> list[tuple[HostArray, HostArray]]:
        def ends(ids: HostArray) -> HostArray:
            begins_a_character = ids & 0xC0 != 0x80
            return np.cumsum(np.where(ids > 0xFF, len(END), begins_a_character))

        return [(ids, ends(ids)) for ids in map(self._encode, texts)]

    def spelling(self, token: int) -> bytes:
        if token > 0xFF:
            return END.encode()
        return bytes([token])

    def special(self, role: str) -> int | None:
        return 256 if role in self.conventions.specials else None

    def as_json(self) -> str:
        return of_bytes([END] if self.end else [])

    def following(self, conventions: Conventions) -> Tokenizer:
        return ByteTokenizer(conventions)

    def _encode(self, text: str) -> HostArray:
        if self.end is None:
            return np.frombuffer(text.encode(), np.uint8)
        # No UTF-8 holds the byte 0xFF, so it can stand in for the end token.
        ids = np.frombuffer(text.encode().replace(END.encode(), b"\xff"), np.uint8).astype(np.uint16)
        ids[ids == 0xFF] = self.end
        return ids


class NoTokenizer(Tokenizer):
    """For a model that knows only ids. They are shown as numbers."""

    def __init__(self, vocab_size: int, owner: str = "the model") -> None:
        self.vocab_size, self.conventions, self._owner = vocab_size, Conventions(), owner

    @property
    def description(self) -> Description:
        return Description(kind="none")

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[HostArray]:
        self._refuse()

    def encode_with_ends(self, texts: Sequence[str]) -> list[tuple[HostArray, HostArray]]:
        self._refuse()

    def spelling(self, token: int) -> bytes:
        return b" %d" % token

    def special(self, role: str) -> None:
        return None

    def as_json(self) -> None:
        return None

    def following(self, conventions: Conventions) -> Tokenizer:
        self._refuse()

    @cached_property
    def byte_counts(self) -> HostArray:
        return np.zeros(self.vocab_size, int)

    def _refuse(self) -> NoReturn:
        raise InputError(
            f"{self._owner} has no tokenizer for its {self.vocab_size:,} ids, so it cannot read text; "
            "fine-tune it with the --tokenizer that made them, or use gpudrop.load and give it token ids"
        )


def split_text(text: Iterable[str]) -> Iterator[Piece]:
    """Pieces that no token spans. They depend on the text alone, and not on the parts in which it comes."""
    held, continues = "", False
    for part in text:
        held, at = held + part, 0
        while len(held) - at > PIECE_CHARACTERS:
            end = at + PIECE_CHARACTERS
            found = (place.match(held, at, end) for place in _PLACES)
            end = next((match.end() for match in found if match), end)
            yield Piece(held[at:end], continues)
            at, continues = end, True
        held = held[at:]
    if held:
        yield Piece(held, continues)


def of_bytes(specials: list[str]) -> str:
    """The `tokenizer.json` in which each byte's id is its value."""
    tokenizer = _byte_level(BYTES)
    tokenizer.add_special_tokens(specials)
    return tokenizer.to_str()


def trained_json(texts: Iterable[str], size: int, specials: list[str]) -> str:
    """The `tokenizer.json` of a BPE with up to `size` ids. A short text gives fewer."""
    from tokenizers.trainers import BpeTrainer

    tokenizer = _byte_level({})
    trainer = BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=specials,
        initial_alphabet=[*BYTES],
        show_progress=False,
    )
    tokenizer.pre_tokenizer = _splitter(_SHORT_WORDS)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = _splitter(WORDS)
    return tokenizer.to_str()


def _byte_level(vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = _splitter(WORDS), tokenizers.decoders.ByteLevel()
    return tokenizer


def _splitter(words: str) -> tokenizers.pre_tokenizers.PreTokenizer:
    from tokenizers import Regex
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

    return Sequence([Split(Regex(words), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)])
