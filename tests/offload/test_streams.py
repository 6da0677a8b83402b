import gc
import sys
from contextlib import suppress

import pytest

from gpudrop.backend.cuda import transfers
from gpudrop.backend.offload import pager
from tests import emulator
from tests.offload.tools import FULL, QLORA, job, trainer_of, update
from tests.support import random_batch

pytestmark = pytest.mark.emulated


class Waits:
    """Notes where in the code each wait between streams is made, and leaves out those of one place."""

    def __init__(self, monkeypatch):
        import cupy

        self.places, self.left_out, wait = {}, None, cupy.cuda.Stream.wait_event

        def wait_event(stream, event):
            frames, frame = [], sys._getframe(1)
            while frame:
                if frame.f_code.co_filename in (pager.__file__, transfers.__file__):
                    frames.append((frame.f_code.co_name, frame.f_lineno))
                frame = frame.f_back
            self.places[place := tuple(frames[:3])] = None
            if place != self.left_out:
                wait(stream, event)

        monkeypatch.setattr(cupy.cuda.Stream, "wait_event", wait_event)


def test_leaving_out_any_one_wait_between_the_streams_is_a_fault(monkeypatch):
    def train():
        trainer = trainer_of(spec := job(FULL, "all", every=2))
        update(trainer, spec, 0)
        emulator.settle()

    waits = Waits(monkeypatch)
    train()
    assert len(waits.places) == 5  # before and after a copy each way, and at a program's end
    for place in list(waits.places):
        waits.left_out = place
        with pytest.raises(emulator.EmulatorError, match=r"race|unwritten"):  # noqa: PT012
            train()
            pytest.fail(f"nothing needs the wait at {place}")
        for _ in range(2):  # what the broken trainer left queued, and then its memory
            with suppress(emulator.EmulatorError):
                emulator.settle()
            gc.collect()


@pytest.mark.parametrize(
    "model", [FULL, pytest.param(QLORA, marks=pytest.mark.thorough)], ids=["full", "qlora"]
)
def test_in_steady_state_a_microbatch_is_one_graph_with_no_allocation_and_no_wait(model):
    spec = job(model, "all", lanes=1)
    with emulator.skipping_kernels():
        trainer = trainer_of(spec)
        for number in range(2):
            update(trainer, spec, number)
        emulator.stats.reset()
        for seed in range(spec.every - 1):
            trainer.step(random_batch(seed, spec.batch, spec.config.context))
        stats = emulator.stats
        assert (stats.graph_launches, stats.allocations, stats.waits) == (spec.every - 1, 0, 0)
        assert min(stats.uploaded_bytes, stats.downloaded_bytes) > 0


def test_a_trainer_may_be_dropped_while_its_copies_are_under_way():
    gc.collect()
    trainer, pinned = trainer_of(spec := job(FULL, "all")), emulator.stats.pinned_bytes
    trainer.step(random_batch(0, spec.batch, spec.config.context))
    del trainer
    gc.collect()
    emulator.settle()
    assert emulator.stats.pinned_bytes < pinned
