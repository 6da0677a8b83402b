"""Byte-level vocabularies of the `tokenizers` library, in which a printable character stands for each byte."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tokenizers

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(0x100)) - set(_PRINTABLE))
BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + n): byte for n, byte in enumerate(_OTHERS)}

# Words, numbers, marks and spaces. Their length is bounded, as training is quadratic in it.
_WORDS = r" ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,32}(?!\S)|\s{1,32}"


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
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def _byte_level(vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
