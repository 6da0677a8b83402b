import gc
import itertools
import re

import pytest

import gpudrop as gd
from gpudrop.backend.cuda.gpu import Gpu
from gpudrop.backend.select import select
from gpudrop.backend.watch import watching
from gpudrop.runs.resolve import Resolution
from gpudrop.runs.stepper import Stepper
from tests import emulator
from tests.runs.tools import GROUPED, After, column, outcome, saved_fingerprint, snapshots

ON_THE_GPU = {"device": "cuda", "steps": 2, "save_every": 1}


def held_bytes():
    """What the card holds, apart from blocks that CuPy's pool would give back."""
    emulator.settle()
    with select("cuda").gpu.stream:
        select("cuda").gpu.cupy.get_default_memory_pool().free_all_blocks()
    return emulator.stats.live_bytes


@pytest.mark.slow
@pytest.mark.cuda
def test_any_allocation_can_fail_with_the_plan_and_no_half_update_saved(grouped, tmp_path, monkeypatch):
    unbroken, allocate, resumed_after = grouped(**ON_THE_GPU), Gpu.allocate, set()
    for failing in itertools.count():
        folder, calls = tmp_path / f"short-{failing}", itertools.count()

        def limited(gpu, nbytes, *, pooled, calls=calls, failing=failing):
            if next(calls) == failing:
                raise gd.OutOfMemoryError("the card has no room")
            return allocate(gpu, nbytes, pooled=pooled)

        monkeypatch.setattr(Gpu, "allocate", limited)
        try:
            grouped(out=folder, **ON_THE_GPU)
        except gd.OutOfMemoryError as error:
            message = str(error)
        else:
            break
        assert re.match(r"the card has no room; the plan was [\d.]+ MB for 1,148 parameters ", message)
        assert "microbatches of 2 x 8 tokens" in message
        if (folder / "run.json").exists():
            resumed_after.add(step := snapshots(folder)[-1])
            if step:
                assert saved_fingerprint(folder) == column(unbroken, "fingerprint")[step - 1]
            assert outcome(gd.resume(folder)) == outcome(unbroken)
    assert 1 in resumed_after


@pytest.mark.emulated
def test_a_save_takes_no_device_memory(grouped, monkeypatch):
    events, allocate = [], Gpu.allocate

    class Marker(gd.Callback):
        def on_update(self, metrics):
            events.append("update")

        def on_save(self, step):
            events.append("save")

    monkeypatch.setattr(Gpu, "allocate", lambda *a, **k: events.append("allocation") or allocate(*a, **k))
    grouped(**ON_THE_GPU, callbacks=[Marker()])
    assert "allocation" in events
    assert [after for before, after in itertools.pairwise(events) if before == "update"] == ["save", "save"]


@pytest.mark.emulated
def test_an_interrupted_run_frees_the_card_though_a_notebook_keeps_its_traceback(grouped):
    grouped(**ON_THE_GPU)
    gc.collect()
    before, during = held_bytes(), []

    def interrupt():
        during.append(held_bytes())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept:
        grouped(**ON_THE_GPU, callbacks=[After(1, interrupt)])
    assert kept.tb is not None
    assert held_bytes() == before < during[0]


@pytest.mark.emulated
def test_an_interrupted_trainer_goes_on_and_dropping_it_frees_the_card(grouped, book):
    expected = column(grouped(**ON_THE_GPU), "fingerprint")[0]
    gc.collect()
    before, job, ops = (
        held_bytes(),
        Resolution({"data": book} | GROUPED | ON_THE_GPU).job(),
        itertools.count(),
    )

    def interrupt(op, arguments, place):
        if "backward" in place and next(ops) == 25:
            raise KeyboardInterrupt

    stepper = Stepper.started(job)
    with pytest.raises(KeyboardInterrupt), watching(interrupt):
        stepper.trainer.epoch(stepper.group(1))
    assert stepper.update(stepper.group(1)).fingerprint == expected
    assert held_bytes() > before
    del stepper
    assert held_bytes() == before
