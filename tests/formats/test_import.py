"""What needs no oracle. `tests/peers/test_hub.py` holds the layout itself to transformers."""

import json
import shutil

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, processors

import gpudrop as gd
from gpudrop.checkpoints.models import open_model
from gpudrop.formats.hugging_face.folder import is_hub_id
from tests.data.tools import sentencepiece, write
from tests.formats.tools import PRECEDENCE, SCALING, edit_config, edit_weights, write_base, write_specials
from tests.support import bits

QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def base(tmp_path):
    write_base(tmp_path / "base")
    return tmp_path / "base"


def loaded(folder):
    return {name: bits(p.numpy()) for name, p in gd.load(folder, device="cpu").parameters().items()}


@pytest.mark.parametrize("tied", [True, False])
def test_transposed_and_permuted_arrays_reload_equal(tmp_path, tied):
    config, weights = write_base(tmp_path, tied=tied, rope_base=500, rope_scaling=SCALING)
    assert gd.load(tmp_path, device="cpu").config == config
    assert loaded(tmp_path) == {name: bits(values) for name, values in weights.items()}


def test_bfloat16_shards_load_as_their_rounded_values(tmp_path):
    _, weights = write_base(tmp_path / "base")
    folder = gd.export(tmp_path / "base", tmp_path / "half", dtype="bfloat16")
    tensors = load_file(folder / "model.safetensors")
    homes = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    write(folder / "model.safetensors.index.json", json.dumps({"weight_map": homes}))
    assert loaded(folder) == {
        n: bits(v.astype(ml_dtypes.bfloat16).astype(np.float32)) for n, v in weights.items()
    }

    write(
        folder / "model.safetensors.index.json",
        json.dumps({"weight_map": {"a": "../base/model.safetensors"}}),
    )
    with pytest.raises(gd.InputError, match="not a file beside it"):
        loaded(folder)


@pytest.mark.parametrize("without", [("rope_parameters",), ("rope_theta", "rope_scaling")], ids=["4", "5"])
def test_rope_is_written_for_and_read_from_either_version_of_transformers(tmp_path, without):
    config, _ = write_base(tmp_path, rope_base=500, rope_scaling=SCALING)
    edit_config(tmp_path, without)
    assert open_model(tmp_path).config == config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": True}, r"q_proj\.bias is missing"),
        ({"sliding_window": 64}, "a sliding window"),
        ({"use_qk_norm": True}, "q/k norms"),
        ({"model_type": "olmo2"}, "model_type is 'olmo2', and gpudrop implements only llama, mistral"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "windows on only some layers"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 2}, "layer_types must be"),
        ({"model_type": "qwen2", "num_hidden_layers": "2"}, "its num_hidden_layers .* Expected `int`"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "for each layer"),
        ({"model_type": "phi3", "rope_scaling": {"type": "linear"}}, "other than LongRoPE"),
        ({"model_type": "granitemoehybrid"}, "Mamba-2 layers"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized by fp8"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "looks both ways"),
        ({"is_causal": False}, "looks both ways"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "shrink with the depth"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling .*'dynamic'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "has no 'factor'"),
        ({"partial_rotary_factor": 0.5}, "part of a head"),
        ({"hidden_act": "gelu"}, "other than SiLU"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized by gptq"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantized by bitsandbytes' fp4"),
        ({"quantization_config": {"bits": 4}}, "a method that it does not name"),
        ({"model_type": "gemma3", "text_config": None}, "its text_config cannot be used"),
        ({"model_type": "phi3", "partial_rotary_factor": float("nan")}, "partial_rotary_factor must be"),
        ({"model_type": "gpt2", "n_embd": {}}, "its n_embd cannot be used"),
        ({"rms_norm_eps": 10**400}, "too large"),
        ({"hidden_size": None}, "has no 'hidden_size'"),
        ({"num_hidden_layers": 10**9}, "the most is 1,024"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1.* has no place"),
        ({"intermediate_size": 11}, r"gate_proj\.weight has shape \(10, 12\)"),
        ({"tie_word_embeddings": False}, r"lm_head\.weight is missing"),
    ],
)
def test_a_config_that_we_do_not_implement_is_refused_by_name(base, changes, message):
    edit_config(base, **changes)
    with pytest.raises(gd.InputError, match=message):
        loaded(base)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (f"{QUERY}.bias", np.zeros(48), r"q_proj\.bias, for which its config\.json has no place"),
        ("model.layers.0.self_attn.q_norm.weight", np.ones(8), r"q_norm\.weight, for which"),
        (f"{QUERY}.weight", np.zeros((48, 12), np.uint8), "as U8; quantized"),
        (f"{QUERY}.weight", np.zeros((48, 12), np.int8), "as I8; quantized"),
        ("lm_head.weight", np.zeros((272, 12)), "says that it is tied"),
    ],
)
def test_a_tensor_that_we_do_not_implement_is_refused_by_name(base, name, values, message):
    edit_weights(base, lambda tensors: tensors.update({name: values}))
    with pytest.raises(gd.InputError, match=message):
        loaded(base)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_torn_file_is_refused_by_name(base, name):
    write(base / name, (base / name).read_bytes()[:-9])
    with pytest.raises(gd.InputError, match=name):
        gd.sample(base, max_tokens=1, device="cpu")


