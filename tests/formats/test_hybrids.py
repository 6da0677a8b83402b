"""Qwen3.5, LFM2 and LFM3, whose layers have state. `test_families.py` has what holds for every family."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gpudrop as gd
from gpudrop import cli
from gpudrop.autograd import tiles
from gpudrop.backend.card import Card
from gpudrop.backend.dry import DryBackend
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.checkpoints.models import open_model
from gpudrop.formats.gguf.export import GgufModel
from gpudrop.memory.budget import DESIGN_CARD, Budget
from gpudrop.runs import loop
from profiling.shapes import HYBRIDS as SHAPES
from tests.formats.families import BATCH, CONFIGS, write_family
from tests.formats.test_families import assert_has_recorded_logits
from tests.formats.tools import write_base, write_random
from tests.formats.vocabularies import LIBRARIES, as_ours
from tests.parallel.team import team
from tests.runs.tools import BOOK, column, outcome, snapshot
from tests.support import backward, bits, gradients, random_batch

QWEN = "qwen3_5_text"
HYBRIDS = [QWEN, "lfm2", "lfm3"]
SMALL_QWEN = {"name": "qwen3_5", "key_heads": 2, "value_heads": 4, "key_size": 8, "value_size": 8}
IDS = np.arange(600, dtype=np.uint16) ** 2 % 37


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr(loop, "report", lambda run: None)


def write_long(folder, family):
    """For rows of several chunks."""
    return write_family(folder, family, max_position_embeddings=256)


def train(**settings):
    return gd.train(**settings)


EVERYWHERE = [
    *((family, "cpu") for family in HYBRIDS),
    *(pytest.param(family, "cuda", marks=pytest.mark.slow) for family in ("lfm2", "lfm3")),
    pytest.param(QWEN, "cuda", marks=pytest.mark.thorough),
]


@pytest.mark.parametrize(("family", "device"), EVERYWHERE)
def test_documents_stay_apart_wherever_their_bounds_fall_in_a_chunk(family, device, tmp_path):
    edges, whole = [0, 1, 3, 64, 65, 127, 150], random_batch(1, 1, 150, 40)
    model, apart = (gd.load(write_long(tmp_path, family), device=device, dtype="float64") for _ in range(2))
    documents = np.repeat(range(6), np.diff(edges))
    logits = backward(model, gd.Batch(whole.inputs, whole.targets, [documents])).logits.numpy()
    for at in map(slice, edges, edges[1:]):
        with gd.Tape() as tape:
            out = apart.forward(gd.Batch(whole.inputs[:, at], whole.targets[:, at]), mode="train")
            loss = out.loss * out.count / 150
        np.testing.assert_allclose(logits[:, at], out.logits.numpy(), atol=1e-10)
        tape.backward(loss)
    np.testing.assert_allclose(gradients(model), gradients(apart), atol=1e-10)


@pytest.mark.parametrize(("family", "device"), EVERYWHERE)
def test_decoding_carries_the_state_across_chunks_and_calls(family, device, tmp_path):
    model, ids = (
        gd.load(write_long(tmp_path, family), device=device, dtype="float64"),
        IDS[:280].reshape(2, -1),
    )
    cache, whole, edges = model.cache(rows=2), model.logits(ids).numpy(), [0, 2, 3, 73, 74, 75, 140]
    for at in map(slice, edges, edges[1:]):
        np.testing.assert_allclose(model.decode(ids[:, at], cache).numpy(), whole[:, at.stop - 1], atol=1e-10)
    assert cache.nbytes


@pytest.mark.parametrize("family", [SMALL_QWEN, pytest.param("lfm3", marks=pytest.mark.thorough)])
def test_a_chat_whose_template_rewrites_its_history_answers_as_a_new_one_would(family, tmp_path):
    """As Qwen's drops old reasoning, this marks only the answer to come."""
    template = (
        "{% for m in messages %}<s>{{ m.role[0] }} {{ m.content[-9:] }}</s>{% endfor %}"
        "{{ '<s>a the end of ' if add_generation_prompt }}"
    )
    write_base(tmp_path, template, family=family, layers=4, width=48)
    options = {"device": "cpu", "dtype": "float64", "temperature": 0, "max_tokens": 8}
    talk, fresh = gd.chat(tmp_path, **options), gd.chat(tmp_path, **options)
    first, _ = ("".join(talk.say(question)) for question in ("the end", "of the"))
    fresh.messages[:] = [dict(message) for message in talk.messages]
    assert "".join(talk.say("the end")) == "".join(fresh.say("the end")) != first


