"""A tokenizer, its special tokens and its chat template as GGUF's keys.

A file cannot say how a text is split before it is merged. It can only name one of llama.cpp's own ways.
"""

import json
import logging
import re
from collections.abc import Iterator

import gguf
from gguf import TokenType
from tokenizers import Tokenizer as Library

from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.data.tokenize.template import assignment
from gpudrop.data.tokenize.tokenizer import WORDS, Tokenizer

_RAW_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}
_NO_TEXT = "ÿ"  # a byte-level vocabulary's 0xFF, which is in no UTF-8

_SPACE = "▁"  # SentencePiece's mark for one
# The special tokens of Gemma 4 by which llama.cpp finds thoughts and tool calls. It sees them only if they are printed.
_SHOWN = {
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
}

# The patterns that these models' `tokenizer.json` files have, by which they are known here.
_ENDINGS, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
# The later LFM2.5 have it in another spelling, which splits every text alike.
_LFM25 = _LLAMA3.replace(_ENDINGS, "'(?i:[sdmt]|ll|ve|re)").replace(_BLANKS, r"\s*[\r\n]|\s+(?!\S)|\s")
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
)
_O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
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
    ((_O200K,), False): "gpt-4o",
}

# By the name of a way to split, the families whose makers publish such a tokenizer. llama.cpp's own converter takes
# those, and writes the keys that we do. Of byte-level vocabularies it takes no others.
_CONVERTED = {
    "default": ("llama", "mistral", "phi3", "gemma3_text"),  # SentencePiece's
    "gemma4": ("gemma4_text",),
    "gpt-2": ("gpt2",),
    "smollm": ("llama",),
    "llama-bpe": ("llama", "smollm3", "lfm2"),
    "dbrx": ("phi3",),
    "qwen2": ("qwen2", "qwen3"),
    "qwen35": ("qwen3_5_text",),
    "tekken": ("llama", "mistral", "ministral3"),
    "gpt-4o": ("phi3",),
}

_log = logging.getLogger(__name__)


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, rows: int, family: str | None) -> None:
    """llama.cpp wants a token for each of the embedding's `rows`. `family` is that of the model's base."""
    source = tokenizer.as_json()
    if source is None:
        raise InputError(
            "GGUF needs a tokenizer, and this model has none; fine-tune it with the --tokenizer that made its ids"
        )
    whole = json.loads(Library.from_str(source).to_str())  # in today's spelling, with every default
    model = whole["model"]
    if model["type"] != "BPE":
        raise _unmatched(f"is a {model['type']} model")
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _unmatched("marks where words go on or end")
    is_byte_level = any(step["type"] == "ByteLevel" for step in _steps(whole))
    if is_byte_level:
        name = byte_level_name(whole)
        writer.add_tokenizer_model("gpt2")
        # The list cannot be empty, so plain bytes get a merge that never applies.
        writer.add_token_merges([" ".join(pair) for pair in model["merges"] or [(_NO_TEXT, _NO_TEXT)]])
    else:
        name = _add_sentencepiece(writer, whole, family)
    writer.add_tokenizer_pre(name)
    if _strips_as_phi3(whole):
        writer.add_name("phi3")
    for difference in _differences(whole, tokenizer, name):
        if not _is_converted(whole, name, family):
            raise InputError(
                f"llama.cpp would give other tokens: it {difference}; export a folder for transformers instead"
            )
        _log.warning(
            "llama.cpp %s. A file that its own converter makes of this base does the same.", difference
        )

    tokens = _tokens(whole, is_byte_level)
    if name == "gemma4":
        tokens |= {n: (text, TokenType.USER_DEFINED) for n, (text, _) in tokens.items() if text in _SHOWN}
    texts, kinds = zip(*(tokens.get(n, (f"[PAD{n}]", TokenType.UNUSED)) for n in range(rows)), strict=True)
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    if is_byte_level:
        _add_specials(writer, tokenizer, rows, no_text=model["vocab"].get(_NO_TEXT))
    else:
        writer.add_token_scores(_scores(texts, model))
        _add_specials(writer, tokenizer, rows, no_text=model["vocab"].get("<0xFF>"))
    templates = tokenizer.conventions.templates
    writer.add_chat_template(
        [{"name": name, "template": _preamble(tokenizer, text) + text} for name, text in templates.items()]
    )


