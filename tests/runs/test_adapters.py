"""Runs that train an adapter, and adapters as models."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gpudrop as gd
from gpudrop import cli
from gpudrop.checkpoints.models import open_model
from gpudrop.formats.hugging_face import export
from tests.data.tools import chat, jsonl, write
from tests.formats.families import BATCH, CONFIGS, write_family
from tests.formats.tools import SHAPE, edit_weights, write_base
from tests.parallel.team import team
from tests.parallel.tools import write_answers
from tests.runs.tools import column, edit_json, outcome, snapshot
from tests.support import shaken, words_of

LORA = {"lora": 2, "lora_dropout": 0.2, "context": 24, "batch": 2, "every": 2, "steps": 3, "lr": 0.01}
LORA["eval_every"] = 3


@pytest.fixture
def base(tmp_path):
    write_base(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def chats(tmp_path):
    return write(
        tmp_path / "chats.jsonl", jsonl(chat("the " * (1 + n % 4), "end " * (1 + n % 2)) for n in range(30))
    )


@pytest.fixture
def adapt(train, base, chats):
    return lambda **changes: train(chats, **{"model": base} | LORA | changes)


def logits(model, ids=BATCH.inputs):
    return gd.load(model, device="cpu").logits(ids).numpy()


def train_on_ranks(data, **settings):
    return gd.train(data, **settings)


@pytest.mark.parametrize(
    "quantize",
    [pytest.param(None, marks=pytest.mark.thorough), "nf4", pytest.param("int8", marks=pytest.mark.slow)],
)
@pytest.mark.posix("they start ranks with MPICH")
def test_the_bits_are_the_same_resumed_recomputed_on_two_ranks_and_cut(
    adapt, base, chats, tmp_path, quantize
):
    unbroken, run = adapt(quantize=quantize), adapt(quantize=quantize, stop_after=1, recompute="block")
    assert outcome(gd.resume(run, recompute="cheap")) == outcome(unbroken)
    for cut in ("none", "1:2"):
        settings = LORA | {
            "model": base,
            "device": "cpu",
            "quantize": quantize,
            "out": tmp_path / cut[0],
            "cut": cut,
        }
        team(2).run(train_on_ranks, chats, stop_after=2, **settings)
        assert outcome(team(2).run(resume_on_ranks, settings["out"])) == outcome(unbroken)


@pytest.mark.thorough
@pytest.mark.posix("they start ranks with MPICH")
def test_muon_trains_adapters_with_the_same_bits_on_two_ranks(adapt, base, chats, tmp_path):
    run = adapt(optimizer="muon")
    assert {
        name.rsplit(".")[-1]
        for name in load_file(snapshot(run, 3) / "optimizer.safetensors")
        if "/momentum/" in name
    } == {"lora_a", "lora_b"}
    settings = LORA | {"model": base, "device": "cpu", "optimizer": "muon", "out": tmp_path / "ranks"}
    assert outcome(team(2).run(train_on_ranks, chats, **settings)) == outcome(run)


ADDING = """
import gpudrop as gd

class Wider(gd.Block):
    def __init__(self, config):
        super().__init__(config)
        self.extra, self.opening = gd.Linear(config.width, config.width), gd.Weight(config.width)

    def forward(self, x, tokens):
        x = super().forward(x, tokens)
        return x + self.opening * self.extra(x.value)

def build(config):
    return gd.Transformer(config, Wider)