METHODS = [
    (QWEN, {"lora": 2, "lora_dropout": 0.1, "quantize": "nf4"}),
    pytest.param(QWEN, {"optimizer": "muon"}, marks=pytest.mark.thorough),
    pytest.param("lfm2", {"lora": 2, "quantize": "int8"}, marks=pytest.mark.thorough),
    pytest.param("lfm3", {}, marks=pytest.mark.thorough),
]


@pytest.fixture
def settings(family, method, tmp_path):
    np.save(data := tmp_path / "ids.npy", IDS)
    run = {"context": 70, "every": 2, "steps": 2, "dropout": 0.1, "val_fraction": 0}
    return {"data": data, "model": write_long(tmp_path / "base", family), **run, **method}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "method"), METHODS)
@pytest.mark.cuda
def test_the_bits_are_the_same_resumed_recomputed_and_offloaded(settings, tmp_path):
    unbroken = gd.train(out=tmp_path / "unbroken", device="cuda", **settings)
    run = gd.train(out=tmp_path / "stopped", device="cuda", stop_after=1, recompute="cheap", **settings)
    assert outcome(gd.resume(run, recompute="block", offload="all", host_memory="1GB")) == outcome(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "method"), METHODS)
@pytest.mark.posix("they start ranks with MPICH")
def test_the_bits_are_the_same_on_two_ranks(settings, tmp_path):
    alone = gd.train(out=tmp_path / "alone", device="cpu", **settings)
    assert outcome(team(2).run(train, out=tmp_path / "ranks", device="cpu", **settings)) == outcome(alone)


@pytest.mark.parametrize("family", [QWEN, "lfm3"])
def test_rows_in_tiles_have_the_gradients_of_whole_ones_and_keep_their_bits_recomputed(
    family, tmp_path, monkeypatch
):
    def found(recompute):
        model = gd.load(base, device="cpu", dtype="float64")
        with gd.Tape(recompute=recompute) as tape:
            loss = model.forward(BATCH, mode="train").loss
        tape.backward(loss)
        return gradients(model)

    base = write_family(tmp_path, family)
    whole = found("none")
    monkeypatch.setattr(tiles, "LONGEST", 8)
    np.testing.assert_allclose(found("none"), whole, atol=1e-11)
    assert bits(found("block")) == bits(found("none")) != bits(whole)


