"""Graphs take a card's memory. They are bounded, and a run goes on without them, with the same bits."""

import dataclasses
import gc
import itertools

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend import ops
from gpudrop.backend.arena import Arena
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.cuda.gpu import Gpu
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.backend.graphs import RUNS_TO_DISPLACE
from gpudrop.backend.program import Programs
from gpudrop.backend.select import select
from tests import emulator
from tests.support import TENSOR_CORE, random_batch, state

pytestmark = pytest.mark.emulated

KERNEL_BYTES = 2**16
SMALL = dataclasses.replace(TENSOR_CORE, layers=1)


@pytest.fixture
def backend():
    """One with no graphs yet. The emulator's counts start from those that other tests have left."""
    gc.collect()
    emulator.stats.reset()
    gpu = Gpu()
    gpu._loaded = dict(select("cuda").gpu._loaded)
    yield CudaBackend(gpu)
    select("cuda").gpu._loaded.update(gpu._loaded)


def trainer_on(backend, offload="none", config=SMALL, **options):
    model = gd.Decoder(config, device=backend, offload=offload)
    settings = {"dropout": gd.Dropout(0.1, seed=1), "clip": 1, "every": 2, "lanes": 2} | options
    return gd.Trainer(model, gd.AdamW(model.parameters()), **settings)


def trained(trainer, steps=range(6)):
    losses = [float(trainer.step(random_batch(step)).loss) for step in steps]
    return losses, state(trainer)


def run(programs, kind, kernels):
    """Whether that was a graph's launch. The work doubles its input in each kernel."""

    def work(x):
        for _ in range(kernels):
            ops.binary(x, x, x, "add")
        return x

    launches = emulator.stats.graph_launches
    assert programs.prepare(kind, work, [np.ones(1, FLOAT32)])().read().item() == 2**kernels
    return emulator.stats.graph_launches > launches


def test_a_cycle_of_more_work_than_the_bound_holds_keeps_its_graphs_and_captures_no_more(backend):
    backend.graphs.most_kernels, others = 35, emulator.stats.graph_kernels
    two_models = [Programs(Arena(backend)) for _ in range(2)]
    rounds = [[run(two_models[kind % 2], kind, 10) for kind in range(5)] for _ in range(3 * RUNS_TO_DISPLACE)]
    assert rounds[1:] == [[True, True, True, False, False]] * (len(rounds) - 1)
    assert (emulator.stats.graphs_made, emulator.stats.peak_graph_kernels - others) == (3, 30)


def test_new_work_takes_the_room_of_idle_graphs_and_not_of_busy_ones(backend):
    backend.graphs.most_kernels, others = 25, emulator.stats.graph_kernels
    programs = Programs(Arena(backend))
    assert [run(programs, kind, 10) for kind in ["busy", "idle"] * 2] == [False, False, True, True]
    rounds = [(run(programs, "busy", 10), run(programs, "new", 10)) for _ in range(RUNS_TO_DISPLACE + 2)]
    assert rounds == [(True, False)] * RUNS_TO_DISPLACE + [(True, True)] * 2
    assert not run(programs, "idle", 10)
    assert emulator.stats.peak_graph_kernels - others == 20


def test_work_beyond_the_whole_bound_is_never_captured_and_displaces_nothing(backend):
    backend.graphs.most_kernels, programs = 25, Programs(Arena(backend))
    assert [run(programs, "small", 10) for _ in range(2)] == [False, True]
    assert not any(run(programs, "large", 26) for _ in range(2 * RUNS_TO_DISPLACE))
    assert run(programs, "small", 10)
    assert emulator.stats.graphs_made == 1


@pytest.mark.parametrize(("driver", "most"), [(12_030, 4_096), (12_040, 16_384)])
def test_a_driver_whose_graphs_take_more_gets_fewer(driver, most, backend, monkeypatch):
    monkeypatch.setattr(backend.gpu.cupy.cuda.runtime, "driverGetVersion", lambda: driver)
    assert Gpu().graphs.most_kernels == most


@pytest.mark.parametrize("offload", ["none", "all"])
def test_a_bound_that_holds_only_some_of_a_trainer_s_graphs_changes_no_bit(offload, backend):
    others, trainer = emulator.stats.graph_kernels, trainer_on(backend, offload)
    expected, unbounded = trained(trainer), backend.graphs.kernels
    assert unbounded == emulator.stats.graph_kernels - others
    del trainer
    emulator.stats.reset()
    backend.graphs.most_kernels = unbounded - 1
    assert trained(trainer_on(backend, offload)) == expected
    assert 0 < emulator.stats.peak_graph_kernels - others < unbounded


@pytest.mark.parametrize(("every", "graphs"), [(8, 2), (16, 3), (20, 3)])
def test_the_lanes_need_no_graphs_of_their_own(every, graphs, backend):
    """One overwrites the gradient, one adds to it, and one is the update."""
    with emulator.skipping_kernels():
        trainer_on(backend, every=every, lanes=None).epoch([random_batch(0)] * 3 * every)
    assert emulator.stats.graphs_made == graphs


