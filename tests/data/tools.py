"""What the tests of data share: ways to write records, and to read a file's tokens back."""

import json

import numpy as np

from gpudrop.data.read.finding import Finder, _Listing
from gpudrop.data.read.records import Fields
from gpudrop.data.read.sets import TRAINING
from gpudrop.data.store import prepare
from gpudrop.data.tokenize.tokenizer import ByteTokenizer, of_bytes
from gpudrop.data.tokenize.vocabulary import suited

WORDS = ["the", "café", "naïve", "of", "日本語", "1234", "🙂", "ship,", "sails.\n", "\n\n", "  and", "it's"]
PROSE = " ".join(np.random.default_rng(0).choice(WORDS, 600))


def jsonl(records):
    return "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in records)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def expand(names):
    """The files that paths and globs name, whatever is in them."""
    return [path for name in names for path in _Listing(name, bool).paths(TRAINING)]


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]}


def prepared(
    *paths,
    tokenizer=None,
    context=64,
    encoding=None,
    text_field=None,
    prompt_field=None,
    completion_field=None,
):
    files = Finder(Fields(text_field, prompt_field, completion_field), encoding).find(map(str, paths))
    return prepare(files, suited(tokenizer or ByteTokenizer(), files), context)


def documents(corpus, tokenizer=None, *, learned_only=False):
    """Each document as text."""
    spelled = tokenizer or ByteTokenizer()
    kept = corpus.learned if learned_only else np.ones(len(corpus), bool)
    parts = zip(*(np.split(column, corpus.starts[1:]) for column in (corpus.tokens, kept)), strict=True)
    return ["".join(spelled.decode(ids[mask].tolist())) for ids, mask in parts]


def sentencepiece(**options):
    """A vocabulary in the manner of Llama 2: a mark for each space and before a text, raw bytes, and `<s>` first."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors

    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁theof",
        "▁t",
        "he",
        "▁the",
    ]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    library = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, **options))
    library.add_special_tokens(pieces[:3])
    library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    library.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    library.decoder = decoders.Sequence(steps)
    return library


def write_tokenizer(folder, template=None, added=()):
    """A token for each byte, and `<s>` and `</s>`, so that every target shows to the character."""
    from tokenizers import Tokenizer, processors

    library = Tokenizer.from_str(of_bytes(["<s>", "</s>", *added]))
    library.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write(folder / "tokenizer.json", library.to_str())
    write(folder / "tokenizer_config.json", json.dumps(config))
    if template is not None:
        write(folder / "chat_template.jinja", template)
    return folder
