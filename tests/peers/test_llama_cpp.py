"""GGUF files against llama.cpp itself, which loads a wrong order of rows or an ignored key without a word."""

import math
from pydoc_data.topics import topics

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders

import gpudrop as gd
from gpudrop.backend import dtypes
from gpudrop.backend.ops import IGNORE
from gpudrop.checkpoints.models import open_model, open_tokenizer
from gpudrop.data.tokenize.template import ChatTemplate
from gpudrop.formats.gguf.export import GgufModel
from gpudrop.formats.gguf.tokenizer import NAMES
from gpudrop.formats.hugging_face.export import write_model
from gpudrop.runs import loop
from tests.data.tools import chat, jsonl, write
from tests.formats.test_gguf import in_metaspace, stripping
from tests.formats.tools import SCALING, edit_weights, write_random
from tests.formats.vocabularies import LIBRARIES, TEXT, as_ours
from tests.manual.pages import PAGES, ROOT
from tests.peers import llama_cpp

pytestmark = pytest.mark.peers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
YARN = {"kind": "yarn", "factor": 4, "original_context": 64, "attention_factor": 1 + 0.1 * math.log(4)}
LONG_ROPE = {"kind": "longrope", "factor": 8, "original_context": 512, "attention_factor": 1.2}
LONG_ROPE |= {"short_factors": [1, 1.5, 2, 2, 3, 4], "long_factors": [9] * 6}
BIASES = dict.fromkeys(("qkv_bias", "output_bias", "ffn_bias"), True)
GEMMA = dict.fromkeys(("qk_norm", "post_norms", "scaled_embedding"), True) | {"activation": "gelu"}
# Its architecture in llama.cpp, the manner of its tokenizer, and its options.
MODELS = {
    "llama 3": (
        "llama",
        "llama3",
        {"rope_scaling": SCALING, "rope_base": 50, "head_size": 24, "tied": False},
    ),
    "llama 2": ("llama", "llama2", BIASES | {"rope_scaling": {"kind": "linear", "factor": 4}}),
    "llama yarn": ("llama", "smollm2", {"rope_scaling": YARN}),
    "mistral": ("llama", "llama2", {"norm_eps": 0.01}),
    "qwen2": ("qwen2", "qwen", {"qkv_bias": True, "rope_scaling": YARN}),
    "qwen3": ("qwen3", "qwen", {"qk_norm": True, "head_size": 32, "rope_base": 1e6}),
    "smollm3": (
        "smollm3",
        "llama3",
        {"layers": 5, "no_rope_layers": [3], "head_size": 8, "rope_scaling": YARN},
    ),
    "phi3": ("phi3", "phi4", {"rope_size": 12, "tied": False}),
    "phi3 longrope": ("phi3", "phi3", {"rope_size": 12, "rope_scaling": LONG_ROPE}),
    "granite": (
        "granite",
        "phi4",
        {"family": {"name": "granite", "logit_divisor": 2}, "attention_scale": 0.1},
    ),
    "ministral3": (
        "mistral3",
        "llama3",
        {"family": "ministral3", "rope_scaling": YARN | {"attention_factor": 1, "original_context": 32}},
    ),
    "gemma3_text": (
        "gemma3",
        "gemma",
        GEMMA
        | {
            "layers": 7,
            "window": 9,
            "full_layers": [5],
            "head_size": 32,
            "rope_base": 300,
            "window_rope_base": 20,
        }
        | {"rope_scaling": {"kind": "linear", "factor": 3}, "logit_cap": 4},
    ),
    "gemma3_text alternating": ("gemma3", "gemma", GEMMA | {"layers": 3, "window": 9, "full_layers": [1]}),
    "gemma3_text no windows": ("gemma3", "gemma", GEMMA),
    "gemma4_text": (
        "gemma4",
        "gemma",
        {
            "family": {
                "name": "gemma4",
                "full_head_size": 32,
                "shared_layers": 3,
                "doubled_ffn": True,
                "layer_width": 32,
            },
            "layers": 6,
            "window": 9,
            "full_layers": [2, 5],
            "rope_base": 300,
            "window_rope_base": 20,
            "rope_scaling": {"kind": "proportional", "factor": 1, "share": 0.25},
            "logit_cap": 30,
        },
    ),
    "gemma4_text bare": (
        "gemma4",
        "gemma",
        {
            "family": {"name": "gemma4", "full_head_size": 32, "layer_width": 0},
            "window": 9,
            "full_layers": [1],
        },
    ),
    "gpt2": (
        "gpt2",
        "gpt2",
        BIASES
        | {"kv_heads": 4, "norm": "layer", "activation": "gelu", "gated": False, "learned_positions": 512},
    ),
}


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr(loop, "report", lambda run: None)


def random_model(folder, name):
    _, manner, options = MODELS[name]
    return write_random(folder / "base", as_ours(LIBRARIES[manner]()), name.split()[0], **options)


