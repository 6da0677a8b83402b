"""Byte-level vocabularies of the `tokenizers` library, in which a printable character stands for each byte."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tokenizers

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


def of_bytes(specials: list[str]) -> str:
    """The `tokenizer.json` in which each byte's id is its value."""
    tokenizer = _byte_level(BYTES)
    tokenizer.add_special_tokens(specials)
    return tokenizer.to_str()


def trained(texts: Iterable[str], size: int, specials: list[str]) -> str:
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
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = _splitter(WORDS), decoders.ByteLevel()
    return tokenizer


def _splitter(words: str) -> tokenizers.pre_tokenizers.PreTokenizer:
    from tokenizers import Regex
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

    return Sequence([Split(Regex(words), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)])