def test_qwen_s_text_part_is_read_from_a_model_that_also_sees(tmp_path):
    stored = load_file(write_family(tmp_path, QWEN) / "model.safetensors")
    text = {name.replace("model.", "model.language_model."): values for name, values in stored.items()}
    others = dict.fromkeys(("model.visual.merger.norm.weight", "mtp.fc.weight"), np.ones(3))
    save_file(text | others, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": CONFIGS[QWEN]}))
    assert_has_recorded_logits(tmp_path, QWEN)


def test_with_no_generation_config_the_text_part_names_the_end_tokens(tmp_path):
    write_base(tmp_path, family=SMALL_QWEN, width=48)
    (tmp_path / "generation_config.json").unlink()
    text = json.loads((tmp_path / "config.json").read_text()) | {"eos_token_id": 7}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    assert 7 in open_model(tmp_path).tokenizer().stops


@pytest.mark.parametrize(
    ("family", "large", "small"),
    [
        (QWEN, "attention_gate delta_qkv delta_gate delta_output", "delta_beta delta_step"),
        pytest.param("lfm3", "convolution_input convolution_output", "head_gate", marks=pytest.mark.slow),
    ],
)
def test_only_the_large_matrices_are_adapted_quantized_and_given_to_muon(family, large, small, tmp_path):
    def roles(names, ending=""):
        return {name.removesuffix(ending).rpartition(".")[2] for name in names if name.endswith(ending)}

    base, large = write_family(tmp_path / "base", family), {*large.split(), "query", "key", "value", "output"}
    large |= {"gate", "up", "down"}
    model = gd.load(base, device="cpu", lora=gd.LoRA(2), quantize="nf4")
    assert roles(model.parameters(), ".lora_a") == roles(model.network.architecture.quantized) == large
    every = gd.load(base, device="cpu", lora=gd.LoRA(2, targets="all-linear"))
    assert roles(every.parameters(), ".lora_a") == large | {*small.split()}

    np.save(data := tmp_path / "ids.npy", IDS)
    settings = {"model": base, "device": "cpu", "steps": 1, "context": 8, "optimizer": "muon", "lr": 0.01}
    runs = [gd.train(data, out=tmp_path / f"{decay}", weight_decay=decay, **settings) for decay in (0, 1)]
    moments = load_file(snapshot(runs[0], 1) / "optimizer.safetensors")
    assert roles(name for name in moments if "/momentum/" in name) == large
    plain, decayed = (load_file(snapshot(run, 1) / "model.safetensors") for run in runs)
    differing = roles(name for name in plain if (plain[name] != decayed[name]).any())
    assert differing - {"embedding", "head"} == large | {*small.split()}


@pytest.mark.parametrize(
    ("shape", "model_type", "mixers"),
    [
        (
            "family = { name = 'qwen3_5', key_heads = 1, value_heads = 2, key_size = 8, value_size = 8 }",
            QWEN,
            "ddda",
        ),
        pytest.param(
            "family = 'lfm2'\nmixers = ['convolution', 'attention', 'attention']",
            "lfm2",
            "caac",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "family = 'lfm3'\nwindow = 4\nfull_layers = [3]\npost_norms = true",
            "lfm3",
            "caca",
            marks=pytest.mark.slow,
        ),
    ],
    ids=HYBRIDS,
)
def test_each_learns_from_scratch_by_a_settings_file(shape, model_type, mixers, tmp_path):
    (tmp_path / "book.txt").write_bytes(BOOK)
    (config := tmp_path / "run.toml").write_text(
        f"data = 'book.txt'\nmodel = 'bridge'\nlr = 0.02\nbatch = 4\n[shape]\nlayers = 4\n{shape}\n"
    )
    flags = f"--config={config}", f"--out={tmp_path / 'run'}", "--device=cpu", "--steps=16", "--stop-after=15"
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["train", *flags])
    run = gd.resume(tmp_path / "run")
    assert column(run, "loss")[-1] < column(run, "loss")[0] - 1.5
    assert "".join(mixer[0] for mixer in run.record.config.mixers) == mixers
    exported = gd.export(run, tmp_path / "out")
    assert json.loads((exported / "config.json").read_text())["model_type"] == model_type
    assert gd.load(exported, device="cpu").config == run.record.config
    assert gd.plan(config=config, model=exported, device="cpu").fits  # its shape agrees with its own model


def test_a_block_of_one_s_own_has_the_mixer_of_its_layer(tmp_path):
    class Opening(gd.Block):
        def __init__(self, config):
            super().__init__(config)
            self.extra = gd.Linear(config.width, config.width, scale=0)

        def forward(self, x, tokens):
            return super().forward(x, tokens) + self.extra(x.value)

    base = write_family(tmp_path, QWEN)
    model = gd.load(base, device="cpu", code=lambda config: gd.Transformer(config, Opening), lora=gd.LoRA(2))
    expected = gd.load(base, device="cpu").logits(BATCH.inputs)
    np.testing.assert_allclose(model.logits(BATCH.inputs), expected, atol=1e-4)
    backward(model, BATCH)
    assert model.parameters()["blocks.0.extra"].grad.numpy().any()


