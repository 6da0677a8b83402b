"""Races, barriers and asynchronous copies: each fault beside the kernel that mends it."""

import numpy as np
import pytest

from tests import emulator
from tests.emulator.selftests.tools import faults, filled, kernel

ORDERS = ["forward", "reverse", 1]
SHARED = "__shared__ float s[64];"


def run(body, threads=64, blocks=1, before=""):
    y = filled(threads * blocks)
    kernel("float* y, const float* x", body, before=before)((blocks,), (threads,), (y, filled(256, 2)))
    return y.get()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "body",
    [
        pytest.param("s[t] = t; SYNC y[t] = s[t ^ 32];", id="read after write"),
        pytest.param(
            "y[t] = s[t ^ 32]; SYNC s[t] = 7; __syncthreads(); y[t] += s[t ^ 1];", id="write after read"
        ),
        pytest.param(
            "s[t] = t + 1; SYNC s[t ^ 32] = -t; __syncthreads(); y[t] = s[t];", id="write after write"
        ),
        pytest.param(
            "y[t] = s[0]; SYNC if (t == 63) s[0] = 1; __syncthreads(); y[t] += s[0];", id="many readers"
        ),
    ],
)
def test_a_missing_barrier_is_a_race_in_any_order(body, order):
    body = f"{SHARED} s[t] = x[t]; __syncthreads(); {body}"
    with emulator.thread_order(order):
        run(body.replace("SYNC", "__syncthreads();"))
        with faults("shared-memory race"):
            run(body.replace("SYNC", ""))


@pytest.mark.parametrize(
    ("sync", "partner", "races"),
    [
        ("", 1, True),
        ("__shfl_xor_sync(~0u, t, 1);", 1, True),
        ("__syncwarp();", 1, False),
        ("__syncwarp();", 32, True),
        ("__syncwarp(t & 16 ? 0xffff0000 : 0xffff);", 1, False),
        ("__syncwarp(t & 16 ? 0xffff0000 : 0xffff);", 16, True),
    ],
)
def test_only_syncwarp_orders_the_lanes_of_a_warp_and_only_its_members(sync, partner, races):
    body = f"{SHARED} s[t] = 0; __syncthreads(); s[t] = t; {sync} y[t] = s[t ^ {partner}];"
    if races:
        with faults("shared-memory race"):
            run(body)
    else:
        assert run(body).tolist() == [t ^ partner for t in range(64)]


def test_neighbouring_bytes_do_not_race():
    body = "__shared__ char s[64]; s[t] = t; __syncthreads(); ((char*)y)[t] = s[63 - t];"
    assert run(body).view(np.int8)[:64].tolist() == list(range(63, -1, -1))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "body",
    ["if (t == 0) y[0] = blockIdx.x + 1;", "y[i] = y[(i + 64) % 128] + 1;", "y[i] = y[blockIdx.x * 64] + 1;"],
)
def test_global_memory_races_are_caught_within_and_between_blocks(body, order):
    with emulator.thread_order(order), faults("global-memory race"):
        run(body, blocks=2)


def test_a_race_through_two_overlapping_arguments_is_caught():
    arena = filled(128)
    with faults("global-memory race"):
        kernel("float* y, const float* x", "y[t] = x[t] + 1;")((1,), (64,), (arena[1:65], arena[:64]))


def test_the_read_only_cache_cannot_be_trusted_with_what_the_kernel_wrote():
    with faults("global-memory race", "read-only cache"):
        run("y[t] = 1; __syncthreads(); float v = __ldg(y + (t ^ 1)); __syncthreads(); y[t] = v;")


def test_many_threads_may_raise_one_flag():
    assert run("if (x[t] > 0) y[0] = 1;", blocks=3)[0] == 1


def test_races_are_still_found_after_the_clock_of_barriers_has_wrapped():
    loop = f"{SHARED} for (int k = 0; k < 600000; ++k) {{ s[t] = k; __syncwarp(); y[t] = s[t ^ 1]; __syncwarp(); }}"
    assert (run(loop, threads=2) == 599999).all()
    with faults("shared-memory race"):
        run(f"{loop} s[t] = 0; y[t] = s[t ^ 1];", threads=2)


@pytest.mark.parametrize(
    ("body", "thread", "reason"),
    [
        ("if (t == 40) return; __syncthreads(); y[t] = 1;", 40, "has exited"),
        ("if (t >= 32) return; __syncthreads(); y[t] = 1;", 32, "has exited"),
        ("for (int k = t; k < 100; k += 64) { y[t] += 1; __syncthreads(); }", 36, "has exited"),
        (
            'if (t < 32) { asm volatile("bar.sync 0; // one"); y[t] = 1; } else asm volatile("bar.sync 0;");',
            None,
            "waiting elsewhere",
        ),
    ],
)
def test_every_thread_must_reach_the_same_barrier(body, thread, reason):
    with faults("divergent barrier", reason) as caught:
        run(body)
    assert thread in (None, caught.value.thread[0])