@pytest.mark.parametrize("offload", ["none", "all"])
def test_a_card_too_full_for_the_last_graph_goes_on_with_none_and_says_so_once(offload, backend, caplog):
    others = emulator.stats.graph_kernels
    with emulator.graph_memory(KERNEL_BYTES):
        expected = trained(trainer_on(backend, offload))
        needed = (emulator.stats.peak_graph_kernels - others) * KERNEL_BYTES
        trainer = trainer_on(backend, offload)
        losses, _ = trained(trainer, range(2))
        room = needed - KERNEL_BYTES - backend.graphs.kernels * KERNEL_BYTES
        with emulator.memory_limit(emulator.stats.live_bytes + room):
            later, final = trained(trainer, range(2, 6))
    assert (losses + later, final) == expected
    assert emulator.stats.graph_kernels == others
    (warning,) = caplog.messages
    assert warning.startswith("going on without graphs")
    assert "out of memory" in warning


def test_any_step_in_the_making_of_any_graph_can_fail_and_change_no_bit(backend, caplog):
    expected = trained(trainer_on(backend))
    made, others = emulator.stats.graphs_made, emulator.stats.graph_kernels
    assert made >= 2
    calls = ("streamBeginCapture", "streamEndCapture", "graphInstantiate", "graphUpload")
    for name, index in [*itertools.product(calls, (0, made - 1)), ("graphLaunch", 0)]:
        caplog.clear()
        trainer = trainer_on(backend)
        with emulator.failing(name, index) as failure:
            assert trained(trainer) == expected
        assert (failure.happened, len(caplog.messages), emulator.stats.graph_kernels) == (True, 1, others)


@pytest.mark.parametrize(
    "name", ["launchKernel", "cublasGemm", "memcpyAsync", "streamWaitEvent", "eventRecord"]
)
def test_a_capture_that_fails_halfway_with_transfers_under_way_changes_no_bit(name, backend, caplog):
    options = {"offload": "all", "every": 1, "lanes": 1}
    expected = trained(trainer_on(backend, **options), range(3))[1]
    trainer = trainer_on(backend, **options)
    trainer.step(random_batch(0))
    with emulator.calls() as calls:
        trainer.step(random_batch(1))
    for index in (2, calls[name] // 2):
        caplog.clear()
        trainer = trainer_on(backend, **options)
        trainer.step(random_batch(0))
        with emulator.failing(name, index):
            assert trained(trainer, range(1, 3))[1] == expected
        (warning,) = caplog.messages
        assert "Invalidated" not in warning  # which is only what follows from the cause


def test_an_update_whose_graph_does_not_start_has_torn_no_weights(backend, monkeypatch):
    expected = trained(trainer_on(backend, every=1), range(2))[1]
    trainer, failing = trainer_on(backend, every=1), trainer_on(backend, every=1)
    before = trained(failing, range(1))[1]
    with emulator.failing("graphLaunch", 1), monkeypatch.context() as patch:
        clip_factor = ops.clip_factor

        def only_in_a_capture(*arguments):
            if backend.computing:
                raise gd.DeviceError("and then the eager update fails too")
            clip_factor(*arguments)

        patch.setattr(ops, "clip_factor", only_in_a_capture)
        with pytest.raises(gd.DeviceError, match="fails too"):
            failing.step(random_batch(1))
    assert state(failing) == before
    assert trained(failing, range(1, 2))[1] == trained(trainer, range(2))[1] == expected


def test_a_graph_that_has_run_and_then_fails_is_not_repeated(backend):
    programs = Programs(Arena(backend))
    assert [run(programs, "", 1) for _ in range(2)] == [False, True]
    with emulator.failing("graphLaunch"), pytest.raises(gd.OutOfMemoryError):
        run(programs, "", 1)


@pytest.mark.parametrize("pooled", [True, False])
def test_an_allocation_takes_the_memory_of_the_graphs_before_it_gives_up(pooled, backend, caplog):
    programs = Programs(Arena(backend))
    with emulator.graph_memory(2**26):
        assert [run(programs, "", 2) for _ in range(2)] == [False, True]
        with emulator.memory_limit(emulator.stats.live_bytes):
            with pytest.raises(gd.OutOfMemoryError, match="no room"):
                backend.allocate(2**40, pooled=pooled)
            assert run(programs, "", 2)  # since the graphs were not in the way of that
            assert not caplog.messages
            assert backend.allocate(2**27, pooled=pooled).ptr
    assert not run(programs, "", 2)
    (warning,) = caplog.messages
    assert "no room for 134,217,728 more bytes beside them" in warning
    later = Programs(Arena(backend))
    assert [run(later, "", 2) for _ in range(2)] == [False, True]


def test_a_kernel_that_loads_late_takes_the_memory_of_the_graphs_too(backend, caplog):
    programs = Programs(Arena(backend))
    assert [run(programs, "", 2) for _ in range(2)] == [False, True]
    backend.gpu._loaded.clear()
    with emulator.failing("moduleLoadData"):
        assert not run(programs, "another", 3)
    assert (backend.graphs.kernels, len(caplog.messages)) == (0, 1)
