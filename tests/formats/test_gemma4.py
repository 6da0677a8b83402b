"""Gemma 4, whose blocks share more than the stream. `test_families.py` has what holds for every family."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gpudrop as gd
from gpudrop.autograd import tiles
from gpudrop.backend import dtypes
from gpudrop.backend.card import Card
from gpudrop.backend.dry import DryBackend
from gpudrop.checkpoints.models import open_model
from gpudrop.data.tokenize.tokenizer import ByteTokenizer
from gpudrop.formats.gguf.export import GgufModel
from gpudrop.memory.budget import DESIGN_CARD
from gpudrop.runs import loop
from tests.data.tools import jsonl, write
from tests.formats.families import BATCH, CONFIGS, write_family
from tests.formats.test_families import assert_has_recorded_logits
from tests.formats.tools import edit_weights, write_base, write_random
from tests.formats.vocabularies import LIBRARIES, as_ours
from tests.parallel.team import team
from tests.runs.tools import BOOK, column, outcome
from tests.support import backward, gradients

GEMMA = "gemma4_text"
IDS = np.arange(600, dtype=np.uint16) ** 2 % 37
TABLE = "model.embed_tokens_per_layer.weight"
E2B = {
    "model_type": GEMMA,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_key_value_heads": 1,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
E4B = {
    "model_type": GEMMA,
    "hidden_size": 2560,
    "intermediate_size": 10_240,
    "num_hidden_layers": 42,
    "num_key_value_heads": 2,
    "num_kv_shared_layers": 18,
    "final_logit_softcapping": 30.0,
}


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr(loop, "report", lambda run: None)


@pytest.fixture
def base(tmp_path):
    return write_family(tmp_path / "base", GEMMA)


def train(data, **settings):
    return gd.train(data, **settings)


def write_config(folder, keys):
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": keys}))
    return folder


@pytest.mark.parametrize(("keys", "count"), [(E2B, 4_628_569_344), (E4B, 7_463_013_376)], ids=["E2B", "E4B"])
def test_the_published_shapes_have_as_many_parameters_as_in_transformers(keys, count, tmp_path):
    config = open_model(write_config(tmp_path, keys)).config
    assert config.parameter_count == count + config.layers  # the streams' scales are no parameters there


@pytest.mark.slow
def test_e4b_in_nf4_fits_the_default_card_with_only_its_layers_tables_on_the_host(tmp_path):
    settings = {"lora": 16, "quantize": "nf4", "context": 2048, "host_memory": "8GB", "recompute": 37}
    plan = gd.plan(model=write_config(tmp_path, E4B), **settings)
    assert plan.fits
    assert not plan.offload
    assert plan.host_parts == {"embedding": 262_144 * 42 * 256 * 2}


@pytest.mark.parametrize("recompute", [2, "block"])
@pytest.mark.parametrize("longest", [4096, 8], ids=["whole", "tiles"])
def test_borrowed_keys_and_values_have_the_same_gradient_under_recomputation(
    base, recompute, longest, monkeypatch
):
    def found(level):
        model = gd.load(base, device="cpu")
        with gd.Tape(recompute=level) as tape:
            loss = model.forward(BATCH, mode="train").loss
        tape.backward(loss)
        return gradients(model)

    untiled = found("none")
    monkeypatch.setattr(tiles, "LONGEST", longest)
    np.testing.assert_array_equal(found(recompute), kept := found("none"))
    np.testing.assert_allclose(kept, untiled, atol=1e-5)


def test_a_part_that_mixes_tokens_gets_whole_rows(base, monkeypatch):
    class Shifted(gd.Layer):
        def __init__(self, inner):
            self.inner = inner.named("")

        def forward(self, x):
            return self.inner(gd.concatenate([x[:, :1], x[:, :-1]], axis=1))

    def code(config):
        model = config.build()
        block = model.blocks.blocks[0]
        block.feed_forward = Shifted(block.feed_forward).named("")
        return model

    model = gd.load(base, device="cpu", code=code)
    whole = model.logits(BATCH.inputs).numpy()
    monkeypatch.setattr(tiles, "LONGEST", 8)
    np.testing.assert_allclose(model.logits(BATCH.inputs).numpy(), whole, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [{"optimizer": "muon"}, {"lora": 2, "lora_dropout": 0.1, "quantize": "nf4"}],
    ids=["whole", "nf4"],
)
@pytest.mark.cuda
def test_the_bits_are_the_same_resumed_recomputed_offloaded_and_on_two_ranks(base, method, tmp_path):
    np.save(data := tmp_path / "ids.npy", IDS)
    settings = {
        "model": base,
        "context": 12,
        "every": 2,
        "steps": 2,
        "dropout": 0.1,
        "val_fraction": 0,
        **method,
    }
    unbroken = gd.train(data, out=tmp_path / "unbroken", device="cuda", **settings)
    run = gd.train(data, out=tmp_path / "stopped", stop_after=1, recompute="cheap", device="cuda", **settings)
    assert outcome(gd.resume(run, recompute="block", offload="all", host_memory="1GB")) == outcome(unbroken)
    alone = gd.train(data, out=tmp_path / "alone", device="cpu", **settings)
    on_ranks = team(2).run(train, data, out=tmp_path / "ranks", device="cpu", **settings)
    assert outcome(on_ranks) == outcome(alone)


def test_a_cut_is_refused_by_name(base):
    with pytest.raises(gd.InputError, match="share keys, values or embeddings, as Gemma 4's do"):
        gd.plan(model=base, device="cpu", ranks=2, cut="1:2")


@pytest.mark.cuda
def test_the_layers_tables_stay_on_the_host_when_frozen_and_give_the_same_bits(base):
    whole, adapted = (gd.load(base, device="cuda", lora=lora) for lora in (None, gd.LoRA(2)))
    on_host = [name for name, weight in adapted.network.weights.items() if weight.store.weights.on_host]
    assert on_host == [f"blocks.{index}.layer_embedding" for index in range(6)]
    assert not any(weight.store.weights.on_host for weight in whole.network.weights.values())
    tables = gd.load(base, device="cuda", freeze="*.layer_embedding")
    np.testing.assert_array_equal(tables.logits(BATCH.inputs).numpy(), whole.logits(BATCH.inputs).numpy())


def test_a_cache_holds_only_the_layers_that_have_keys_of_their_own(base):
    cache = gd.load(base, device="cpu").cache(capacity=64)
    assert cache.nbytes == 2 * 2 * 4 * (2 * 5 * 8 + 64 * 16)  # two windows of 5, and one full layer


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_only_the_large_matrices_are_adapted_and_quantized_and_the_scales_never_train(base, quantize):
    def roles(names, ending=""):
        return {name.removesuffix(ending).rpartition(".")[2] for name in names if name.endswith(ending)}

    model = gd.load(base, device="cpu", lora=gd.LoRA(2), quantize=quantize)
    large = {"query", "key", "value", "output", "gate", "up", "down"}
    assert roles(model.parameters(), ".lora_a") == roles(model.network.architecture.quantized) == large
    backward(model, BATCH)
    assert all(p.grad.numpy().any() for name, p in model.parameters().items() if name.endswith("lora_b"))
    assert "stream_scale" not in roles(gd.load(base, device="cpu").parameters())


def test_the_text_part_is_read_from_a_model_that_also_sees_and_hears(base):
    stored = load_file(base / "model.safetensors")
    stored["model.layers.4.self_attn.k_proj.weight"] = np.ones(
        3
    )  # which the first files have, and nothing reads
    text = {name.replace("model.", "model.language_model.", 1): values for name, values in stored.items()}
    others = dict.fromkeys(("model.audio_tower.output_proj.bias", "model.embed_vision.a.weight"), np.ones(3))
    save_file(text | others, base / "model.safetensors")
    assert_has_recorded_logits(write_config(base, CONFIGS[GEMMA]), GEMMA)


@pytest.mark.parametrize("exact", [0, 2, 6], ids="{} layers in bfloat16".format)
def test_the_joined_table_is_held_in_bfloat16_only_if_that_loses_nothing(base, exact):
    def rounded(weights):
        weights[TABLE][:, : 6 * exact] = weights[TABLE][:, : 6 * exact].astype(dtypes.BFLOAT16)

    edit_weights(base, rounded)
    stored = open_model(base)
    table = stored.layout(stored.config).theirs(stored.weights())[TABLE]
    np.testing.assert_array_equal(table.astype(np.float32), load_file(base / "model.safetensors")[TABLE])
    assert table.itemsize == (2 if exact == 6 else 4)


@pytest.mark.parametrize(("quantize", "atol"), [(None, 0), ("q8_0", 0.004)])
def test_a_gguf_file_is_read_back_though_a_layer_s_columns_part_a_block(quantize, atol, tmp_path):
    family = {"name": "gemma4", "full_head_size": 16, "layer_width": 48}
    tokenizer = as_ours(LIBRARIES["gemma"]())
    stored = open_model(write_random(tmp_path / "base", tokenizer, family=family, window=4, full_layers=[1]))
    file = gd.export(stored, tmp_path / "model.gguf", quantize=quantize)
    found = GgufModel(stored.config, tokenizer, dtypes.FLOAT32, quantize, GEMMA).read(file)
    for name, values in stored.weights().items():
        np.testing.assert_allclose(found[name], values, atol=atol, rtol=0, err_msg=name)


def test_it_learns_from_scratch_by_a_settings_file(tmp_path):
    (tmp_path / "book.txt").write_bytes(BOOK)
    (config := tmp_path / "run.toml").write_text(
        "data = 'book.txt'\nmodel = 'bridge'\nlr = 0.02\nbatch = 4\n[shape]\nlayers = 4\nwindow = 4\n"
        "full_layers = [1, 3]\nfamily = { name = 'gemma4', full_head_size = 16, shared_layers = 2, layer_width = 4 }\n"
    )
    run = gd.resume(gd.train(config=config, out=tmp_path / "run", device="cpu", steps=16, stop_after=15))
    assert column(run, "loss")[-1] < column(run, "loss")[0] - 1.5
    exported = gd.export(run, tmp_path / "out")
    assert json.loads((exported / "config.json").read_text())["model_type"] == GEMMA
    assert gd.load(exported, device="cpu").config == run.record.config


def test_it_takes_float32_on_a_card_with_no_bfloat16_even_once_it_is_saved(base, tmp_path):
    old = DryBackend(Card(**DESIGN_CARD._asdict() | {"arch": 75}))
    gd.load(base, device="cpu").save(tmp_path / "saved")
    assert [open_model(one).dtype_on(old, None) for one in (base, tmp_path / "saved")] == ["float32"] * 2


def test_a_new_model_s_gradient_is_right_in_float16():
    family = {"name": "gemma4", "layer_width": 4}
    config = gd.DecoderConfig.preset("bridge", width=128, layers=4, context=64, family=family)
    found = []
    for dtype in ("float32", "float16"):
        model = gd.Decoder(config, device="cpu", dtype=dtype)
        with gd.Tape() as tape:
            loss = model.forward(gd.Batch(IDS[None, :64], IDS[None, 1:65]), mode="eval").loss * 1024
        tape.backward(loss)
        found.append(model.parameters()["blocks.0.query"].grad.numpy())
    assert np.linalg.norm(found[1] - found[0]) < 0.05 * np.linalg.norm(found[0])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"enable_moe_block": True, "num_experts": 128}, "a mixture of experts"),
        ({"attention_k_eq_v": True}, "keys that are also its values"),
        ({"model_type": "gemma4_unified"}, "its model_type is 'gemma4_unified'"),
        ({"use_bidirectional_attention": "all"}, "looks both ways"),
        ({"hidden_activation": "silu"}, "other than GELU"),
        ({"vocab_size_per_layer_input": 30}, "embeddings for other tokens"),
        ({"num_kv_shared_layers": 4}, "4 shared_layers need a layer of each of their kinds"),
        ({"global_head_dim": 1024}, "full_head_size must be a whole number from 2 to 512"),
        ({"per_layer_config": {"2": {"head_dim": 16}}}, "layers that differ in more than"),
        ({"per_layer_config": {"last": {}}}, "'last', which is not a layer's number"),
    ],
)
def test_what_is_missing_is_refused_by_name(keys, message, tmp_path):
    with pytest.raises(gd.InputError, match=message):
        gd.load(write_family(tmp_path, GEMMA, **keys), device="cpu")


@pytest.mark.parametrize("family", [GEMMA, "granite"])
def test_a_plain_transformer_does_not_pass_for_a_family_that_is_more(family, tmp_path):
    with pytest.raises(gd.InputError, match=r"start from the layers that `config\.build\(\)` gives"):
        gd.load(write_family(tmp_path, family), device="cpu", code=lambda config: gd.Transformer(config))


class Beside(gd.Layer):
    cacheable = True

    def __init__(self, part, width):
        self.part, self.added = part, gd.Linear(width, width, scale=0)

    def forward(self, x):
        return self.part(x) + self.added(x)


@pytest.mark.parametrize("family", [GEMMA, "granite"])
def test_a_layer_is_added_to_such_a_family_by_wrapping_a_part(family, tmp_path):
    def build(config):
        model = config.build()
        for block in model.blocks.blocks:
            block.feed_forward = Beside(block.feed_forward, config.width).named("")
        return model

    expected = gd.load(write_family(tmp_path, family), device="cpu").logits(BATCH.inputs).numpy()
    model = gd.load(tmp_path, device="cpu", code=build, lora=gd.LoRA(2))
    np.testing.assert_allclose(backward(model, BATCH).logits.numpy(), expected, atol=1e-4)
    assert model.parameters()["blocks.1.added"].grad.numpy().any()


def test_blocks_that_would_not_run_as_they_should_are_refused(tmp_path):
    """With no shared layers, a block in another stack would only lose its layer's input and its scale."""

    def restacked(config):
        model = config.build()
        model.blocks = gd.Stack(model.blocks.blocks)
        return model

    config = gd.DecoderConfig.preset("bridge", family={"name": "gemma4", "full_head_size": 8})
    with pytest.raises(gd.InputError, match="runs only in the stack that it came in"):
        gd.Decoder(config, code=restacked, device="cpu").logits([[1, 2]])
    stack = config.build().blocks
    with pytest.raises(TypeError):
        stack.blocks[0] = gd.Layer()
    with pytest.raises(AttributeError):
        stack.blocks += (gd.Layer(),)


