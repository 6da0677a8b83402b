"""DPO and GRPO keep the promise of the same bits, with every kind of model."""

import itertools
import math

import pytest

import gpudrop as gd
from tests.formats.test_hybrids import SMALL_QWEN
from tests.formats.tools import write_base
from tests.parallel.team import team
from tests.runs.objectives import resumed, settings_of
from tests.runs.processes import AtChange, gpudrop
from tests.runs.tools import column, flags, outcome

pytestmark = pytest.mark.parametrize("kind", ["dpo", "grpo"])
DROPPING = {"dropout": 0.1, "lora": 2}


@pytest.fixture
def settings(kind, tmp_path):
    return settings_of(kind, tmp_path)


@pytest.fixture
def train(settings, tmp_path):
    folders = (tmp_path / f"run-{number}" for number in itertools.count())
    return lambda **changes: gd.train(**settings | changes, out=next(folders))


def learns(run):
    return len(set(column(run, "fingerprint"))) > 1


def test_the_bits_are_the_same_resumed_recomputed_branched_and_replayed(train, settings, tmp_path):
    whole, broken = train(dropout=0.1), train(dropout=0.1, stop_after=1)
    branch = gd.train(from_run=broken, reward=settings.get("reward"), out=tmp_path / "branch", eval_every=0)
    assert learns(whole)
    assert outcome(resumed(broken, settings, recompute="block")) == outcome(whole)
    assert column(branch, "fingerprint") == column(whole, "fingerprint")
    for step in (1, 4):
        assert gd.replay(whole, step).mismatch is None


@pytest.mark.slow
def test_the_bits_are_the_same_after_a_kill(train, settings, tmp_path):
    whole, run = train(**DROPPING), tmp_path / "killed"
    given = [settings.pop("data"), *flags(settings | DROPPING), "--save-every", 2, "--out", run]
    changes = gpudrop("train", *given[:-1], tmp_path / "counted", home=tmp_path).changes
    assert gpudrop("train", *given, home=tmp_path, dying=AtChange(changes * 3 // 4, 0)).killed
    assert outcome(resumed(run, settings)) == outcome(whole)


def on_these_ranks(**settings):
    return gd.train(**settings).folder


@pytest.mark.slow
@pytest.mark.posix("they start ranks with MPICH")
def test_two_ranks_have_the_bits_of_one(train, settings, tmp_path):
    shared = team(2).run(on_these_ranks, **settings | DROPPING, out=tmp_path / "shared")
    assert outcome(shared) == outcome(train(**DROPPING))


@pytest.mark.slow
@pytest.mark.cuda
def test_offload_changes_no_bit_on_a_card(train):
    small = {"device": "cuda", "dtype": "float16", "steps": 3, "eval_every": 0}
    whole = train(**small)
    assert learns(whole)
    assert outcome(train(**small, offload="all", recompute="block")) == outcome(whole)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_a_quantized_base_trains_and_replays(train, quantize):
    run = train(lora=2, quantize=quantize, steps=2)
    assert learns(run)
    assert gd.replay(run, 2).mismatch is None


@pytest.mark.slow
def test_int8_in_tiles_with_dropped_adapters_keeps_its_bits(train, settings, monkeypatch):
    monkeypatch.setattr("gpudrop.autograd.tiles.LONGEST", 8)
    method = {"lora": 2, "lora_dropout": 0.1, "quantize": "int8", "steps": 2}
    whole, broken = train(**method), train(**method, stop_after=1)
    assert learns(whole)
    assert outcome(resumed(broken, settings, recompute="block")) == outcome(whole)


@pytest.mark.slow
def test_tiles_change_only_the_rounding(train, monkeypatch):
    whole = train(steps=2)
    monkeypatch.setattr("gpudrop.autograd.tiles.LONGEST", 8)
    tiled = train(steps=2, recompute="block")
    assert column(tiled, "fingerprint") != column(whole, "fingerprint")
    assert column(tiled, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=1e-3)


GEMMA = {"name": "gemma4", "full_head_size": 8, "shared_layers": 2, "layer_width": 4}
FAMILIES = {
    "qwen3_5": {"family": SMALL_QWEN},
    "lfm2": {"family": "lfm2"},
    "lfm3": {"family": "lfm3"},
    "gemma4": {"family": GEMMA, "window": 3, "full_layers": [1, 3], "logit_cap": 3.0},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_layers_with_state_train_on_what_they_gave_in_other_rows(kind, family, tmp_path):
    """DPO's reference is packed otherwise than its first update, and GRPO's sampler has a row for each answer."""
    write_base(tmp_path / "base", context=64, layers=4, width=48, **FAMILIES[family])
    given = settings_of(kind, tmp_path) | {"lora": 2, "steps": 2, "eval_every": 0, "out": tmp_path / "run"}
    if kind == "dpo":
        run = gd.train(**given)
        assert column(run, "loss")[0] == pytest.approx(math.log(2), abs=1e-4)
    else:
        run = gd.train(**given, temperature=0.8)
        assert max(column(run, "gap")) < 1e-4
    assert learns(run)
