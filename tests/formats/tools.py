"""Small models in Hugging Face's format, and ways to change their files."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

import gpudrop as gd
from gpudrop.autograd.rotation import RopeScaling
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.data.tokenize.tokenizer import Conventions
from gpudrop.data.tokenize.vocabulary import JsonTokenizer
from gpudrop.formats.hugging_face.export import write_model
from gpudrop.model.architecture import Architecture
from gpudrop.model.tensors import Tensors
from tests.data.tools import sentencepiece

SCALING = RopeScaling(factor=8.0, low_turns=1.0, high_turns=4.0, original_context=32)
SHAPE = {
    "vocab_size": 272,
    "width": 12,
    "layers": 2,
    "heads": 6,
    "kv_heads": 2,
    "ffn_width": 10,
    "head_size": 8,
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }} {{ m.content }}</s>{% endfor %}"
    "{{ '<s>a ' if add_generation_prompt }}"
)
# What tokenizer_config.json and special_tokens_map.json say, and what transformers makes of it.
PRECEDENCE = [
    ({"eos_token": "</s>"}, {"eos_token": "<unk>"}, {"eos_token": "<unk>"}),
    ({"eos_token": "</s>"}, {"bos_token": {"content": "<s>"}}, {"bos_token": "<s>", "eos_token": "</s>"}),
    ({"eos_token": "</s>", "pad_token": "</s>"}, {"pad_token": None}, {"eos_token": "</s>"}),
    (
        {"eos_token": "</s>", "added_tokens_decoder": {}},
        {"eos_token": "<unk>", "bos_token": "<s>"},
        {"eos_token": "</s>"},
    ),
]


def write_base(folder, template=TEMPLATE, **changes):
    """A chat model whose vocabulary is padded beyond its tokenizer's. Returns its config and weights."""
    config = gd.DecoderConfig(**SHAPE | {"context": 4096} | changes)
    random = np.random.default_rng(0)
    weights = {
        name: random.normal(len(shape) == 1, 0.2, shape).astype(FLOAT32)
        for name, shape in Architecture(config).shapes.items()
    }
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    tokenizer = JsonTokenizer(sentencepiece().to_str(), Conventions(specials=specials, template=template))
    write_model(folder, config, Tensors.of(weights), tokenizer, FLOAT32)
    return config, weights


def write_untaught(folder, **changes):
    """`</s>` (2) is all but the twin of `<unk>`, and `<yes>`, `<maybe>` and `<no>` (268 to 270) have no rows."""
    config, _ = write_base(folder, vocab_size=268, width=48, **changes)
    library = sentencepiece()
    library.add_special_tokens(["<yes>", "<maybe>", "<no>"])
    library.save(str(folder / "tokenizer.json"))

    def make_twins(tensors):
        table = tensors["model.embed_tokens.weight" if config.tied else "lm_head.weight"]
        table[2] = table[0] + table[9] / 100

    edit_weights(folder, make_twins)
    return folder


def write_specials(folder, config, special_map):
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | config)
    )
    (folder / "special_tokens_map.json").write_text(json.dumps(special_map))


def edit_config(folder, without=(), **changes):
    stored = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in stored.items() if k not in without}))


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def write_random(folder, tokenizer, family=None, /, **options):
    """A model with grouped heads and large weights, whose rows are whole blocks of 32. Its vocabulary is padded."""
    sizes = {"width": 64, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_width": 96, "context": 512}
    config = gd.DecoderConfig(**sizes | {"vocab_size": tokenizer.vocab_size + 5} | options)
    random = np.random.default_rng(0)
    weights = {
        name: random.normal(name.endswith(("_gain", "_scale")), 0.15, shape).astype(FLOAT32)
        for name, shape in Architecture(config).shapes.items()
    }
    write_model(folder, config, Tensors.of(weights), tokenizer, FLOAT32, family)
    return folder
