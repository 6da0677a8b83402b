"""A model of the user's own, and frozen weights, get all that a preset gets."""

import logging
import runpy
import shutil

import numpy as np
import pytest

import gpudrop as gd
from tests import emulator
from tests.parallel.team import team
from tests.runs.tools import column, outcome
from tests.support import EXAMPLES, bits, random_batch

OWN_BLOCK, OWN_KERNEL = EXAMPLES / "own_block.py", EXAMPLES / "own_kernel.py"
SETTINGS = {"every": 2, "dropout": 0.25, "steps": 4, "eval_every": 4, "batch": 2}
READS_THE_HOST = """
import gpudrop as gd

class Block(gd.Block):
    def forward(self, x, tokens):
        x = super().forward(x, tokens).value
        return x / float(gd.mean(self.ffn_norm.gain))

def build(config):
    return gd.Transformer(config, Block)
"""


def train_on_ranks(data, **settings):
    return gd.train(data, **settings)


@pytest.mark.parametrize(
    "asked",
    [
        {"code": OWN_BLOCK},
        {"code": OWN_KERNEL},
        {"freeze": ["embedding", "blocks.0.query", "*.up"]},
        {"code": OWN_BLOCK, "freeze": "blocks.0.up", "optimizer": "muon"},
    ],
    ids=["own block", "own kernel", "frozen", "muon"],
)
@pytest.mark.posix("they start ranks with MPICH")
def test_the_bits_are_the_same_resumed_recomputed_on_two_ranks_and_cut(train, book, tmp_path, asked):
    unbroken, code = train(**SETTINGS, **asked), asked.get("code")
    run = train(**SETTINGS, **asked, stop_after=1, recompute="block")
    gd.resume(run, code=code, stop_after=3, recompute="cheap")
    assert outcome(gd.resume(run, code=code, recompute="none")) == outcome(unbroken)
    for cut in ("none", "1:2"):
        settings = (
            SETTINGS | asked | {"model": "bridge", "device": "cpu", "out": tmp_path / cut[0], "cut": cut}
        )
        assert outcome(team(2).run(train_on_ranks, book, **settings)) == outcome(unbroken)


@pytest.mark.parametrize("code", [OWN_BLOCK, OWN_KERNEL])
@pytest.mark.cuda
def test_on_a_gpu_too_it_resumes_and_recomputes_to_the_same_bits(train, code):
    settings = SETTINGS | {"code": code, "device": "cuda", "steps": 3}
    run = gd.resume(train(**settings, stop_after=1), code=code, recompute="block")
    assert outcome(run) == outcome(train(**settings))


@pytest.mark.emulated
@pytest.mark.parametrize("code", [OWN_BLOCK, OWN_KERNEL])
def test_a_microbatch_is_one_graph_launch(code):
    model = gd.Decoder(gd.DecoderConfig.preset("bridge"), code=code, device="cuda")
    trainer = gd.Trainer(model, gd.AdamW(model.parameters()), dropout=gd.Dropout(0.1, seed=0), every=2)
    trainer.epoch([random_batch(0)] * 6)
    emulator.stats.reset()
    trainer.step(random_batch(1))
    assert (emulator.stats.graph_launches, emulator.stats.waits, emulator.stats.allocations) == (1, 0, 0)


def test_replay_diff_eval_and_sample_take_the_code(train):
    run, other = (train(**SETTINGS, code=OWN_BLOCK, lr=lr) for lr in (1e-3, 2e-3))
    again = gd.replay(run, 3, code=OWN_BLOCK)
    assert again.mismatch is None
    assert [ticket.site for ticket in again.tickets[0][:3]] == [
        "attention_dropout",
        "hidden_dropout",
        "ffn_dropout",
    ]
    assert gd.diff(run, other, code=OWN_BLOCK).step == 1
    assert gd.score(run, code=OWN_BLOCK, device="cpu").loss == pytest.approx(column(run, "val_loss")[-1])
    assert "".join(gd.sample(run, "0", code=OWN_BLOCK, device="cpu", max_tokens=5))
    tuned = train(model=run.folder, code=OWN_BLOCK, steps=1, lr=1e-9)
    assert column(tuned, "val_loss")[-1] == pytest.approx(column(run, "val_loss")[-1], abs=1e-4)


