import dataclasses
import gc
import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest

import gpudrop as gd
from gpudrop import cli
from gpudrop.backend.offload.parts import PARTS, as_offload
from gpudrop.memory.budget import Budget, size
from gpudrop.memory.fitting import fit_same_bits, least_offload
from gpudrop.memory.footprint import footprint, footprint_within, update_cost
from gpudrop.model.quantized import Quantization
from profiling import capacity
from profiling.memory import markdown
from tests import emulator
from tests.memory.test_footprint import LAPTOP, LORA, TINY, planned, really_taken
from tests.strictness import card

QLORA = LORA | {"quantization": Quantization()}
WIDE = dataclasses.replace(TINY, width=256, ffn_width=512, vocab_size=2048)
SMALL = {"model": "tiny", "shape": {"width": 256, "layers": 6}, "context": 128, "tokens_per_update": 4 * 128}
DOCS = Path(__file__).parents[2] / "docs"


def away(offload, config=WIDE, **changes):
    return planned(config, offload=as_offload(offload), **{"recompute": "block", "batch": 4} | changes)


def too_little(**flags):
    """A budget just short of what the job takes with nothing offloaded."""
    return gd.plan(**SMALL | flags | {"batch": 1, "lanes": 1, "recompute": "block"}).peak_bytes - 1


@pytest.mark.emulated
@pytest.mark.parametrize(
    "work",
    [
        away("all", every=3, lanes=2),
        away("masters,moments", dtype="float16", recompute="none"),
        away("kv_cache,embedding,inputs,weights", model=QLORA),
        pytest.param(away("all", LAPTOP, every=4), marks=pytest.mark.thorough),
        away("gradients,moments", dataclasses.replace(LAPTOP, tied=False), every=2, lanes=1),
        pytest.param(away("all", LAPTOP, model=QLORA, every=2), marks=pytest.mark.thorough),
    ],
)
def test_the_plan_is_within_1_percent_of_what_the_process_takes_of_the_card_and_of_the_host(work):
    import cupy

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    before = emulator.stats.live_bytes
    with card("sm_86") as backend, emulator.skipping_kernels():
        emulator.stats.reset()
        pinned = emulator.stats.pinned_bytes
        taken, used = (
            really_taken(work, backend) - before,
            footprint(dataclasses.replace(work, card=backend.card)),
        )
        assert taken <= used.peak <= 1.01 * taken
        assert used.host_bytes == pytest.approx(emulator.stats.peak_pinned_bytes - pinned, rel=0.01)


def scheduled(work):
    """An update in steady state, as the emulator saw it submitted."""
    ids = np.zeros((work.batch, work.config.context), int)
    with card("sm_86") as backend, emulator.skipping_kernels():
        trainer = work.trainer(backend)
        for _ in range(2):
            trainer.epoch([gd.Batch(ids, ids)] * work.every)
        emulator.stats.reset()
        with emulator.recording() as record:
            trainer.epoch([gd.Batch(ids, ids)] * work.every)
        return emulator.schedule(record), emulator.stats.uploaded_bytes + emulator.stats.downloaded_bytes


@pytest.mark.emulated
@pytest.mark.parametrize(
    "work",
    [
        away("weights,moments,gradients", every=7, lanes=4, batch=1),
        away("inputs,weights,moments", every=3, batch=8),
        pytest.param(away("weights,gradients", LAPTOP, every=1, batch=32), marks=pytest.mark.thorough),
        away("inputs,weights", LAPTOP, every=2, batch=8, model=QLORA),
    ],
)
def test_the_planned_transfers_and_time_are_those_of_the_emulator_s_schedule(work):
    (times, moved), cost = scheduled(work), update_cost(work)
    assert cost.moved.total() == pytest.approx(moved, rel=0.01)
    assert cost.computing == pytest.approx(times.computing, rel=1e-6)
    assert cost.seconds == pytest.approx(times.total, rel=0.02)


def test_a_first_update_tells_the_host_s_bytes_and_the_cost_and_runs_its_layers_twice(monkeypatch):
    work, forwards, forward = away("all", every=1, batch=3), [], gd.Transformer.forward

    def counted(self, tokens):
        forwards.append(tokens.shape)
        return forward(self, tokens)

    monkeypatch.setattr(gd.Transformer, "forward", counted)
    first, cost = footprint_within(work, math.inf, whole=False), update_cost(work)
    assert forwards.count((3, work.config.context)) == 2
    whole = footprint(work)
    assert (first.host, cost) == (whole.host, whole.cost)
    assert 0 < first.peak <= whole.peak


def test_no_buffer_comes_to_the_card_whole_when_lanes_are_added_up():
    one, several = (footprint(away("all", LAPTOP, every=3, lanes=lanes, batch=1)) for lanes in (1, 3))
    assert several.peak < 1.05 * one.peak


@pytest.mark.parametrize(
    "share",
    [pytest.param(0.99, marks=pytest.mark.thorough), 0.7, pytest.param(0.45, marks=pytest.mark.thorough)],
)
@pytest.mark.slow
def test_the_choice_moves_the_fewest_bytes_of_all_that_fit(share):
    work = away("none", dataclasses.replace(WIDE, layers=6), every=2, lanes=1)
    budget = Budget(int(share * footprint(work).peak), host=2**30)
    parts = [part for part in PARTS if part != "embedding"]
    every = (
        dataclasses.replace(work, offload=frozenset(some))
        for count in range(len(parts))
        for some in itertools.combinations(parts, count + 1)
    )
    fewest = min(update_cost(one).moved.total() for one in every if budget.excess(footprint(one)) is None)
    chosen = dataclasses.replace(work, offload=least_offload(work, budget))
    assert update_cost(chosen).moved.total() == fewest