@pytest.mark.parametrize(("family", "dtype"), [(QWEN, "float32"), ("lfm2", "float16")])
def test_qwen_takes_float32_on_a_card_with_no_bfloat16(family, dtype, tmp_path):
    old = DryBackend(Card(**DESIGN_CARD._asdict() | {"arch": 75}))
    assert open_model(write_family(tmp_path, family)).dtype_on(old, None) == dtype


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        (QWEN, {"model_type": "qwen3_5_moe", "text_config": {"num_experts": 256}}, "a mixture of experts"),
        ("lfm2", {"model_type": "lfm2_moe", "num_experts": 32}, "mixture of experts .'lfm2_moe'"),
        (QWEN, {"attention_bias": True}, "biases in attention"),
        (QWEN, {"hidden_act": "gelu_new"}, "other than SiLU"),
        (QWEN, {"output_gate_type": "sigmoid"}, "a gate other than SiLU"),
        (QWEN, {"layer_types": ["linear_attention"]}, "its layer_types must be one of"),
        (QWEN, {"linear_num_value_heads": 5}, "must be a multiple of its key_heads"),
        (QWEN, {"linear_key_head_dim": "8"}, "key_size must be a whole number"),
        ("lfm2", {"conv_bias": True}, "biases in its convolutions"),
        ("lfm2", {"conv_L_cache": 99}, "taps must be a whole number from 1 to"),
        ("lfm2", {"block_multiple_of": 0}, "its block_multiple_of cannot be used"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}, "its layer_types must be one of"),
        ("lfm3", {"sliding_window": None}, "it has no sliding_window"),
    ],
)
def test_what_is_missing_is_refused_by_name(family, keys, message, tmp_path):
    with pytest.raises(gd.InputError, match=message):
        gd.load(write_family(tmp_path, family, **keys), device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "mamba"}, "the name of a family must be one of .*'lfm2'"),
        ({"family": {"name": "lfm2", "tap": 3}}, "no setting of lfm2 'tap'; the nearest is 'taps'"),
        ({"family": {"name": "lfm3", "head_gates": 1}}, "head_gates must be true or false"),
        ({"mixers": ["delta"]}, "give the family too"),
        ({"family": "lfm2", "mixers": ["delta"]}, "one of 'convolution', 'attention', not 'delta'"),
        ({"family": "lfm2", "mixers": "convolution"}, "must be a list of names"),
        ({"family": "lfm2", "mixers": ["attention"] * 3}, "3 names, but there are 2 layers"),
    ],
)
def test_a_bad_family_is_refused_by_name(options, message):
    with pytest.raises(gd.InputError, match=message):
        gd.DecoderConfig.preset("bridge", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "lfm3"}, "no architecture of llama.cpp's for lfm3"),
        ({"family": SMALL_QWEN, "mixers": ["attention", "delta"]}, "qwen35, cannot have mixers"),
        ({"family": SMALL_QWEN | {"value_size": 4}}, "qwen35, cannot have family"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(options, message, tmp_path):
    base = write_random(tmp_path / "base", as_ours(LIBRARIES["qwen"]()), **options)
    with pytest.raises(gd.InputError, match=message):
        gd.export(base, tmp_path / "model.gguf")


def test_a_quantized_file_keeps_all_that_sets_the_decays_whole(tmp_path):
    stored = open_model(write_random(tmp_path / "base", as_ours(LIBRARIES["qwen"]()), family=SMALL_QWEN))
    file = gd.export(stored.address, tmp_path / "model.gguf", quantize="q4_0")
    written = GgufModel(stored.config, stored.tokenizer(), FLOAT32, "q4_0", None).read(file)
    rounded = {
        name for name, values in stored.weights().items() if np.abs(written[name] - values).max() > 1e-6
    }
    assert {name.rpartition(".")[2] for name in rounded if "delta" in name} == {
        "delta_qkv",
        "delta_gate",
        "delta_output",
    }


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("Qwen3.5-0.8B", 752_393_024), ("Qwen3.5-9B", 8_953_803_264), ("LFM2-1.2B", 1_170_340_608)],
)
def test_the_published_shapes_have_the_parameters_that_transformers_counts(name, parameters):
    assert gd.DecoderConfig.preset("laptop", **SHAPES[name]["shape"]).parameter_count == parameters


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "quantize", "streams"),
    [("Qwen3.5-2B", None, False), ("Qwen3.5-4B", "int8", False), ("Qwen3.5-9B", "nf4", True)],
)
def test_qwen_is_planned_for_8_gb(name, quantize, streams):
    flags = {"context": 2048, "lora": 16, "quantize": quantize, "host_memory": "16GB"}
    plan = gd.plan(**SHAPES[name], **flags, memory=Budget.of(DESIGN_CARD).total)
    assert plan.fits
    assert streams or "weights" not in plan.offload
