"""Kernels whose sectors and bank conflicts are known from NVIDIA's programming guide."""

import cupy
import pytest

from tests import emulator
from tests.emulator.selftests.tools import filled, kernel


def counted(subject, *arguments, blocks=1):
    with emulator.counting() as launches:
        subject((blocks,), (32,), arguments)
    (launch,) = launches
    return launch.traffic


@pytest.mark.parametrize(
    ("element", "index", "used", "sectors"),
    [
        ("float", "t", 128, 4),
        ("float", "31 - t", 128, 4),
        ("float", "t + 1", 128, 5),
        ("float", "2 * t", 128, 8),
        ("float", "8 * t", 128, 32),
        ("float", "0", 4, 1),
        ("short", "t", 64, 2),
        ("float4", "t", 512, 16),
        ("float4", "2 * t", 512, 32),
    ],
)
def test_a_request_touches_the_sectors_that_its_lanes_fall_in(element, index, used, sectors):
    subject = kernel(f"const {element}* x, {element}* y", f"y[t] = x[{index}];")
    traffic = counted(subject, filled(256), filled(256))
    stored = 32 * {"short": 2, "float": 4, "float4": 16}[element]
    assert (traffic.used_bytes, traffic.sectors) == (used + stored, sectors + stored // 32)


def test_a_sector_is_distinct_once_for_reading_and_once_for_writing_and_idle_lanes_touch_none():
    subject = kernel("const float* table, float* y", "if (t < 16) y[i] += table[t];")
    traffic = counted(subject, filled(16), filled(5 * 32), blocks=5)
    assert (traffic.sectors, traffic.distinct_sectors) == (5 * 3 * 2, 2 + 5 * 2 * 2)


@pytest.mark.parametrize(
    ("element", "index", "conflicts"),
    [
        ("float", "t", 0),
        ("float", "2 * t", 1),
        ("float", "32 * t", 31),
        ("float", "33 * t", 0),
        ("float", "t / 16 * 32", 1),
        ("float", "t / 32", 0),
        ("char", "t", 0),
        ("double", "t", 0),
        ("double", "2 * t", 2),
        ("float4", "t", 0),
        ("float4", "8 * t", 4 * 7),
    ],
)
def test_lanes_that_want_different_words_of_one_bank_conflict(element, index, conflicts):
    body = f"""__shared__ {element} cells[1056];
      cells[{index}] = {element}{{}};
      __syncthreads();
      y[t] = cells[{index}];"""
    traffic = counted(kernel(f"{element}* y", body), filled(128))
    assert (traffic.shared_requests, traffic.bank_conflicts) == (2, 2 * conflicts)


@pytest.mark.parametrize(("place", "conflicts"), [("8 * t", 4 * 7), ("8 * t + t % 8", 0)])
def test_copies_matrix_loads_and_products_are_counted(place, conflicts):
    body = f"""__shared__ uint4 cells[256];
      unsigned row = __cvta_generic_to_shared(cells + {place}), r[4];
      float c[4] = {{}};
      auto product = [&] {{
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {{%0,%1,%2,%3}}, {{%4,%4}}, {{%4}}, "
                     "{{%0,%1,%2,%3}};" : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(t));
      }};
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(row), "l"(x + t));
      product();
      asm volatile("cp.async.commit_group; cp.async.wait_group 0;");
      __syncthreads();
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%0,%1,%2,%3}}, [%4];"
                   : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row));
      product();
      product();"""
    traffic = counted(kernel("const uint4* x", body), cupy.zeros(128, "f4"))
    assert (traffic.sectors, traffic.bank_conflicts) == (16, 2 * conflicts)
    assert (traffic.products, traffic.products_during_copies) == (3, 1)