def test_nothing_is_offloaded_while_recomputation_or_a_smaller_batch_will_do():
    plan = gd.plan(**SMALL, memory=too_little() + 1)
    assert (plan.fits, plan.offload, plan.host_bytes, plan.transfer_bytes, plan.modelled) == (
        True,
        [],
        0,
        0,
        None,
    )
    assert gd.plan(**SMALL, device="cpu", offload="all").offload == []


@pytest.mark.slow
def test_a_run_that_must_offload_sends_its_inputs_too_if_that_spares_recomputation():
    config = dataclasses.replace(WIDE, width=1024, ffn_width=3072, layers=12, context=2048, vocab_size=256)
    work = away("none", config, model=QLORA, batch=1, recompute="none")
    least = min(footprint(dataclasses.replace(work, recompute=level)).peak for level in (11, "block"))
    ample, scant = (
        fit_same_bits(work, Budget(least - 1, host=host), recompute=True, offload=True)
        for host in (2**30, footprint(dataclasses.replace(work, offload=as_offload("kv_cache"))).host_bytes)
    )
    assert (ample.offload, scant.offload) == ({"kv_cache", "inputs"}, {"kv_cache"})
    assert update_cost(ample).seconds < 0.99 * update_cost(scant).seconds


@pytest.mark.slow
def test_no_part_of_the_placement_decides_the_batch_or_the_lanes():
    for memory in (None, too_little() * 2 // 5):
        scant = {"host_memory": max(gd.plan(**SMALL, memory=memory).host_bytes - 1, 2**20)}
        asked = [{}, {"offload": "all"}, {"offload": "none"}, scant, {"ranks": 2}, {"recompute": "block"}]
        plans = [gd.plan(**SMALL, memory=memory, **flags) for flags in asked]
        assert len({(plan.batch, plan.every, plan.lanes) for plan in plans}) == 1
    assert [plan.fits for plan in plans[:4]] == [True, True, False, False]
    assert plans[0].batch > 1 == plans[0].lanes


def flags_of(text):
    return {
        name.replace("-", "_"): int(value) if value.isdigit() else value
        for name, value in re.findall(r"--([a-z-]+) (\w+)", text)
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"offload": "none"}, "fits with .*--offload auto"),
        ({"offload": "kv_cache"}, "fits with .*--offload auto"),
        (
            {"host_memory": "34MB"},
            "would take .* of RAM, and --host-memory is 34.00 MB; it fits with --lanes 1",
        ),
    ],
)
def test_a_refusal_names_its_cause_and_its_advice_fits(flags, cause):
    asked = SMALL | {"tokens_per_update": None, "batch": 1, "every": 2, "memory": "36MB"} | flags
    problem = gd.plan(**asked).problem
    assert re.search(cause, problem), problem
    assert gd.plan(**asked | flags_of(problem.partition("it fits with")[2])).fits


def test_a_refusal_quotes_the_least_peak_that_the_planner_may_reach():
    asked = SMALL | {"tokens_per_update": None, "batch": 64}
    least = gd.plan(**asked, recompute="block", offload="all").peak_bytes
    plan = gd.plan(**asked, memory=least - 1)
    assert (plan.fits, plan.peak_bytes) == (False, least)
    assert f"even with --recompute block --offload all, it would take {size(least)}," in plan.problem
    assert gd.plan(**asked, memory=least).fits


def test_the_command_shows_the_host_the_transfers_and_a_labelled_model(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["plan", "--offload", "moments,masters", "--host-memory", "1GB"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "--offload masters,moments" in shown
    assert re.search(
        r"host 9\.\d+ MB of 1\.00 GB of RAM: masters 3\.\d+ MB, moments 6\.\d+ MB transfers", shown
    )
    assert "waiting for transfers; estimated for " in shown


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"offload": "optimizer"}, "--offload takes auto, none, all, or some of kv_cache,.* not 'optimizer'"),
        ({"offload": True}, "--offload takes"),
        ({"host_memory": "lots"}, "--host-memory must be a size"),
    ],
)
def test_bad_flags_are_refused(flags, cause):
    with pytest.raises(gd.InputError, match=cause):
        gd.plan(**flags)


@pytest.mark.parametrize(
    ("job", "waiting"),
    [
        (capacity.JOBS[0], 0.1),
        pytest.param(capacity.JOBS[1], 0.1, marks=pytest.mark.thorough),
        pytest.param(capacity.JOBS[2], 0.1, marks=pytest.mark.thorough),
        (capacity.JOBS[3], 0.25),
        pytest.param(capacity.JOBS[4], 0.25, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.slow
def test_billions_of_parameters_fit_8_gb_and_hide_their_transfers(job, waiting):
    plan = capacity.plan_of(*job)
    assert (plan.fits, plan.lanes, plan.budget_bytes) == (True, 1, Budget.of(planned().card).total)
    assert plan.modelled.waiting <= waiting
    assert "weights" not in plan.offload or job[2:] != (2048, 16)
    assert markdown(capacity.offload([job])).splitlines()[-1] in (DOCS / "internals/planner.md").read_text(
        "utf-8"
    )


@pytest.mark.slow
def test_the_manual_s_table_of_cards_is_the_planner_s():
    rows = capacity.cards({"Every weight": {}})
    assert markdown(rows) in (DOCS / "memory.md").read_text("utf-8")
