"""Loading modules, the limits of each card, and the controls over a launch."""

import gc
import resource
import subprocess
from importlib.metadata import distribution

import cupy
import numpy as np
import pytest

from tests import emulator
from tests.emulator.selftests.tools import compile_cubin, faults, filled, kernel

KIB = 1024
MARK = "float* y", "y[blockIdx.x + gridDim.x * blockIdx.y] = 1;"
EMPTY = 'extern "C" __global__ void subject() {}'


@pytest.mark.parametrize(
    "instruction", ["pmevent 1;", "bar.sync 1, 64;", "{ .reg .b16 h; cvt.rz.f16.f32 h, 1.5; }"]
)
def test_an_unknown_instruction_or_modifier_is_refused_even_if_it_would_never_run(instruction):
    with faults("unknown instruction", "is not emulated"):
        kernel("int never", f'if (never) asm volatile("{instruction}");')((1,), (1,), (np.int32(0),))


def test_a_trap_is_a_fault():
    with faults("trap"):
        kernel("", "__trap();")((1,), (1,), ())


@pytest.mark.parametrize(
    ("grid", "block"),
    [((0,), (1,)), ((2**31,), (1,)), ((1, 65536), (1,)), ((1,), (0,)), ((1,), (33, 32)), ((1,), (1, 1, 65))],
)
def test_the_grid_and_the_block_must_fit_the_card(grid, block):
    with faults("illegal launch"):
        kernel("", "")(grid, block, ())


def test_a_block_must_fit_the_launch_bounds():
    with faults("illegal launch", "128 threads"):
        kernel("", "", bounds="__launch_bounds__(128)")((1,), (129,), ())


def test_a_block_must_fit_the_registers_that_ptxas_gave_it():
    hungry = kernel(
        "volatile float* y",
        'float v[96]; _Pragma("unroll") for (int k = 0; k < 96; ++k) v[k] = y[k];'
        '_Pragma("unroll") for (int k = 0; k < 96; ++k) y[k] = v[95 - k];',
    )
    assert hungry.num_regs > 96
    with faults("illegal launch", "registers"):
        hungry((1,), (1024,), (filled(96),))


@pytest.mark.parametrize(("card", "limit"), [("sm_75", 64 * KIB), ("sm_86", 99 * KIB), ("sm_90", 227 * KIB)])
def test_each_card_has_its_own_capability_and_shared_memory(card, limit):
    with emulator.imitating(card):
        device = cupy.cuda.Device(0)
        assert f"sm_{device.compute_capability}" == card
        assert device.attributes["MaxSharedMemoryPerBlockOptin"] == limit
        assert cupy.cuda.runtime.getDeviceProperties(0)["sharedMemPerBlockOptin"] == limit

        idle = kernel("", "", card=card)
        idle((1,), (1,), (), shared_mem=48 * KIB)
        with faults("illegal launch", "max_dynamic_shared_size_bytes"):
            idle((1,), (1,), (), shared_mem=48 * KIB + 1)
        idle.max_dynamic_shared_size_bytes = limit
        idle((1,), (1,), (), shared_mem=limit)
        with faults("illegal launch"):
            idle.max_dynamic_shared_size_bytes = limit + 1


def test_static_shared_memory_counts_against_the_limit():
    subject = kernel("float* y", "__shared__ float s[256]; s[t] = 1; __syncthreads(); y[t] = s[0];")
    with faults("illegal launch"):
        subject((1,), (1,), (filled(1),), shared_mem=47 * KIB + 1)


def test_a_cubin_runs_only_on_its_own_generation():
    loaded = kernel("", "")
    with emulator.imitating("sm_75"):
        with pytest.raises(cupy.cuda.driver.CUDADriverError):
            kernel("", "", card="sm_86")
        with faults("illegal launch", "compiled for sm_86"):
            loaded((1,), (1,), ())


def test_a_cubin_without_its_last_byte_is_refused(tmp_path):
    (tmp_path / "cut.cubin").write_bytes(compile_cubin(EMPTY).read_bytes()[:-1])
    with faults("bad module", "cut short"):
        cupy.RawModule(path=str(tmp_path / "cut.cubin")).get_function("subject")


def test_a_cubin_with_ptx_attached_still_disassembles():
    disassembler = distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
    assert "EXIT" in subprocess.check_output([disassembler, compile_cubin(EMPTY)], text=True)


