"""Kernels that misuse memory, each beside the nearest thing that is legal."""

import cupy
import numpy as np
import pytest

from tests import emulator
from tests.emulator.selftests.tools import faults, filled, kernel

COPY = "const float* x, float* y, int shift", "y[i] = x[i + shift];"


@pytest.mark.parametrize(("shift", "block", "thread"), [(1, 1, 31), (-1, 0, 0), (64, 0, 0)])
def test_a_pointer_cannot_leave_its_array_even_for_a_neighbour_in_the_arena(shift, block, thread):
    arena = filled(1024)
    with faults("out of bounds", "of argument 0, which has 256 bytes") as caught:
        kernel(*COPY)((2,), (32,), (arena[256:320], arena[320:384], np.int32(shift)))
    assert (caught.value.kernel, caught.value.block, caught.value.thread) == (
        "subject",
        (block, 0, 0),
        (thread, 0, 0),
    )
    assert f"out of bounds in subject, block ({block}, 0, 0), thread ({thread}, 0, 0)" in str(caught.value)


def test_a_vector_that_straddles_the_end_of_an_array_is_out_of_bounds():
    with faults("out of bounds", "16 bytes at offset 16"):
        kernel("float4* y", "y[t] = make_float4(1, 2, 3, 4);")((1,), (2,), (filled(64)[:7],))


def test_a_bare_pointer_is_held_to_its_allocation():
    memory, y = cupy.cuda.Memory(128), filled(32)
    cupy.cuda.runtime.memset(memory.ptr, 0, 128)
    kernel(*COPY)((1,), (32,), (np.uint64(memory.ptr), y, np.int32(0)))
    emulator.settle()
    with faults("out of bounds", "of an allocation"):
        kernel(*COPY)((1,), (32,), (np.uint64(memory.ptr), y, np.int32(1)))


def test_a_null_pointer_compares_equal_to_null_and_cannot_be_read():
    y = filled(32)
    kernel("const float* x, float* y", "y[t] = x ? x[t] : 7;")((1,), (32,), (np.uint64(0), y))
    assert (y.get() == 7).all()
    with faults("out of bounds", "not device memory"):
        kernel(*COPY)((1,), (32,), (np.uint64(0), y, np.int32(0)))


def test_one_array_passed_twice_gives_equal_pointers():
    y = filled(1)
    kernel("const float* x, float* y", "*y = x == y;")((1,), (1,), (y, y))
    assert y.get()[0] == 1


def test_a_kernel_cannot_use_memory_that_was_freed_before_its_launch():
    memory = cupy.cuda.Memory(128)
    address = memory.ptr
    y = filled(32)
    del memory
    emulator.settle()
    with faults("out of bounds"):
        kernel(*COPY)((1,), (32,), (np.uint64(address), y, np.int32(0)))


def test_a_shared_array_cannot_spill_into_the_next():
    body = "__shared__ float a[32], b[32]; b[t] = 0; a[t + shift] = 1; __syncthreads(); y[t] = a[1] + b[1];"
    with faults("out of bounds", "shared variable"):
        kernel("float* y, int shift", body)((1,), (32,), (filled(32), np.int32(1)))


def test_dynamic_shared_memory_ends_where_the_launch_says():
    reverse = kernel("float* y", "extern __shared__ float s[]; s[t] = t; __syncthreads(); y[t] = s[31 - t];")
    y = filled(32)
    reverse((1,), (32,), (y,), shared_mem=128)
    assert y.get().tolist() == list(range(31, -1, -1))
    with faults("out of bounds", "dynamic shared memory"):
        reverse((1,), (32,), (y,), shared_mem=124)


def test_local_memory_is_private_and_bounded():
    pick = kernel(
        "float* y, int k", "float a[64]; for (int j = 0; j < 64; ++j) a[j] = t + j * y[t]; y[t] = a[k];"
    )
    y = filled(64, 1)
    pick((1,), (64,), (y, np.int32(5)))
    assert y.get().tolist() == list(range(5, 69))
    with faults("out of bounds", "local variable"):
        pick((1,), (64,), (y, np.int32(64)))


def test_a_vector_access_must_be_aligned():
    with faults("misaligned access", "4 modulo 16"):
        kernel("float4* y", "y[t] = make_float4(1, 2, 3, 4);")((1,), (2,), (filled(64)[1:],))


def test_a_read_needs_every_byte_written():
    x = cupy.empty(32, np.float32)
    cupy.cuda.runtime.memset(x.data.ptr, 0, 127)
    with faults("unwritten memory", "offset 124 of argument 0"):
        kernel(*COPY)((1,), (32,), (x, filled(32), np.int32(0)))


def test_shared_memory_is_unwritten_again_in_each_block():
    body = "__shared__ float s[32]; if (blockIdx.x == 0) s[t] = t; __syncthreads(); y[i] = s[31 - t];"
    with faults("unwritten memory", "shared variable") as caught:
        kernel("float* y", body)((2,), (32,), (filled(64),))
    assert caught.value.block == (1, 0, 0)


def test_unwritten_bytes_stay_unwritten_through_a_copy_and_cannot_reach_the_host():
    target = filled(32)
    target.data.copy_from_device(cupy.empty(32, np.float32).data, 128)
    emulator.settle()
    with faults("unwritten memory", "copy to the host"):
        target.get()


def test_a_block_that_the_pool_hands_out_again_is_unwritten():
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        address = filled(32).data.ptr
        second = cupy.empty(32, np.float32)
    assert second.data.ptr == address
    with faults("unwritten memory"):
        second.get()


def test_forgetting_takes_its_turn_on_the_stream():
    x, y = filled(32, 3), filled(32)
    kernel(*COPY)((1,), (32,), (x, y, np.int32(0)))
    emulator.forget(x.data.ptr + 64, 4)
    assert (y.get() == 3).all()
    with faults("unwritten memory", "offset 64"):
        kernel(*COPY)((1,), (32,), (x, y, np.int32(0)))


def test_copies_and_memsets_are_held_to_their_allocation():
    memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(128), 0)
    with faults("out of bounds", "memset"):
        memory.memset_async(0, 129)
    with faults("overlap"):
        (memory + 4).copy_from_device_async(memory, 64)


def test_the_emulator_works_again_after_a_fault_and_drops_what_was_queued_behind_it():
    x, y, z = filled(32, 5), filled(32), filled(32)
    with faults("out of bounds"):
        kernel(*COPY)((1,), (32,), (x, y, np.int32(1)))
        kernel(*COPY)((1,), (32,), (x, z, np.int32(0)))
    assert not z.get().any()
    kernel(*COPY)((1,), (32,), (x, z, np.int32(0)))
    assert (z.get() == 5).all()
