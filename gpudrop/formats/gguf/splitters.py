"""How a tokenizer splits a text before it merges. A GGUF file can only name one of llama.cpp's own ways."""

import logging

from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.data.bytelevel import WORDS

SPACE = "▁"  # SentencePiece's mark for one

# The patterns that these models' `tokenizer.json` files have, by which they are known here.
_ENDINGS, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
)
_OUR_FIRST = r" ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,32}(?!\S)|\s{1,32}"
_DIGIT = r"\p{N}"

# For the patterns in their order, and whether a word that is a token skips the merges.
NAMES = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_LLAMA3.replace("{1,3}", ""),), False): "qwen2",
    ((WORDS,), False): "qwen35",
    ((_TEKKEN,), True): "tekken",
}

_log = logging.getLogger(__name__)


def steps(tokenizer: Json) -> list[Json]:
    """The normalizers and pre-tokenizers of a `tokenizer.json`. llama.cpp takes every text to be in NFC already."""
    found = [*_flat(tokenizer["normalizer"]), *_flat(tokenizer["pre_tokenizer"])]
    return [step for step in found if step["type"] != "NFC"]


def byte_level_name(tokenizer: Json) -> str:
    patterns = tuple(pattern for step in steps(tokenizer) for pattern in _patterns(step))
    whole_words = tokenizer["model"]["ignore_merges"]
    if not tokenizer["model"]["merges"] and not whole_words:
        return "gpt-2"  # any will do
    if patterns == (_OUR_FIRST,):
        _log.warning(
            "llama.cpp cannot split text quite as this BPE of gpudrop 0.1.0 does, and may give other tokens for "
            "numbers of over 3 digits, apostrophes, combining marks and words of over 32 letters"
        )
        return "gpt-2"
    if (patterns, whole_words) not in NAMES:
        how = " and ".join(patterns) or "no pattern"
        raise unmatched(f"splits text by {how}" + ", with ignore_merges" * whole_words)
    if patterns == (_TEKKEN,):
        _log.warning("llama.cpp may split words that are not in ASCII otherwise than this tokenizer does")
    return NAMES[patterns, whole_words]


def adds_space(tokenizer: Json) -> bool:
    """For one in SentencePiece's manner: whether it puts a space before a text."""
    adds = marks = False
    for step in steps(tokenizer):
        match step:
            case {"type": "Prepend", "prepend": mark} if mark == SPACE:
                adds = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": mark} if mark == SPACE:
                marks = True
            case {"type": "Split", "pattern": {"String": " "}} if marks:  # no space is left to split at
                pass
            case {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme} if mark == SPACE:
                marks = True
                if scheme != "never":
                    adds = True
                    _log.warning(
                        "llama.cpp puts a space first and after every special token, which this tokenizer does not "
                        "always do, so a prompt may get other tokens there"
                    )
            case _:
                raise unmatched(f"has a {step['type']} step")
    if not marks:
        raise unmatched(f"does not write spaces as {SPACE}")
    return adds


def unmatched(what: str) -> InputError:
    return InputError(
        f"llama.cpp would give other tokens: this tokenizer {what}, and gpudrop knows none of llama.cpp's that does"
    )


def _flat(step: Json | None) -> list[Json]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    return [one for part in step.get("normalizers") or step.get("pretokenizers", []) for one in _flat(part)]


def _patterns(step: Json) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step["use_regex"] else []
        case {"type": "ByteLevel"}:
            raise unmatched("has add_prefix_space")
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (
            # The second keeps only the matches, and each known pattern matches all of any text.
            (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True))
        ):
            return [pattern]
    raise unmatched(f"has a {step['type']} step")