"""


def test_the_layers_that_code_adds_train_whole_beside_the_adapters(adapt, base, chats, tmp_path):
    code = write(tmp_path / "adding.py", ADDING)
    first = gd.load(base, device="cpu", code=code, lora=gd.LoRA(2), quantize="nf4")
    plain = gd.load(base, device="cpu", quantize="nf4")
    np.testing.assert_allclose(first.logits(BATCH.inputs), plain.logits(BATCH.inputs), atol=1e-5)
    unbroken, run = adapt(code=code, quantize="nf4"), adapt(code=code, quantize="nf4", stop_after=1)
    assert outcome(gd.resume(run, code=code, recompute="block")) == outcome(unbroken)

    stored = load_file(snapshot(run, 3) / "model.safetensors")
    whole = {name for name in stored if "lora" not in name}
    assert whole == {f"blocks.{n}.{name}" for n in range(2) for name in ("extra", "opening")}
    assert stored.keys() == first.parameters().keys()
    assert not any("extra.lora" in name for name in stored)
    assert all((stored[name] != first.parameters()[name].numpy()).any() for name in whole)
    assert gd.score(run, device="cpu", code=code).loss == column(run, "val_loss")[-1]
    further = adapt(model=run.folder, code=code, steps=1, lr=1e-9)
    np.testing.assert_allclose(
        load_file(snapshot(further, 1) / "model.safetensors")["blocks.1.opening"],
        stored["blocks.1.opening"],
        atol=1e-6,
    )


def test_an_added_layer_that_leaks_behind_a_shut_gate_is_refused(adapt, tmp_path):
    code = write(tmp_path / "leaking.py", ADDING.replace("(x.value)", "(x.value[:, ::-1])"))
    with pytest.raises(gd.InputError, match="depends on later tokens"):
        adapt(code=code)


def resume_on_ranks(run):
    return gd.resume(run)


def test_a_snapshot_holds_only_the_adapter_and_needs_its_base_unchanged(adapt, base):
    run = adapt(stop_after=2)
    for file in ("model.safetensors", "optimizer.safetensors"):
        assert {name.rpartition(".")[2] for name in load_file(snapshot(run, 2) / file)} == {
            "lora_a",
            "lora_b",
        }
    edit_weights(base, lambda tensors: tensors.update({"model.norm.weight": np.ones(12)}))
    for use in (gd.resume, gd.load):
        with pytest.raises(gd.InputError, match=r"needs its base, and .* has other weights now"):
            use(run)


def test_eval_sample_replay_and_diff_work(adapt):
    run, other = adapt(quantize="nf4", lr=None), adapt(quantize="nf4")
    assert run.record.settings.lr == 2e-4
    assert gd.score(run, device="cpu").loss == column(run, "val_loss")[-1]
    assert "".join(gd.sample(run, "the", max_tokens=9, device="cpu", chat=True))
    again = gd.replay(run, 2)
    assert (again.mismatch, again.tickets[0][0].site) == (None, "query.lora")
    assert {token.text.strip() for token in again.worst_tokens} <= {"end", "e", "n", "d", "</s>", ""}
    assert gd.diff(run, other).tensor.name == "blocks.0.query.lora_a"


def test_eval_takes_quantize_for_any_model(adapt, base, chats):
    whole, small = (
        gd.score(base, chats, context=24, device="cpu", quantize=kind).loss for kind in (None, "nf4")
    )
    untrained = gd.score(adapt(quantize="nf4", lr=1e-30), chats, context=24, device="cpu").loss
    assert whole != small == pytest.approx(untrained, abs=1e-6)


@pytest.mark.parametrize("tied", [True, False])
def test_a_new_end_token_is_learned_and_goes_out_in_both_formats(train, tmp_path, tied):
    gd.Decoder(gd.DecoderConfig.preset("bridge", vocab_size=256, tied=tied), device="cpu").save(
        tmp_path / "base"
    )
    answers = write_answers(tmp_path)
    run = train(answers, model=tmp_path / "base", lora=2, lora_targets="key", steps=30, lr=0.05)
    ids = [list(b"7:??abababab")]
    assert logits(run, ids)[0, -1, 256] > logits(run, ids)[0, -1, :256].mean() + 2
    assert {name for name in gd.load(run, device="cpu").parameters() if "new_rows" in name} == {
        "embedding.new_rows",
        *["head.new_rows"] * (not tied),
    }
    for form in ("transformers", "peft"):
        exported = gd.export(run, tmp_path / form, format=form)
        np.testing.assert_allclose(logits(exported, [[256, 1, 256]]), logits(run, [[256, 1, 256]]), atol=1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_new_rows_have_the_gradients_of_a_table_that_trains(train, tmp_path, tied, device):
    gd.Decoder(gd.DecoderConfig.preset("bridge", vocab_size=256, tied=tied), device="cpu").save(
        tmp_path / "base"
    )
    settings = {"model": tmp_path / "base", "steps": 1, "lr": 1e-30}
    runs = train(write_answers(tmp_path), lora=2, **settings), train(write_answers(tmp_path), **settings)
    adapted, whole = (gd.load(run, device=device, dtype="float32") for run in runs)
    for model in (adapted, whole):
        with gd.Tape() as tape:
            loss = model.forward(gd.Batch([[1, 256, 2, 256]], [[256, 2, -100, 256]]), mode="train").loss
        tape.backward(loss)
    for table in ("embedding", *["head"] * (not tied)):
        found, expected = adapted.parameters()[f"{table}.new_rows"].grad, whole.parameters()[table].grad
        np.testing.assert_allclose(found.numpy(), expected.numpy()[256:], atol=3e-5)
        assert found.numpy().any()


@pytest.mark.parametrize(
    ("family", "targets"), [("qwen3", "q_proj,v_proj"), ("phi3", ()), ("gpt2", "blocks.1.key")]
)
def test_an_adapter_goes_out_and_comes_back_in_peft_s_format(tmp_path, family, targets):
    model = shaken(
        gd.load(write_family(tmp_path / "base", family), device="cpu", lora=gd.LoRA(2, 3, targets=targets))
    )
    model.save(tmp_path / "ours")
    theirs = gd.export(tmp_path / "ours", tmp_path / "theirs", format="peft")
    np.testing.assert_allclose(logits(theirs), model.logits(BATCH.inputs).numpy(), atol=1e-5)


def test_an_int8_run_replays_is_scored_as_asked_and_merges_into_the_original_weights(adapt, base, tmp_path):
    run, told = adapt(quantize="int8"), []
    own = column(run, "val_loss")[-1]
    assert gd.score(run, device="cpu").loss == own != gd.score(run, device="cpu", quantize="nf4").loss
    assert gd.replay(run, 3).mismatch is None
    merged = gd.export(run, tmp_path / "merged", validate=lambda *losses: told.append(losses), device="cpu")
    assert told == [(pytest.approx(own, abs=0.02), own)]
    adapter, name = load_file(snapshot(run, 3) / "model.safetensors"), "blocks.1.down"
    expected = open_model(base).weights()[name] + adapter[f"{name}.lora_a"] @ adapter[f"{name}.lora_b"]
    np.testing.assert_allclose(open_model(merged).weights()[name], expected, atol=1e-7)
    theirs = gd.export(run, tmp_path / "theirs", format="peft")
    assert "BitsAndBytes" not in (theirs / "README.md").read_text()
    np.testing.assert_array_equal(logits(theirs), logits(run))


def test_an_export_for_peft_remembers_that_its_base_was_quantized(adapt, tmp_path):
    theirs = gd.export(run := adapt(quantize="nf4"), tmp_path / "theirs", format="peft")
    for model in (theirs, gd.export(theirs, tmp_path / "merged"), adapt(model=theirs, lora=None, lr=1e-30)):
        np.testing.assert_allclose(logits(model), logits(run), atol=1e-5)
    file = theirs / "adapter_model.safetensors"
    tensors = {name: values.copy() for name, values in load_file(file).items()}
    save_file(tensors, file)
    assert np.abs(logits(theirs) - logits(run)).max() > 1e-3
    save_file(tensors, file, {"gpudrop.quantize": "fp2"})
    with pytest.raises(gd.InputError, match=r"gpudrop\.quantize.*fp2"):
        logits(theirs)


def test_an_adapter_is_trained_further_on_the_same_base(adapt, base, tmp_path):
    first = adapt(lora_alpha=8)
    for earlier in (first.folder, gd.export(first, tmp_path / "peft", format="peft")):
        further = adapt(model=earlier, lora=None, lr=1e-30)
        assert further.record.adaptation.base.address == str(base)
        np.testing.assert_allclose(logits(further), logits(first), atol=1e-6)
    with pytest.raises(gd.InputError, match="an adapter of rank 2 and alpha 8; leave --lora out"):
        adapt(model=first.folder, lora=4)
    with pytest.raises(gd.InputError, match="leave --lora-alpha and --lora-targets out"):
        adapt(model=first.folder, lora=None, lora_alpha=3, lora_targets="key")


@pytest.mark.parametrize(
    "changes",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["norm"]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"alpha_pattern": {"q_proj": 1}},
        {"rank_pattern": {"q_proj": 1}},
        {"trainable_token_indices": [1, 5]},
        {"some_new_config": {"on": True}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_an_option_of_peft_s_that_we_lack_is_refused_by_name(base, tmp_path, changes):
    folder = exported_adapter(base, tmp_path / "theirs", **changes)
    with pytest.raises(gd.InputError, match=next(iter(changes))):
        gd.load(folder, device="cpu")


def exported_adapter(base, folder, **changes):
    shaken(gd.load(base, device="cpu", lora=gd.LoRA(2))).save(folder.with_name("ours"))
    gd.export(folder.with_name("ours"), folder, format="peft")
    edit_json(folder / "adapter_config.json", lambda keys: keys.update(changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "gone"}, "base_model_name_or_path, and gone is not a folder"),
        ({"base_model_name_or_path": "ours"}, "ours is an adapter too"),
        ({"base_model_name_or_path": "theirs"}, "theirs is an adapter too"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be"),
        ({"r": 3}, "does not have rank 3"),
    ],
)
def test_an_adapter_s_config_that_makes_no_model_is_refused(base, tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gd.InputError, match=message):
        gd.load(exported_adapter(base, tmp_path / "theirs", **changes), device="cpu")


def test_an_adapter_keeps_the_stops_and_the_usual_context_of_its_base(base, tmp_path):
    edit_json(base / "generation_config.json", lambda keys: keys.update(eos_token_id=[2, 7]))
    theirs = exported_adapter(base, tmp_path / "theirs", revision="main")
    for model in map(open_model, (theirs, tmp_path / "ours")):
        assert (model.tokenizer().stops, model.usual_context) == ((2, 7), 1024)


def test_the_adapters_of_a_part_that_sees_are_left_out(tmp_path):
    base = write_family(tmp_path / "base", "gemma3_text")
    whole = {"model_type": "gemma3", "text_config": CONFIGS["gemma3_text"], "hidden_size": 7}
    (base / "config.json").write_text(json.dumps(whole))
    file = exported_adapter(base, tmp_path / "theirs") / "adapter_model.safetensors"
    sees = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj.lora_A.weight"
    save_file(
        {name: values.copy() for name, values in load_file(file).items()} | {sees: np.ones((2, 3))}, file
    )
    np.testing.assert_array_equal(logits(file.parent), logits(tmp_path / "ours"))


def test_an_adapter_of_peft_s_needs_the_code_that_built_its_base(base, tmp_path):
    theirs = exported_adapter(base, tmp_path / "theirs", base_model_name_or_path=str(tmp_path / "own"))
    gd.load(base, device="cpu", code=lambda config: gd.Transformer(config)).save(tmp_path / "own")
    with pytest.raises(gd.InputError, match="give that with --code"):
        gd.load(theirs, device="cpu")


def test_a_file_that_holds_both_is_the_base_of_its_export_and_is_not_saved_over(tmp_path):
    model = shaken(gd.Decoder(gd.DecoderConfig(**SHAPE, context=19), device="cpu", lora=gd.LoRA(2)))
    model.save(tmp_path / "both")
    with pytest.raises(gd.InputError, match="holds this adapter's base"):
        gd.load(tmp_path / "both", device="cpu").save(tmp_path / "both")
    theirs = gd.export(tmp_path / "both", tmp_path / "theirs", format="peft")
    assert (theirs / "base" / "config.json").is_file()
    np.testing.assert_allclose(logits(theirs), model.logits(BATCH.inputs).numpy(), atol=1e-5)


def test_a_large_export_is_in_shards(adapt, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 14_000)
    folder = gd.export(run := adapt(), tmp_path / "out")
    shards = set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert shards == {path.name for path in folder.glob("*.safetensors")}
    assert len(shards) == 3
    np.testing.assert_allclose(logits(folder), logits(run), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora": None, "lora_dropout": None, "quantize": "nf4"}, "--quantize goes with --lora"),
        ({"model": "tiny"}, "tiny is a preset"),
        ({"quantize": "int4"}, "--quantize must be one of 'int8', 'nf4'"),
    ],
)
def test_settings_that_make_no_adapter_are_refused(adapt, changes, message):
    with pytest.raises(gd.InputError, match=message):
        adapt(**changes)


@pytest.mark.parametrize(
    ("layers", "memory", "advised"),
    [
        (2, "13MB", "--lora 16"),
        (2, "8MB", "--lora 16 --quantize int8"),
        (8, "20.0MB", "--lora 16 --quantize nf4"),
    ],
)
def test_a_model_that_does_not_fit_is_told_the_nearest_command_and_that_works(
    chats, tmp_path, layers, memory, advised
):
    write_base(tmp_path / "large", width=192, ffn_width=1536, layers=layers)
    settings = {"model": tmp_path / "large", "context": 24, "steps": 1, "device": "cpu", "memory": memory}
    with pytest.raises(gd.InputError, match=f"fits with (.*, or with )?{advised}( --r.*)?$") as refusal:
        gd.train(chats, out=tmp_path / "run", **settings)
    flags = [f"--{name}={value}" for name, value in settings.items()] + words_of(
        str(refusal.value).split("with ")[-1]
    )
    with pytest.raises(SystemExit, match="0"):
        cli.main(["train", str(chats), f"--out={tmp_path / 'run'}", *flags])


@pytest.mark.parametrize("context", [32, 33])
def test_a_context_beyond_the_base_s_is_warned_of(train, tmp_path, context, caplog):
    write_base(tmp_path / "short", context=32)
    train(model=tmp_path / "short", context=context, steps=1)
    assert ("is beyond the 32" in caplog.text) == (context > 32)
