"""What a GGUF file holds, by the library's own reader, and what is refused. `tests/peers` has llama.cpp itself."""

import json
import os

import gguf
import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

import gpudrop as gd
from gpudrop.checkpoints.models import open_model
from gpudrop.data.tokenize.tokenizer import ByteTokenizer, NoTokenizer
from gpudrop.formats.gguf import export
from tests.data.tools import write
from tests.formats import vocabularies
from tests.formats.families import write_family
from tests.formats.tools import SCALING, edit_weights, write_random
from tests.formats.vocabularies import LIBRARIES, TEMPLATE, as_ours

GEMMA = dict.fromkeys(("qk_norm", "post_norms", "scaled_embedding"), True) | {"activation": "gelu"}
FIRST_BPE = r" ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,32}(?!\S)|\s{1,32}"


@pytest.fixture
def exported(tmp_path):
    def exported(tokenizer=None, flags=None, family=None, **options):
        model = write_random(tmp_path / "base", tokenizer or ByteTokenizer(), family, **options)
        return gguf.GGUFReader(gd.export(model, tmp_path / "model.gguf", **flags or {}))

    return exported


def value(reader, key):
    field = reader.fields[key]
    parts = [field.parts[at] for at in field.data]
    values = [
        bytes(part).decode() if gguf.GGUFValueType.STRING in field.types else part.item() for part in parts
    ]
    return values if gguf.GGUFValueType.ARRAY in field.types else values[0]


@pytest.mark.parametrize(
    ("flags", "matrix", "head", "uneven", "error"),
    [
        ({}, "F32", "F32", "F32", 0),
        ({"dtype": "float16"}, "F16", "F16", "F16", 2**-11),
        ({"dtype": "bfloat16"}, "BF16", "BF16", "BF16", 2**-8),
        ({"quantize": "q8_0"}, "Q8_0", "Q8_0", "F32", 1 / 200),
        ({"quantize": "q4_0", "dtype": "float16"}, "Q4_0", "Q8_0", "F16", 1 / 7),
    ],
)
def test_each_tensor_has_its_kind_and_values(
    exported, tmp_path, caplog, monkeypatch, flags, matrix, head, uneven, error
):
    monkeypatch.setattr(export, "_ELEMENTS_AT_ONCE", 1000)
    tensors = {one.name: one for one in exported(flags=flags, ffn_width=40, tied=False).tensors}
    ours = open_model(tmp_path / "base").weights()
    for name, kind, values in [
        ("token_embd", matrix, ours["embedding"]),
        ("blk.1.attn_q", matrix, ours["blocks.1.query"].T),
        ("blk.0.ffn_down", uneven, ours["blocks.0.down"].T),
        ("output", head, ours["head"]),
        ("output_norm", "F32", ours["final_gain"]),
    ]:
        stored = tensors[f"{name}.weight"]
        assert stored.tensor_type.name == kind
        found = gguf.dequantize(stored.data, stored.tensor_type)
        np.testing.assert_allclose(found, values, rtol=0, atol=error * np.abs(values).max())
    assert ("2 of the 16 matrices stay in" in caplog.text) == ("quantize" in flags)