@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({"layers": 2}, "full_layers"),
        ({"layers": 5, "window": 4, "full_layers": [0, 4]}, "family"),  # llama.cpp would borrow from another
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(options, lost, tmp_path):
    family = {"name": "gemma4", "full_head_size": 16, "shared_layers": 1}
    base = write_random(tmp_path / "base", as_ours(LIBRARIES["gemma"]()), family=family, **options)
    with pytest.raises(gd.InputError, match=f"gemma4, cannot have {lost} = "):
        gd.export(base, tmp_path / "model.gguf")


def test_a_new_token_gets_mean_rows_in_the_layers_tables_and_an_adapter_trains_only_its_embedding(tmp_path):
    family = {"name": "gemma4", "full_head_size": 16, "layer_width": 4}
    base = write_random(tmp_path / "base", ByteTokenizer(), family=family, vocab_size=256)
    data = write(tmp_path / "texts.jsonl", jsonl([{"text": "It needs an end token."}] * 20))
    run = gd.train(data, model=base, out=tmp_path / "run", device="cpu", lora=2, steps=1, context=24)
    assert [name for name in open_model(run).weights() if "lora" not in name] == ["embedding.new_rows"]
    merged = gd.export(run, tmp_path / "out")
    table = load_file(merged / "model.safetensors")[TABLE]
    np.testing.assert_allclose(table[256], table[:256].mean(axis=0), atol=1e-6)
    ours, exported = (gd.load(one, device="cpu").logits([[5, 256, 7]]).numpy() for one in (run, merged))
    np.testing.assert_allclose(ours, exported, atol=1e-4)


def test_a_chat_whose_template_rewrites_its_history_answers_as_a_new_one_would(tmp_path):
    """By then the windows that two layers share have moved on."""
    template = (
        "{% for m in messages %}<s>{{ m.role[0] }} {{ m.content[-9:] }}</s>{% endfor %}"
        "{{ '<s>a the end of ' if add_generation_prompt }}"
    )
    family = {"name": "gemma4", "full_head_size": 8, "shared_layers": 2, "layer_width": 4}
    write_base(tmp_path, template, family=family, layers=4, window=3, full_layers=[1, 3], width=48)
    options = {"device": "cpu", "dtype": "float64", "temperature": 0, "max_tokens": 6}
    talk, answers = gd.chat(tmp_path, **options), []
    for question in ("the end", "of the", "the end"):
        fresh = gd.chat(tmp_path, **options)
        fresh.messages[:] = [dict(message) for message in talk.messages]
        answers.append("".join(talk.say(question)))
        assert answers[-1] == "".join(fresh.say(question))
    assert answers[0] != answers[2], "the history must matter, or nothing was shown"