@pytest.mark.parametrize(
    "call", ["y[t] = __shfl_xor_sync(~0u, t, 1)", "y[t] = __ballot_sync(~0u, t & 1)", "__syncwarp()"]
)
def test_every_member_must_reach_a_collective(call):
    with faults("divergent collective") as caught:
        run(f"if (t != 37) {call};")
    assert caught.value.thread == (37, 0, 0)


def test_a_thread_must_be_in_its_own_mask():
    with faults("divergent collective", "own member mask"):
        run("y[t] = __shfl_xor_sync(0xffff, t, 1);")


def test_a_matrix_instruction_needs_32_lanes():
    body = """float c = 0;
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%0,%0,%0}, {%1,%1}, {%1}, {%0,%0,%0,%0};"
                 : "+f"(c) : "r"(t));
    y[t] = c;"""
    with faults("divergent collective", "does not exist"):
        run(body, threads=16)


def test_lanes_that_took_different_paths_meet_again_at_a_shuffle():
    body = """float v = 0;
    for (int k = 0; k < t % 7; ++k) { if (k == 4 && t > 40) break; v += x[k]; }
    y[t] = __shfl_xor_sync(~0u, v, 5);"""
    turns = [min(t % 7, 4) if t > 40 else t % 7 for t in range(64)]
    assert run(body).tolist() == [2 * turns[t ^ 5] for t in range(64)]


ASYNC = r"""
__shared__ float4 tile[2][64];
__device__ void fetch(int stage, const float* x, int bytes = 16) {
  unsigned target = __cvta_generic_to_shared(&tile[stage][threadIdx.x]);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(target), "l"(x), "r"(bytes) : "memory");
}
#define COMMIT asm volatile("cp.async.commit_group;" ::: "memory");
#define WAIT(n) asm volatile("cp.async.wait_group " #n ";" ::: "memory");
"""


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("fetch(0, x); COMMIT WAIT(0) y[t] = tile[0][t].w;", None),
        ("fetch(0, x); COMMIT fetch(1, x); COMMIT WAIT(1) y[t] = tile[0][t].w;", None),
        ("fetch(0, x); COMMIT COMMIT WAIT(1) __syncthreads(); y[t] = tile[0][t ^ 32].w;", None),
        ('fetch(0, x); asm volatile("cp.async.wait_all;" ::: "memory"); y[t] = tile[0][t].w;', None),
        ("fetch(0, x); COMMIT __syncthreads(); y[t] = tile[0][t].w;", "async copy not awaited"),
        ("fetch(0, x); WAIT(0) y[t] = tile[0][t].w;", "async copy not awaited"),
        ("fetch(0, x); COMMIT fetch(1, x); COMMIT WAIT(1) y[t] = tile[1][t].w;", "async copy not awaited"),
        ("fetch(0, x); COMMIT fetch(0, x);", "async copy not awaited"),
        ("fetch(0, x); COMMIT __syncthreads(); WAIT(0) y[t] = tile[0][t ^ 1].w;", "shared-memory race"),
        (
            "fetch(0, x); COMMIT WAIT(0) __syncthreads(); y[t] = tile[0][t ^ 1].w; fetch(0, x);",
            "shared-memory race",
        ),
        ("fetch(0, x + 1);", "misaligned access"),
        ("fetch(0, x + 256);", "out of bounds"),
        ("fetch(0, x, t);", "illegal instruction"),
    ],
)
def test_an_async_copy_lands_only_at_its_wait(body, fault):
    if fault:
        with faults(fault):
            run(body, before=ASYNC)
    else:
        assert (run(body, before=ASYNC) == 2).all()


def test_an_async_copy_reads_only_its_source_size_and_fills_the_rest_with_zeros():
    body = """fetch(0, t ? x + 252 : x + 1000, 4 * t); COMMIT WAIT(0)
    float4 v = tile[0][t]; y[t] = v.x + v.y + v.z + v.w;"""
    assert run(body, threads=5, before=ASYNC).tolist() == [0, 2, 4, 6, 8]


def test_a_loop_that_never_ends_is_stopped():
    with faults("endless loop"):
        run('for (unsigned k = 0; k != 1; k += 2 * blockDim.x) asm volatile("");', threads=1)