@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({"window": 8}, "llama, cannot have window = 8$"),
        ({"qkv_bias": True, "window": 8, "full_layers": [0]}, r"window = 8, full_layers = \(0,\)"),
        ({"activation": "gelu"}, "activation = 'gelu'"),
        ({"no_rope_layers": [0]}, r"no_rope_layers = \(0,\)"),
        ({"qk_norm": True, "rope_scaling": SCALING}, "(qk_norm|rope_scaling) = "),
        ({"rope_scaling": {"kind": "yarn", "factor": 2, "original_context": 9}}, "attention_factor=1.0"),
        ({"rope_size": 4, "head_size": 8}, "(rope_size|head_size) = "),
        (GEMMA | {"attention_scale": 0.5}, "gemma3, cannot have attention_scale = 0.5"),
        (GEMMA | {"layers": 62, "head_size": 2}, "attention_scale = None"),
        (GEMMA | {"window": 8}, r"gemma3, cannot have full_layers = \(\)"),
        (GEMMA | {"layers": 4, "window": 8, "full_layers": [1]}, r"full_layers = \(1,\)"),
        (GEMMA | {"qkv_bias": True, "output_bias": True}, "output_bias = True"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(exported, tmp_path, options, lost):
    with pytest.raises(gd.InputError, match=f"llama.cpp would not run this model correctly: .*{lost}"):
        exported(**options)
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def test_a_mistral_with_a_window_is_refused(tmp_path):
    with pytest.raises(gd.InputError, match="window = 5"):
        gd.export(write_family(tmp_path / "base", "mistral"), tmp_path / "model.gguf")


def changed(manner, **parts):
    library = LIBRARIES[manner]()
    for name, part in parts.items():
        setattr(library, name, part)
    return library


def with_token(manner, token):
    (library := LIBRARIES[manner]()).add_tokens([token])
    return library


def with_model(manner, **keys):
    whole = json.loads(LIBRARIES[manner]().to_str())
    whole["model"] |= {key: new(whole["model"][key]) if callable(new) else new for key, new in keys.items()}
    return Tokenizer.from_str(json.dumps(whole))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Tokenizer(models.WordLevel({"a": 0}, "a")), "is a WordLevel model"),
        (lambda: changed("gpt2", normalizer=normalizers.Lowercase()), "has a Lowercase step"),
        (lambda: changed("gpt2", pre_tokenizer=pre_tokenizers.ByteLevel()), "has add_prefix_space"),
        (lambda: changed("gpt2", pre_tokenizer=vocabularies.split_by(r"\w+")), r"splits text by \\w\+"),
        (lambda: with_model("gpt2", ignore_merges=True), "with ignore_merges"),
        (lambda: with_model("gpt2", end_of_word_suffix="</w>"), "marks where words"),
        (lambda: with_model("llama2", byte_fallback=False), "cannot spell every byte"),
        (
            lambda: changed("llama2", pre_tokenizer=pre_tokenizers.Split(Regex("a"), "isolated")),
            "a Split step",
        ),
        (lambda: changed("llama2", normalizer=normalizers.NFC()), "does not write spaces"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused_by_name(exported, make, cause):
    with pytest.raises(gd.InputError, match=f"llama.cpp would give other tokens: .*{cause}"):
        exported(as_ours(make()))


def in_metaspace(**parts):
    metaspace = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return as_ours(changed("llama2", normalizer=normalizers.NFC(), pre_tokenizer=metaspace, **parts))


def stripping(manner):
    return as_ours(with_token(manner, AddedToken("<end>", rstrip=True)))


def with_no_first_token():
    return as_ours(LIBRARIES["llama2"](), template=TEMPLATE.replace("{{ bos_token }}", ""))


@pytest.mark.parametrize(
    ("make", "family", "difference"),
    [
        (in_metaspace, "mistral", "after every special token"),
        (lambda: stripping("phi4"), "phi3", "keeps the spaces beside <end>"),
        (lambda: as_ours(with_model("llama2", merges=lambda merges: merges[1:])), "llama", "joins any two"),
        (lambda: as_ours(LIBRARIES["nemo"]()), "mistral", "not in ASCII"),
        (with_no_first_token, "llama", "begins a chat with <first>"),
    ],
)
def test_a_difference_passes_only_for_a_base_that_has_it_in_llama_cpp_too(
    exported, tmp_path, caplog, make, family, difference
):
    assert exported(make(), family=family).tensors
    assert [difference in message for message in caplog.messages] == [True]
    gd.load(tmp_path / "base", device="cpu").save(own := tmp_path / "own")
    with pytest.raises(gd.InputError, match=f"other tokens: it .*{difference}.*a folder for transformers"):
        gd.export(own, tmp_path / "own.gguf")
    assert not (tmp_path / "own.gguf").exists()
    assert (gd.export(own, tmp_path / "folder") / "tokenizer.json").is_file()


@pytest.mark.parametrize(
    ("make", "difference"),
    [
        (
            lambda: as_ours(changed("gpt2", pre_tokenizer=vocabularies.split_by(FIRST_BPE))),
            "BPE of gpudrop 0.1.0",
        ),
        (lambda: stripping("gpt2"), "keeps the spaces beside <end>"),
        (lambda: in_metaspace(decoder=decoders.Metaspace()), "after every special token"),
    ],
)
def test_it_is_refused_for_a_base_whose_tokenizer_the_converter_does_not_take(exported, make, difference):
    with pytest.raises(gd.InputError, match=f"other tokens: it .*{difference}"):
        exported(make())


def test_special_tokens_and_the_template_are_named_and_spare_rows_are_unused(exported):
    library = LIBRARIES["gemma"]()
    reader = exported(as_ours(library, stops=(library.token_to_id("<turn>"), 10**6)))
    tokens, kinds = (value(reader, f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    named = [tokens[value(reader, f"tokenizer.ggml.{role}_token_id")] for role in ("bos", "eos", "eot")]
    assert named == ["<first>", "<last>", "<turn>"]
    assert value(reader, "tokenizer.chat_template") == TEMPLATE
    kind = {text: gguf.TokenType(number).name for text, number in zip(tokens, kinds, strict=True)}
    assert [kind[text] for text in ("<turn>", "<think>", "▁▁", "<0x0A>", tokens[-1])] == [
        *("CONTROL", "USER_DEFINED", "NORMAL", "BYTE", "UNUSED")
    ]


def test_bytes_with_no_end_token_end_at_no_byte_of_a_text(exported):
    assert value(exported(), "tokenizer.ggml.eos_token_id") == 0xFF


def test_tokens_beyond_the_embedding_are_left_out(exported):
    """Gemma has one for pictures."""
    tokenizer = as_ours(LIBRARIES["gpt2"]())
    assert (
        value(exported(tokenizer, vocab_size=tokenizer.vocab_size - 1), "tokenizer.ggml.tokens")[-1]
        == "<turn>"
    )


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("a.gguf", {"dtype": "float64"}, "does not take float64"),
        ("a.gguf", {"quantize": "q4_km"}, "--quantize must be one of q8_0, .*q4_k_m.*, not 'q4_km'"),
        ("a.gguf", {"quantize": "IQ2_XS"}, "iq2_xs needs an importance matrix"),
        ("a", {"quantize": "q8_0"}, "--quantize is for GGUF"),
        ("a.gguf", {"format": "onnx"}, "--format must be one of"),
        ("a.gguf", {"dtype": "float16"}, "ffn_up.weight has values that are not finite in F16"),
        ("a.gguf", {"quantize": "q4_0"}, "not finite in Q4_0"),
    ],
)
def test_a_bad_export_leaves_nothing(tmp_path, name, flags, message):
    model = write_random(tmp_path / "base", ByteTokenizer())
    edit_weights(model, lambda all: all.update({"model.layers.1.mlp.up_proj.weight": np.full((96, 64), 1e6)}))
    with pytest.raises(gd.InputError, match=message):
        gd.export(model, tmp_path / name, **flags)
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


@pytest.mark.posix("they run shell scripts")
@pytest.mark.parametrize(
    ("script", "model", "message"),
    [
        (None, "unopened", "not on the PATH; install it with `conda install"),
        ("echo no libggml.so >&2", "unopened", "does not start: no libggml.so"),
        ("echo usage Q4_K_S", "unopened", "does not know q4_k_m"),
        ("echo usage Q4_K_M; [ $2 ] && echo half >$2 && echo no room; exit 1", "base", "status 1: .*no room"),
    ],
)
def test_so_does_a_llama_quantize_that_is_missing_or_fails(tmp_path, monkeypatch, script, model, message):
    programs = write_random(tmp_path / "base", ByteTokenizer())
    if script:
        write(programs / "llama-quantize", f"#!/bin/sh\n{script}\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(programs))
    with pytest.raises(gd.InputError, match=message):
        gd.export(tmp_path / model, tmp_path / "a.gguf", quantize="q4_k_m")
    assert os.listdir(tmp_path) == ["base"]


def test_a_model_with_no_tokenizer_is_refused(exported):
    with pytest.raises(gd.InputError, match="GGUF needs a tokenizer"):
        exported(NoTokenizer(40))


@pytest.mark.parametrize(("name", "flags"), [("new/日本 1.GGUF", {}), ("model.bin", {"format": "gguf"})])
def test_the_name_or_the_flag_chooses_the_format(tmp_path, name, flags):
    file = gd.export(write_random(tmp_path / "base", ByteTokenizer()), tmp_path / name, **flags)
    assert (file, file.read_bytes()[:4]) == (tmp_path / name, b"GGUF")
