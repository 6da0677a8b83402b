"""Small tokenizers in the manner of each real one that llama.cpp knows, and text that tells those apart."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from gpudrop.data.tokenize.tokenizer import BYTES, Conventions
from gpudrop.data.tokenize.vocabulary import JsonTokenizer

TEXT = (
    "'Tis 2024, and it's 1234567 o'clock; be'st thou HE'LL say 'tis so?\n\n\n  The café's naïve McDonald (yes!) ran/\n/"
    "\tdef f(x):\r\n        return x_1 + 3.14159  \n हिन्दी भाषा 日本語の文章。 🙂🙂 "
    + "=" * 70
    + " abcdefghijklmnopqrstuvwxyzabcdefghijklmnopqrstuvwxyz end.\n"
)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ '<turn>assistant\n' if add_generation_prompt }}"
)
SPECIALS = {"bos_token": "<first>", "eos_token": "<last>"}
_ADDED = [*(AddedToken(text, special=True) for text in (*SPECIALS.values(), "<turn>")), AddedToken("<think>")]
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_LFM25 = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]"
    r"|\s+(?!\S)|\s"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split_by(pattern, behavior="isolated", invert=False):
    return Sequence(
        [Split(Regex(pattern), behavior, invert), ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def byte_level(splitter, *, opens=False, **options):
    """Its merges were learned with no splitting, so that any other split than its own shows."""
    library = Tokenizer(models.BPE())
    library.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    library.train_from_iterator(
        [TEXT[at : at + 3] for at in range(len(TEXT))],
        trainers.BpeTrainer(vocab_size=600, initial_alphabet=[*BYTES], show_progress=False),
    )
    model = json.loads(library.to_str())["model"]
    unmerged = {"Ġreturn": len(model["vocab"])}  # which only `ignore_merges` reaches
    library = Tokenizer(models.BPE(model["vocab"] | unmerged, [*map(tuple, model["merges"])], **options))
    library.pre_tokenizer, library.decoder = splitter, decoders.ByteLevel()
    return _finished(library, opens)


def sentencepiece(*, adds_space):
    """As transformers converts one: every way to make a piece is a merge, in the order of the pieces."""
    library = Tokenizer(models.BPE())
    words = TEXT.replace("🙂", "").replace(" ", "▁").split("\n")
    library.train_from_iterator(words, trainers.BpeTrainer(vocab_size=200, show_progress=False))
    learned = sorted(library.get_vocab(), key=library.token_to_id)
    pairs = ((piece[:at], piece[at:]) for piece in learned for at in range(1, len(piece)))
    pieces = [
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *reversed(learned),
    ]  # so ids are no guide to merges
    merges = [pair for pair in pairs if {*pair} <= {*learned}]
    library = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    library.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend("▁")] * adds_space, normalizers.Replace(" ", "▁")]
    )
    library.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    if not adds_space:
        library.pre_tokenizer = Split(" ", "merged_with_previous")
        library.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "\n\n")])
    return _finished(library, opens=True)


def _finished(library, opens):
    library.add_tokens([AddedToken(one.content, special=one.special, normalized=False) for one in _ADDED])
    if opens:
        first = ("<first>", library.token_to_id("<first>"))
        library.post_processor = processors.TemplateProcessing(single="<first> $A", special_tokens=[first])
    return library


def _qwen():
    library = byte_level(split_by(_LLAMA3.replace("{1,3}", "")))
    library.normalizer = normalizers.NFC()
    return library


def _phi3():
    """All its added tokens but three drop the spaces after them."""
    library = sentencepiece(adds_space=True)
    library.add_special_tokens(["<unk>", "<s>", "</s>", "<|endoftext|>"])
    whole = json.loads(library.to_str())
    for added in whole["added_tokens"]:
        added["rstrip"] = added["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    return Tokenizer.from_str(json.dumps(whole))


LIBRARIES = {
    "gpt2": lambda: byte_level(ByteLevel(add_prefix_space=False)),
    "smollm2": lambda: byte_level(
        Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)])
    ),
    "llama3": lambda: byte_level(split_by(_LLAMA3), opens=True, ignore_merges=True),
    "lfm2.5": lambda: byte_level(split_by(_LFM25), opens=True),
    "phi4": lambda: byte_level(split_by(_LLAMA3, "removed", invert=True)),
    "phi4-mini": lambda: byte_level(split_by(_O200K, "removed", invert=True)),
    "phi3": _phi3,
    "qwen": _qwen,
    "nemo": lambda: byte_level(split_by(_TEKKEN), opens=True, ignore_merges=True),
    "llama2": lambda: sentencepiece(adds_space=True),
    "gemma": lambda: sentencepiece(adds_space=False),
}


def as_ours(library, **conventions):
    return JsonTokenizer(
        library.to_str(), Conventions(**{"specials": SPECIALS, "template": TEMPLATE} | conventions)
    )