def _differences(whole: Json, tokenizer: Tokenizer, name: str) -> Iterator[str]:
    """What llama.cpp does with the nearest file that can be written, and this tokenizer does not."""
    if name not in ("default", "gemma4") and whole["model"]["merges"]:
        if _splitting(whole) == (_OUR_FIRST,):
            yield "splits numbers, apostrophes, marks and long words otherwise than this BPE of gpudrop 0.1.0"
        if _splitting(whole) in ((_TEKKEN,), (_O200K,)):
            yield "may split words that are not in ASCII otherwise than this tokenizer"
    if name == "gemma4":
        if any("\n" in text and text.strip("\n") for text in map("".join, whole["model"]["merges"])):
            yield "never joins a line break to other text, which this tokenizer does"
        if not tokenizer.opening:
            yield "begins every text with the first token, which this tokenizer does not"
    if name == "default":
        if any(step["type"] == "Metaspace" and step["prepend_scheme"] != "never" for step in _steps(whole)):
            yield "puts a space first and after every special token, which this tokenizer does not always do"
        unlisted = next(_unlisted_merges(whole), None)
        if unlisted:
            yield f"joins any two pieces that make a token, such as {unlisted}, and this tokenizer only some"
    stripping = [one["content"] for one in whole["added_tokens"] if one["lstrip"] or one["rstrip"]]
    if stripping and not _strips_as_phi3(whole):
        yield f"keeps the spaces beside {stripping[0]}, which this tokenizer drops"
    template, opening = tokenizer.conventions.template, tokenizer.opening_text
    if template and opening and "bos_token" not in template and opening not in template:
        yield f"begins a chat with {opening}, which this template leaves out"


def _strips_as_phi3(whole: Json) -> bool:
    """In a file of that name, llama.cpp drops the spaces after each added token but three."""
    added, kept = whole["added_tokens"], {"<unk>", "<s>", "<|endoftext|>"}
    if not {one["content"] for one in added} >= {*kept, "</s>"}:
        return False
    return all(not one["lstrip"] and one["rstrip"] != (one["content"] in kept) for one in added)


def _is_converted(whole: Json, name: str, family: str | None) -> bool:
    """Whether llama.cpp's own converter makes the same tokenizer of the base, so that all its users meet that one."""
    if name == "default" and (whole["decoder"] or {}).get("type") != "Sequence":
        return False  # by which the converter knows one of SentencePiece's
    return family in _CONVERTED.get(name, ())


def _add_sentencepiece(writer: gguf.GGUFWriter, whole: Json, family: str | None) -> str:
    """It returns the name of the way to split. Gemma 4's goes by the merges, and the older one by scores."""
    model = whole["model"]
    if not model["byte_fallback"] or not model["vocab"].keys() >= _RAW_BYTES:
        raise _unmatched("cannot spell every byte")
    writer.add_add_space_prefix(_adds_space(whole))
    if family == "gemma4_text" and model["merges"] and not _adds_space(whole):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
        return "gemma4"
    writer.add_tokenizer_model("llama")
    return "default"


def _unlisted_merges(whole: Json) -> Iterator[tuple[str, str]]:
    """SentencePiece's own vocabularies list every merge that makes a token."""
    model = whole["model"]
    pieces = model["vocab"].keys() - _RAW_BYTES - {one["content"] for one in whole["added_tokens"]}
    merges = {tuple(pair) for pair in model["merges"]}
    for left, right in ((text[:at], text[at:]) for text in sorted(pieces) for at in range(1, len(text))):
        if left in pieces and right in pieces and (left, right) not in merges:
            yield left, right


def _tokens(whole: Json, is_byte_level: bool) -> dict[int, tuple[str, TokenType]]:
    tokens = {}
    for text, number in whole["model"]["vocab"].items():
        tokens[number] = (
            text,
            TokenType.BYTE if text in _RAW_BYTES and not is_byte_level else TokenType.NORMAL,
        )
    for added in whole["added_tokens"]:
        if added["special"]:
            tokens[added["id"]] = added["content"], TokenType.CONTROL
        # Gemma's runs of spaces come from merges too, and only as normal tokens are they printed as spaces.
        elif is_byte_level or _SPACE not in added["content"] or added["id"] not in tokens:
            tokens[added["id"]] = added["content"], TokenType.USER_DEFINED
    return tokens


def _scores(texts: tuple[str, ...], model: Json) -> list[float]:
    """It first makes the token with the highest score, where ours takes the first merge of the list."""
    merges = model["merges"]
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(text, len(merges))) for text in texts]


