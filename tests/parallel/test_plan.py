import gc

import pytest

import gpudrop as gd
from gpudrop.parallel.launch import world
from gpudrop.runs.resolve import Resolution
from gpudrop.runs.stepper import Stepper
from tests import emulator
from tests.emulator.nccl.api import CONNECTION_BYTES
from tests.parallel.team import elsewhere, on_ranks
from tests.runs.tools import BOOK


def started(folder, **settings):
    (folder / "book.txt").write_bytes(BOOK * 20)
    stepper = Stepper.started(
        Resolution({"data": folder / "book.txt", **settings}).job(world().size), world()
    )
    return stepper, stepper.trainer.member, gd.plan(folder / "book.txt", **settings)


def sent(member):
    return member.link.sent


@pytest.mark.parametrize(
    ("ranks", "cut"), [pytest.param(3, None, marks=pytest.mark.slow), (2, "0:2"), (2, "1:3")]
)
@on_ranks
def test_the_planned_traffic_is_what_the_busiest_rank_sends(ranks, cut, tmp_path):
    stepper, first, plan = started(tmp_path, device="cpu", batch=1, every=4, cut=cut)
    before = [sent(first), *elsewhere(sent)]
    stepper.update(stepper.group(1))
    counted = max(now - then for now, then in zip([sent(first), *elsewhere(sent)], before, strict=True))
    assert counted == pytest.approx(plan.traffic_bytes, rel=1e-3)


def held(member):
    gc.collect()
    member.link.backend.gpu.cupy.get_default_memory_pool().free_all_blocks()
    free, total = member.link.backend.gpu.cupy.cuda.runtime.memGetInfo()
    return total - free - 2 * CONNECTION_BYTES  # NCCL's own, to and from the one peer


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("device", "cut", "optimizer"),
    [
        ("cuda", None, "adamw"),
        ("cuda", "1:4", "adamw"),
        pytest.param("cuda", None, "muon", marks=pytest.mark.thorough),
    ],
)
@on_ranks
def test_the_planned_memory_is_what_the_fullest_rank_holds(device, cut, optimizer, tmp_path):
    stepper, first, plan = started(tmp_path, device=device, batch=4, every=2, cut=cut, optimizer=optimizer)
    with emulator.skipping_kernels():
        elsewhere(skip_kernels, True)
        stepper.update(stepper.group(1))
        elsewhere(skip_kernels, False)
    most = max(held(first), *elsewhere(held))
    assert most <= plan.peak_bytes <= 1.02 * most


def skip_kernels(member, skip):
    emulator.settle()
    emulator._gpu.skips_kernels = skip


def test_ranks_divide_the_moments_and_a_cut_divides_everything():
    one, four, cut = (gd.plan(model="laptop", every=8, **how) for how in ({}, {"ranks": 4}, {"cut": "2:8"}))
    assert four.parts["moments"] == pytest.approx(one.parts["moments"] / 4, rel=0.01)
    assert four.peak_bytes < one.peak_bytes
    assert all(cut.parts[part] < 0.6 * one.parts[part] for part in ("weights", "gradients", "moments"))
    assert (one.traffic_bytes, one.idle, four.idle, cut.ranks) == (0, None, None, 2)


@pytest.mark.parametrize(("ranks", "batch", "every"), [(4, 12, 1), (3, 1, 16), (2, 1, 9), (12, 1, 24)])
def test_the_flags_that_are_offered_to_idle_ranks_keep_them_busy(ranks, batch, every):
    advice = gd.plan(ranks=ranks, batch=batch, every=every).idle
    words = advice[advice.index("--batch") :].split()[:6]
    mended = {flag[2:]: int(value) for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert gd.plan(ranks=ranks, **mended).idle is None
    assert mended["every"] % mended["lanes"] == mended["lanes"] % ranks == 0
    assert 0 <= mended["batch"] * mended["every"] - batch * every < ranks * batch