def test_special_tokens_stops_and_templates_are_read_in_their_older_forms(base):
    (base / "chat_template.jinja").unlink()
    templates = [{"name": "tools", "template": "no"}, {"name": "default", "template": "yes"}]
    write(
        base / "tokenizer_config.json",
        json.dumps({"eos_token": {"content": "<unk>"}, "chat_template": templates}),
    )
    write(base / "generation_config.json", json.dumps({"eos_token_id": [2, 5]}))
    tokenizer = open_model(base).tokenizer()
    assert (tokenizer.end, tokenizer.stops, tokenizer.conventions.template) == (0, (0, 2, 5), "yes")


@pytest.mark.parametrize(("config", "special_map", "specials"), PRECEDENCE)
def test_the_map_of_special_tokens_wins_only_beside_the_older_config(base, config, special_map, specials):
    write_specials(base, config, special_map)
    assert open_model(base).tokenizer().conventions.specials == specials


def test_an_export_overwrites_nothing_and_never_writes_infinities(base, tmp_path):
    with pytest.raises(gd.InputError, match="already in use"):
        gd.export(base, base)
    edit_weights(base, lambda tensors: tensors.update({"model.norm.weight": np.full(12, 1e6)}))
    with pytest.raises(gd.InputError, match="not finite in float16"):
        gd.export(base, tmp_path / "new", dtype="float16")
    assert not (tmp_path / "new").exists()


def test_a_name_that_begins_with_a_folder_is_never_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    names = ["owner/model-1.5B", "owner/model@v2", "runs/typo", "./a/b", "a/b/c", "model", tmp_path / "a"]
    assert [is_hub_id(name) for name in names] == [True] * 2 + [False] * 5


def test_a_plan_fetches_no_weights_and_a_run_pins_the_revision(base, tmp_path, monkeypatch):
    cached, fetched = tmp_path / "0123abc", []
    shutil.copytree(base, cached, ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(cached))
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name, revision: fetched.append(revision) or base / name
    )
    plan = gd.plan(model="owner/name", device="cpu")
    assert (plan.parameters, plan.context, fetched) == (open_model(base).config.parameter_count, 1024, [])
    book = write(tmp_path / "book.txt", "the end of the " * 9)
    run = gd.train(book, model="owner/name", out=tmp_path / "run", context=8, steps=1, device="cpu")
    assert (run.record.base.address, {*fetched}) == ("owner/name@0123abc", {"0123abc"})


def test_a_failed_download_is_one_message(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route\nand a long story")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    with pytest.raises(gd.InputError, match=r"there is no folder owner/name, .*Hub.*: no route$"):
        gd.load("owner/name")


def test_a_save_does_not_replace_the_weights_of_an_imported_model(base):
    before, model = loaded(base), gd.load(base, device="cpu")
    with pytest.raises(gd.InputError, match="holds another program's model"):
        model.save(base)
    assert loaded(base) == before
    (base / "model.safetensors").rename(base / "model.safetensors.index.json")
    with pytest.raises(gd.InputError, match="holds another program's model"):
        model.save(base)


def test_a_clone_made_without_git_lfs_is_told_so(base):
    write(base / "model.safetensors", "version https://git-lfs.github.com/spec/v1\nsize 1\n")
    with pytest.raises(gd.InputError, match="git lfs pull"):
        loaded(base)


@pytest.mark.parametrize(("added", "opening"), [("<s> $A </s>", [1]), ("$A </s>", [])])
def test_an_exported_tokenizer_puts_no_end_token_after_a_prompt(base, tmp_path, added, opening):
    library = sentencepiece()
    library.post_processor = processors.TemplateProcessing(added, special_tokens=[("<s>", 1), ("</s>", 2)])
    library.save(str(base / "tokenizer.json"))
    exported = Tokenizer.from_file(str(gd.export(base, tmp_path / "out") / "tokenizer.json"))
    assert exported.encode("the").ids == [*opening, library.token_to_id("▁the")]