def _add_specials(writer: gguf.GGUFWriter, tokenizer: Tokenizer, rows: int, no_text: int | None) -> None:
    """With no end token named, llama.cpp would stop at one of its own choice, which may be a comma."""
    stops = dict.fromkeys([tokenizer.end, *tokenizer.conventions.stops])
    ends = [n for n in stops if n is not None and 0 <= n < rows]
    if not ends and no_text is not None:
        ends = [no_text]
    slots = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    named = [
        *zip(slots, ends, strict=False),
        (writer.add_bos_token_id, next(iter(tokenizer.opening), tokenizer.special("bos_token"))),
        (writer.add_pad_token_id, tokenizer.special("pad_token")),
        (writer.add_unk_token_id, tokenizer.special("unk_token")),
    ]
    for add, number in named:
        if number is not None and number < rows:
            add(number)
    writer.add_add_bos_token(bool(tokenizer.opening))
    writer.add_add_eos_token(False)


def _preamble(tokenizer: Tokenizer, template: str) -> str:
    """llama.cpp gives a template only a first and an end token, and makes those up if the model has none."""
    ours = tokenizer.conventions.specials
    given = {"bos_token": tokenizer.opening_text or ours.get("bos_token"), "eos_token": ours.get("eos_token")}
    tokens = "".join(
        assignment(role, ours.get(role, ""))
        for role in ("bos_token", "eos_token", "pad_token", "unk_token")
        if re.search(rf"\b{role}\b", template) and given.get(role) != ours.get(role, "")
    )
    # It has defaults of its own for some options, so the run's are set whatever is given.
    options = tokenizer.conventions.template_options.items()
    return tokens + "".join(f"{assignment(name, value)}\n" for name, value in options)


def byte_level_name(tokenizer: Json) -> str:
    patterns = _splitting(tokenizer)
    whole_words = tokenizer["model"]["ignore_merges"]
    if not tokenizer["model"]["merges"] and not whole_words:
        return "gpt-2"  # any will do
    if patterns == (_OUR_FIRST,):
        return "gpt-2"
    if (patterns, whole_words) not in NAMES:
        how = " and ".join(patterns) or "no pattern"
        if whole_words:
            how += ", with ignore_merges"
        raise _unmatched(f"splits text by {how}")
    return NAMES[patterns, whole_words]


def _splitting(tokenizer: Json) -> tuple[str, ...]:
    return tuple(pattern for step in _steps(tokenizer) for pattern in _patterns(step))


def _patterns(step: Json) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": True}:
            raise _unmatched("has add_prefix_space")
        case {"type": "ByteLevel", "use_regex": True}:
            return [_GPT2]
        case {"type": "ByteLevel"}:
            return []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (
            # The second keeps only the matches, and each known pattern matches all of any text.
            (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True))
        ):
            return [_LLAMA3 if pattern == _LFM25 else pattern]
    raise _unmatched(f"has a {step['type']} step")


def _adds_space(tokenizer: Json) -> bool:
    """For one in SentencePiece's manner: whether it puts a space before a text."""
    adds = marks = False
    for step in _steps(tokenizer):
        match step:
            case {"type": "Prepend", "prepend": mark} if mark == _SPACE:
                adds = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": mark} if mark == _SPACE:
                marks = True
            case {"type": "Split", "pattern": {"String": " "}} if marks:  # no space is left to split at
                pass
            case {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme} if mark == _SPACE:
                marks = True
                if scheme != "never":
                    adds = True
            case _:
                raise _unmatched(f"has a {step['type']} step")
    if not marks:
        raise _unmatched(f"does not write spaces as {_SPACE}")
    return adds


def _steps(tokenizer: Json) -> list[Json]:
    """The normalizers and pre-tokenizers of a `tokenizer.json`. llama.cpp takes every text to be in NFC already."""
    found = [*_flat(tokenizer["normalizer"]), *_flat(tokenizer["pre_tokenizer"])]
    return [step for step in found if step["type"] != "NFC"]


def _flat(step: Json | None) -> list[Json]:
    if not step:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [one for part in step.get("normalizers") or step.get("pretokenizers", []) for one in _flat(part)]


def _unmatched(what: str) -> InputError:
    return InputError(
        f"llama.cpp would give other tokens: this tokenizer {what}, and gpudrop knows none of llama.cpp's that does"
    )
