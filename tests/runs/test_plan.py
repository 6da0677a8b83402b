import logging
import subprocess
import sys
from pathlib import Path

import pytest

import gpudrop as gd
from gpudrop.backend.base import Backend
from gpudrop.backend.dry import DryBackend
from gpudrop.backend.select import select
from gpudrop.checkpoints.journal import read_journal
from gpudrop.flags import Settings, memory_bytes
from gpudrop.memory.footprint import footprint
from gpudrop.runs.job import placed
from profiling import memory
from tests import emulator
from tests.memory.test_footprint import planned

LAPTOP = {"model": "laptop", "tokens_per_update": 12 * 512}
SMALL = {
    "model": "tiny",
    "context": 32,
    "batch": 8,
    "dropout": 0.5,
    "steps": 3,
    "eval_every": 0,
    "tokenizer": "bytes",
}


def chosen(plan):
    return plan.recompute, plan.batch, plan.every, plan.lanes


def fingerprints(run):
    return [line.fingerprint for line in read_journal(run.folder / "metrics.jsonl").values()]


def test_a_shrinking_budget_takes_rows_first_then_recomputes_then_gives_up_the_lanes():
    plan, seen = gd.plan(**LAPTOP), []
    while plan.fits:
        assert plan.peak_bytes == sum(plan.parts.values()) <= plan.budget_bytes
        seen.append(chosen(plan))
        plan = gd.plan(**LAPTOP, memory=plan.peak_bytes - 1, host_memory="1KB")
    assert seen[:6] == [("none", rows, 12 // rows, min(12 // rows, 8)) for rows in (12, 6, 4, 3, 2, 1)]
    assert seen[6] == ("cheap", 1, 12, 8)
    assert seen.index(("block", 1, 12, 8)) == min(i for i, (*_, lanes) in enumerate(seen[1:]) if lanes == 1)
    assert seen[-1] == ("block", 1, 12, 1)
    assert "it fits with --context" in plan.problem


def test_the_planner_recomputes_no_more_blocks_than_it_must():
    asked = {"model": "tiny", "shape": {"layers": 6}, "batch": 64, "offload": "none"}
    peaks = [gd.plan(**asked, recompute=blocks).peak_bytes for blocks in range(7)]
    assert peaks[0] == gd.plan(**asked, recompute="cheap").peak_bytes
    assert peaks[6] == gd.plan(**asked, recompute="block").peak_bytes
    assert peaks[:6] == sorted(peaks[:6], reverse=True)
    for blocks in range(1, 5):
        assert gd.plan(**asked, memory=peaks[blocks]).recomputed_blocks == blocks
        assert gd.plan(**asked, memory=peaks[blocks] - 1).recomputed_blocks == blocks + 1
    assert [gd.plan(**asked, recompute=level).recomputed_blocks for level in ("none", "3", 99)] == [0, 3, 6]


def test_what_is_given_is_never_changed_and_the_advice_really_fits():
    asked = {"model": "laptop", "batch": 32, "recompute": "cheap", "memory": "1GB"}
    plan = gd.plan(**asked)
    assert (plan.fits, chosen(plan)) == (False, ("cheap", 32, 1, 1))
    words = plan.problem.split("it fits with ")[1].split()
    advice = {flag[2:]: int(v) if v.isdigit() else v for flag, v in zip(words[::2], words[1::2], strict=True)}
    assert advice["batch"] * advice["every"] == 32
    assert gd.plan(**asked | advice).fits
    assert chosen(gd.plan(**LAPTOP, batch=3)) == ("none", 3, 4, 4)


def test_the_profile_holds_each_part_to_its_own_limit():
    plan = gd.plan(resource_profile="8gb-gpu-core")
    assert (plan.fits, plan.parameters, plan.context, chosen(plan)) == (
        True,
        32_514_560,
        512,
        ("none", 1, 64, 8),
    )
    assert sum(plan.limits.values()) + 939_524_096 == plan.budget_bytes == 6_710_886_400
    over = gd.plan(resource_profile="8gb-gpu-core", batch=48, recompute="none")
    assert over.peak_bytes < over.budget_bytes
    assert "its activations would take" in over.problem
    assert gd.plan(resource_profile="8gb-gpu-core", batch=48).recompute == "cheap"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"resource_profile": "8gb-gpu-core", "dropout": 0.1}, "use --model laptop --every 64 --dropout 0.1"),
        ({"resource_profile": "8gb-gpu-core", "dtype": "float32"}, "is for a GPU in bfloat16 or float16"),
        ({"resource_profile": "big"}, "--resource-profile must be one of"),
        ({"tokens_per_update": 100}, "multiple of 64, the tokens of a row; the nearest is 128"),
        ({"tokens_per_update": 128, "every": 2}, "not both"),
        ({"recompute": "all"}, "--recompute must be one of"),
        ({"batch": 2**30}, "use a smaller --batch"),
        *[({"memory": text}, "--memory must be a size") for text in ("lots", "-1GB", "0", "1e9", "8 XB", "")],
    ],
)
def test_impossible_settings_are_refused(settings, cause):
    with pytest.raises(gd.InputError, match=cause):
        gd.plan(**settings)