def our_ids(model, text):
    tokenizer = open_model(model).tokenizer()
    return [*tokenizer.opening, *tokenizer.encode(text).tolist()]


def gap(model, file, text=TEXT):
    """The largest between our logits and llama.cpp's, after it has given our ids."""
    ids, theirs = llama_cpp.logits(file, text)
    assert ids == our_ids(model, text)
    assert len(ids) >= 64
    ours = gd.load(model, device="cpu").logits([ids]).numpy()[0, -1]
    assert ours.std() > 0.1
    return np.abs(ours - theirs).max()


def assert_chats_alike(model, file, tokens=8):
    tokenizer, question = open_model(model).tokenizer(), "Who keeps it?"
    prompt = ChatTemplate(tokenizer).render([{"role": "user", "content": question}], for_answer=True)
    ids, answer = llama_cpp.answer(file, question, tokens)
    assert ids == tokenizer.encode(prompt).tolist()
    return answer.replace("[end of text]", "").strip()


@pytest.mark.parametrize("name", MODELS)
def test_each_family_has_our_ids_and_logits(name, tmp_path):
    model = random_model(tmp_path, name)
    file = gd.export(model, tmp_path / "model.gguf")
    assert MODELS[name][0].encode() in file.read_bytes()[:80]
    assert gap(model, file) < (5e-3 if open_model(model).config.activation == "gelu" else 1e-3)


def test_the_largest_gemma_has_its_own_scale(tmp_path):
    """Its feed-forwards are shut, as llama.cpp takes GELU from a table of float16, and 62 layers add that up."""
    sizes = {"layers": 62, "width": 16, "ffn_width": 8, "head_size": 8, "attention_scale": 0.5}
    model = write_random(tmp_path / "base", as_ours(LIBRARIES["gemma"]()), **GEMMA, **sizes)
    edit_weights(
        model, lambda all: all.update({name: np.full(16, -1, "f") for name in all if "post_feed" in name})
    )
    assert gap(model, gd.export(model, tmp_path / "model.gguf")) < 1e-3


@pytest.mark.parametrize("manner", LIBRARIES)
def test_each_tokenizer_has_our_ids_around_special_tokens_and_in_any_text(manner, tmp_path, caplog):
    library, random = LIBRARIES[manner](), np.random.default_rng(0)
    base = write_random(tmp_path / "base", as_ours(library), "phi3" if "phi" in manner else None)
    file = gd.export(base, tmp_path / "model.gguf")
    pieces = [
        *(TEXT[at : at + 7] for at in range(len(TEXT))),
        *["<turn>", "<think>", "<last>", " ", "\n"] * 9,
    ]
    text = "".join(random.choice(pieces, 400))
    is_close = manner in ("nemo", "phi4-mini")
    if is_close:
        text = text.encode("ascii", "ignore").decode()
    assert ["not in ASCII" in message for message in caplog.messages] == [True] * is_close
    assert llama_cpp.ids(file, text) == library.encode(text).ids


def test_the_differences_that_are_refused_are_real_and_the_converter_decides_as_we_do(tmp_path):
    from gguf.vocab import LlamaHfVocab

    for family, tokenizer in (("mistral", in_metaspace()), ("phi3", stripping("phi4"))):
        base, text = write_random(tmp_path / family, tokenizer, family), "so<end>  say<turn>so"
        assert llama_cpp.ids(gd.export(base, tmp_path / f"{family}.gguf"), text) != our_ids(base, text)
    assert LlamaHfVocab(tmp_path / "mistral").tokenizer_model == "llama"
    with pytest.raises(FileNotFoundError):
        LlamaHfVocab(write_random(tmp_path / "other", in_metaspace(decoder=decoders.Metaspace())))