def test_opening_a_run_never_runs_its_code_and_changed_code_is_refused(train, tmp_path):
    code = shutil.copy(OWN_BLOCK, tmp_path / "mine.py")
    run = train(code=code, stop_after=2)
    code.write_text(OWN_BLOCK.read_text().replace("hidden * hidden", "hidden"))
    commands = gd.resume, gd.load, gd.score, lambda run, **given: gd.replay(run, 1, **given)
    for command in commands:
        with pytest.raises(gd.InputError, match=r"built by mine\.py.*--code"):
            command(run)
        with pytest.raises(gd.InputError, match="the code has changed"):
            command(run, code=code)
    assert gd.report(run).exists()
    with pytest.raises(gd.InputError, match=r"mine\.py"):
        gd.export(run, tmp_path / "exported")

    code.write_bytes(b"\xef\xbb\xbf" + OWN_BLOCK.read_bytes().replace(b"\n", b"\r\n"))  # as Windows saves it
    assert outcome(gd.resume(run, code=code))[0] == outcome(train(code=OWN_BLOCK))[0]


def test_a_function_builds_the_model_that_its_file_does(train):
    build = runpy.run_path(OWN_BLOCK)["build"]
    run = gd.resume(train(code=build, stop_after=2), code=build)
    assert column(run, "fingerprint") == column(train(code=OWN_BLOCK), "fingerprint")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "has no function `build"),
        ("\nimport nothing_of_the_kind", "at line 2: ModuleNotFoundError"),
        ("def build(config:", "SyntaxError"),
        ("def build(config): return 3", "must return a gpudrop.Layer"),
    ],
)
def test_code_that_builds_no_model_is_refused_before_a_run_is_made(train, tmp_path, text, message):
    (tmp_path / "bad.py").write_text(text)
    with pytest.raises(gd.InputError, match=message):
        train(code=tmp_path / "bad.py", out=tmp_path / "never")
    assert not (tmp_path / "never").exists()


def test_a_model_that_reads_the_host_runs_eagerly_and_is_told_once(train, tmp_path, caplog):
    (code := tmp_path / "reads.py").write_text(READS_THE_HOST)
    with caplog.at_level(logging.WARNING):
        unbroken = train(code=code, **SETTINGS)
    assert [message for message in caplog.messages if "eagerly" in message] == [
        "the model runs eagerly, and not as a graph, because it reads a value on the host"
    ]
    assert outcome(gd.resume(train(code=code, stop_after=1, **SETTINGS), code=code)) == outcome(unbroken)


def test_frozen_weights_stay_and_the_others_get_the_gradients_that_they_would_have(train):
    run = train(freeze="blocks.0", steps=3, keep=9, save_every=1)
    first, last = (gd.load(run.folder / "snapshots" / f"{step:08}", device="cpu") for step in (0, 3))
    for name, weight in first.parameters().items():
        assert (bits(weight.numpy()) == bits(last.parameters()[name].numpy())) == name.startswith("blocks.0.")
    frozen, whole = gd.replay(run, 1).gradient_norms, gd.replay(train(steps=1), 1).gradient_norms
    assert frozen == {name: norm for name, norm in whole.items() if not name.startswith("blocks.0.")}


def test_a_frozen_weight_takes_two_bytes_in_bfloat16():
    whole, frozen = (gd.plan(model="laptop", freeze=globs) for globs in (None, "*.down"))
    count = 8 * 1536 * 512
    assert whole.trainable - frozen.trainable == count
    held = [sum(plan.parts[part] for part in ("weights", "gradients", "moments")) for plan in (whole, frozen)]
    assert held[0] - held[1] == (18 - 2) * count


@pytest.mark.parametrize(
    ("globs", "message"), [("blocks.0.qeury", "such as blocks.0.query"), ("*", "no weight to train")]
)
def test_a_pattern_that_matches_nothing_or_everything_is_refused(train, globs, message):
    with pytest.raises(gd.InputError, match=message):
        train(freeze=globs)


def test_a_cut_through_a_shared_weight_is_refused():
    def build(config):
        model = gd.Transformer(config)
        model.norm.gain = model.blocks.blocks[1].ffn_norm.gain
        return model

    with pytest.raises(gd.InputError, match=r"both sides use blocks\.1\.ffn_gain"):
        gd.plan(code=build, cut="1:2")
    assert np.isfinite(gd.plan(code=build, cut="0:1").peak_bytes)