def test_sizes_are_powers_of_1024():
    sizes = ["6.25GB", "6.25 gib", "6.25", "6400M", "6710886400", "6710886400B"]
    assert set(map(memory_bytes, sizes)) == {6_710_886_400}


@pytest.mark.slow
def test_production_is_planned_and_is_refused_before_any_allocation(device, train, monkeypatch):
    plan = gd.plan(model="production")
    assert (plan.parameters, plan.fits) == (69_500_936_192, False)
    reserve = Backend.reserve

    def only_dry(backend, *arguments):
        assert isinstance(backend, DryBackend)
        return reserve(backend, *arguments)

    monkeypatch.setattr(Backend, "reserve", only_dry)
    with pytest.raises(gd.InputError, match=r"optimizer state alone take .* smaller --model"):
        train(model="production", device=device, batch=1)


def test_a_plan_needs_no_cupy():
    program = "import sys; sys.modules['cupy'] = None; from gpudrop.cli import main; main(sys.argv[1:])"
    arguments = [
        "plan",
        "missing.txt",
        "--out",
        "unused",
        "--model",
        "laptop",
        "--device",
        "cuda",
        "--dropout",
        "0.1",
    ]
    shown = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True
    ).stdout
    assert "in bfloat16, planned for the 8 GB card" in shown
    assert "6.37 GB" in shown  # the budget of an RTX 4060, of which CUDA sees 7.62
    assert "storing them would take 16.00 MB" in shown
    assert shown.endswith("It fits.\n")


def test_a_run_stores_its_choice_and_a_resume_may_change_it_with_no_bit_changed(train):
    tight = gd.plan(**SMALL, device="cpu", recompute="cheap").peak_bytes
    fitted = train(**SMALL | {"batch": None}, tokens_per_update=8 * 32, stop_after=1)
    assert (fitted.record.settings.batch, fitted.record.settings.recompute) == (8, "none")
    with pytest.raises(gd.InputError, match=r"it fits with --recompute 1$"):
        gd.resume(fitted, memory=tight - 1, recompute="cheap")
    assert gd.resume(fitted, memory=tight, stop_after=2).record.settings.recompute == "cheap"
    squeezed = train(**SMALL, memory=tight)
    assert squeezed.record.settings.recompute == "cheap"
    assert fingerprints(gd.resume(fitted, recompute="block")) == fingerprints(squeezed)


@pytest.mark.slow
@pytest.mark.emulated
def test_free_memory_raises_recomputation_or_refuses_and_changes_no_bit(train, caplog):
    settings = SMALL | {"device": "cuda", "val_fraction": 0.3, "eval_every": 1, "offload": "none"}
    roomy = train(**settings)
    least = gd.plan(**settings, recompute=3).peak_bytes
    backend = select("cuda")
    total = backend.card.memory - backend.room()
    with emulator.memory_limit(total + least), caplog.at_level(logging.WARNING):
        crowded = gd.resume(train(**settings, stop_after=2))
    assert "so this uses --recompute 3" in caplog.text
    assert "leaves only 0 bytes of the card" in caplog.text
    assert fingerprints(crowded) == fingerprints(roomy)
    assert crowded.record.settings == roomy.record.settings
    with (
        emulator.memory_limit(total + least - 1024),
        pytest.raises(gd.OutOfMemoryError, match="close other programs"),
    ):
        train(**settings)


@pytest.mark.parametrize(("short", "recompute"), [(0, "none"), (1, "cheap")])
def test_a_run_recomputes_sooner_than_leave_cuda_no_room_for_its_code(short, recompute, caplog):
    placement = placed(planned(dropout=0), Settings.of(), 1, may_rise=True)
    free = footprint(placement.spec).peak + 256 * 2**20 - short
    assert placement.within_free_memory(free).recompute == recompute
    assert "may run out" not in caplog.text


@pytest.mark.slow
def test_the_manual_s_figures_are_the_planner_s():
    manual = (Path(__file__).parents[2] / "docs/internals/planner.md").read_text("utf-8")
    assert memory.markdown(memory.activations()) in manual


def test_one_lane_is_suggested_where_it_spares_recomputation():
    flags = {"model": "laptop", "batch": 16, "every": 8}
    flags["memory"] = gd.plan(**flags).peak_bytes - 1
    assert (gd.plan(**flags).recompute, gd.plan(**flags, lanes=1).recompute) == ("cheap", "none")
    assert "--lanes 1 the run would fit with --recompute none;" in gd.plan(**flags).hint
    for settled in ({"lanes": 8}, {"lanes": 1}, {"recompute": "cheap"}, {"memory": None}, {"ranks": 2}):
        assert gd.plan(**flags | settled).hint is None, settled


def test_the_advice_recomputes_more_blocks_before_it_changes_a_bit():
    asked = {
        "model": "bridge",
        "shape": {"layers": 6, "width": 128},
        "context": 64,
        "batch": 8,
        "offload": "none",
    }
    least = min(gd.plan(**asked, recompute=level).peak_bytes for level in (5, "block"))
    assert gd.plan(**asked, recompute=1, memory=least).problem.endswith("it fits with --recompute 5")
    assert gd.plan(**asked, memory=least - 1).peak_bytes == least