@pytest.mark.parametrize("arguments", [(), (2.0,), (np.float32(2), np.float32(2))])
def test_arguments_must_match_the_parameters_in_number_and_size(arguments):
    with faults("illegal launch", "argument"):
        kernel("float scale", "")((1,), (1,), arguments)


def test_threads_know_their_place_in_three_dimensions():
    body = """int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    int thread = t + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    y[block * 105 + thread] = block * 105 + thread;"""
    y = cupy.empty(24 * 105, np.int32)
    kernel("int* y", body)((2, 3, 4), (3, 5, 7), (y,))
    assert (y.get() == np.arange(y.size)).all()


def arrival(order):
    tickets = filled(4 * 96, 0, np.int32)
    with emulator.thread_order(order):
        take = kernel("int* next, int* tickets", "tickets[i] = atomicAdd(next, 1 + t);")
        take((4,), (96,), (filled(1, 0, np.int32), tickets))
    return np.argsort(tickets.get()).tolist()


def test_threads_and_blocks_take_their_turns_in_the_order_chosen():
    assert arrival("forward") == list(range(384))
    assert arrival("reverse") == list(range(383, -1, -1))
    assert arrival(1) == arrival(1) != arrival(2)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ([0, -1, 99], [0, 11]),
        ([(1, 2), (-1, 0, 0)], [3, 9]),
        (lambda block, grid: block[0] == grid[0] - 1, [3, 7, 11]),
    ],
)
def test_only_the_chosen_blocks_run(choice, expected):
    y = filled(12)
    with emulator.only_blocks(choice):
        kernel(*MARK)((4, 3), (1,), (y,))
    assert np.flatnonzero(y.get()).tolist() == expected


@pytest.mark.parametrize("index", ["long long", "int"])
def test_an_index_beyond_2_to_the_31_can_be_tested_in_little_memory(index):
    count, before = 2**31 + 256, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    increment = kernel("float* y", f"y[({index})i] += 1;")
    with emulator.memory_limit(16 << 30), emulator.only_blocks([0, -1]):
        y = cupy.ndarray(count, np.float32, cupy.cuda.MemoryPointer(cupy.cuda.Memory(4 * count), 0))
        y.data.memset_async(0, y.nbytes)
        increment((count // 256,), (256,), (y,))
        if index == "int":
            with faults("out of bounds", "offset -8589934592"):
                emulator.settle()
        else:
            assert y[-257:].get().tolist() == [0] + [1] * 256
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 256 * KIB


def test_skipped_kernels_are_checked_and_counted_but_not_run():
    y = filled(1)
    emulator.stats.reset()
    with emulator.skipping_kernels():
        kernel(*MARK)((1,), (1,), (y,))
        cupy.empty(4).get()
        with faults("illegal launch"):
            kernel(*MARK)((1,), (2000,), (y,))
    assert y.get()[0] == 0
    assert (emulator.stats.launches, emulator.stats.executed) == ({"subject": 1}, {})


def test_launches_are_counted_under_the_name_expression():
    source = "namespace ops { template <class T, int N> __global__ void idle(T*, void (*)(int)) {} }"
    module = cupy.RawModule(code=source, name_expressions=["ops::idle<float, 3>"])
    emulator.stats.reset()
    module.get_function("ops::idle<float, 3>")((1,), (1,), (np.uint64(0), np.uint64(0)))
    cupy.cuda.Device().synchronize()
    assert emulator.stats.launches == {"ops::idle<float, 3>": 1}
    assert emulator.stats.executed == {"_ZN3ops4idleIfLi3EEEvPT_PFviE": 1}
    assert emulator.stats.waits == 1


def test_memory_is_counted_and_runs_out_as_on_a_card():
    gc.collect()  # as CuPy will before it gives up
    emulator.stats.reset()
    base, pool = emulator.stats.live_bytes, cupy.cuda.MemoryPool()
    with emulator.memory_limit(base + 1000 * KIB):
        block = pool.malloc(600 * KIB)
        assert cupy.cuda.runtime.memGetInfo()[0] == 400 * KIB
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            pool.malloc(600 * KIB)
        del block
        pool.free_all_blocks()
    stats = emulator.stats
    assert (stats.allocations, stats.live_bytes, stats.peak_bytes) == (1, base, base + 600 * KIB)


def test_there_is_one_device():
    assert cupy.cuda.runtime.getDeviceCount() == 1
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="cudaErrorInvalidDevice"):
        cupy.cuda.Device(1).use()