def test_the_text_tells_every_splitter_from_the_others(tmp_path, monkeypatch):
    """Or a wrong name would pass."""
    model, found = random_model(tmp_path, "gpt2"), set()
    for name in NAMES.values():
        monkeypatch.setattr("gpudrop.formats.gguf.tokenizer.byte_level_name", lambda _, name=name: name)
        found.add(tuple(llama_cpp.ids(gd.export(model, tmp_path / f"{name}.gguf"), TEXT)))
    assert len(found) == len(NAMES)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_merged_adapter_has_the_logits_of_its_run(quantize, tmp_path):
    base, data = random_model(tmp_path, "qwen3"), write(tmp_path / "text.txt", TEXT * 9)
    settings = {"lora": 4, "quantize": quantize, "lr": 0.02, "steps": 3, "context": 256, "val_fraction": 0}
    run = gd.train(data, model=base, out=tmp_path / "run", device="cpu", **settings)
    file = gd.export(run, tmp_path / "model.gguf")
    assert gap(run, file) < 1e-3 < 0.1 < gap(base, file)


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe"])
@pytest.mark.parametrize("form", ["text", "chats"])
def test_a_run_from_scratch_has_our_ids_logits_and_answers(form, tokenizer, tmp_path):
    chats = jsonl([chat("Who keeps it?", "Ann does.")] * 20 + [chat("Say it.", TEXT)] * 2)
    data = write(tmp_path / "a.txt", TEXT * 9) if form == "text" else write(tmp_path / "a.jsonl", chats)
    shape = {"width": 32, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_width": 48}
    settings = {
        "shape": shape | ({"vocab_size": 400} if tokenizer == "bpe" else {}),
        "context": 384,
        "batch": 1,
    }
    steps = {"steps": 5 if form == "text" else 80, "lr": 0.02, "val_fraction": 0}
    run = gd.train(data, tokenizer=tokenizer, out=tmp_path / "run", device="cpu", **settings, **steps)
    file = gd.export(run, tmp_path / "model.gguf")
    assert gap(run, file) < 1e-3
    if form == "chats":
        assert assert_chats_alike(run, file, tokens=30) == "Ann does."


@pytest.mark.parametrize("name", ["llama 3", "llama 2", "qwen2", "gemma3_text", "gemma4_text"])
def test_the_chat_template_gives_our_prompt(name, tmp_path):
    model = random_model(tmp_path, name)
    assert_chats_alike(model, gd.export(model, tmp_path / "model.gguf"))


def test_so_it_does_with_a_runs_options_beside_a_template_for_tools(tmp_path):
    model = random_model(tmp_path, "llama 3")
    template = (model / "chat_template.jinja").read_text()
    write(model / "chat_template.jinja", template + "{{ mood.of[0] if enable_thinking is false }}")
    write(model / "additional_chat_templates/tool_use.jinja", template + "tools")
    data, options = (
        write(tmp_path / "a.txt", TEXT),
        {"enable_thinking": False, "mood": {"of": ["calm", None]}},
    )
    settings = {"steps": 1, "context": 16, "val_fraction": 0, "device": "cpu", "out": tmp_path / "run"}
    run = gd.train(data, model=model, template_option=options, **settings).folder
    assert ChatTemplate(open_model(run).tokenizer()).render([]).endswith("calm")
    assert_chats_alike(run, gd.export(run, tmp_path / "model.gguf"))


@pytest.mark.parametrize("name", ["llama 3", "gpt2"])
@pytest.mark.parametrize(
    ("dtype", "quantize", "most"),
    [("float16", None, 0.02), ("bfloat16", None, 0.1), ("float32", "q8_0", 0.3), ("float32", "q4_0", 0.3)],
)
def test_a_smaller_file_computes_with_the_weights_whose_loss_is_reported(
    name, dtype, quantize, most, tmp_path
):
    """llama.cpp also rounds what it multiplies them by, to 16 bits or to 8."""
    stored = open_model(random_model(tmp_path, name))
    file = gd.export(stored.address, tmp_path / "model.gguf", dtype=dtype, quantize=quantize)
    weights = GgufModel(stored.config, stored.tokenizer(), dtypes.parse(dtype), quantize, None).read(file)
    write_model(tmp_path / "written", stored.config, weights, stored.tokenizer(), dtypes.FLOAT32)
    assert gap(tmp_path / "written", file) < most
    assert quantize != "q4_0" or gap(stored.address, file) > 2 * most


@pytest.mark.parametrize("real", [SMOLLM2, "openai-community/gpt2"])
def test_real_vocabularies_give_our_ids(real, tmp_path):
    tokenizer, text = open_tokenizer(real), TEXT + PAGES[ROOT / "README.md"] + "<|endoftext|>"
    file = gd.export(write_random(tmp_path / "base", tokenizer, width=8), tmp_path / "model.gguf")
    assert llama_cpp.ids(file, text) == Tokenizer.from_str(tokenizer.as_json()).encode(text).ids


@pytest.mark.thorough
def test_smollm2_in_q8_0_is_within_0_02_of_its_float32_loss(tmp_path):
    """llama.cpp scores the later half of each row."""
    text, context = " ".join(topics["assignment"].split())[:5000], 128
    file = gd.export(SMOLLM2, tmp_path / "model.gguf", quantize="q8_0")
    theirs = math.log(llama_cpp.perplexity(file, write(tmp_path / "text.txt", text), context))
    ids, model = our_ids(SMOLLM2, text), gd.load(SMOLLM2, device="cpu")
    rows = np.reshape(ids[: len(ids) // context * context], (-1, context))
    targets = np.where(np.arange(1, context) > context // 2, rows[:, 1:], IGNORE)
    ours = float(model.forward(gd.Batch(rows[:, :-1], targets), mode="eval").loss)
    assert abs(theirs - ours) < 0.02
    assert assert_chats_alike(SMOLLM2, file)
