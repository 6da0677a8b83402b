"""The CPU's products, however they are cut."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpudrop.backend import dtypes
from gpudrop.backend.cpu import products, threads

SIDES, FORMS = st.integers(0, 40), st.tuples(*[st.booleans()] * 3)
STACKS = [(), (), (0,), (7,), (2, 3)]


@pytest.mark.parametrize("strips", [False, True])
def test_tiles_and_strips_make_up_the_product(strips, monkeypatch):
    for name, value in {"_TILE": 16, "_WORTH_A_THREAD": 500, "_BRIEF": 5000, "_UNPACKED": 1000}.items():
        monkeypatch.setattr(products, name, value)
    monkeypatch.setattr(products, "_skips_packing", lambda: strips)
    stacked = set()

    @given(SIDES, SIDES, SIDES, FORMS, st.sampled_from(["float64", "float16"]), st.sampled_from(STACKS))
    @example(37, 5, 20, (False, False, False), "float64", ())
    @example(37, 5, 20, (True, False, True), "float16", ())
    @example(37, 5, 20, (True, True, False), "float64", (2, 3))
    @example(7, 5, 4, (False, True, True), "float16", (7,))
    def check(rows, depth, columns, form, dtype, stack):
        # Small whole numbers, whose sums are exact in any order.
        random, (transpose_a, transpose_b, add) = np.random.default_rng(0), form
        a, b, out = (
            random.integers(-4, 5, stack + shape)
            for shape in [(rows, depth), (depth, columns), (rows, columns)]
        )
        expected = a @ b + out * add
        stored = a.mT if transpose_a else a, b.mT if transpose_b else b, out
        arrays = [x.astype(dtypes.parse(dtype), order="C") for x in stored]
        stacked.update(tile.a.ndim > tile.b.ndim for tile in products.tiles(*arrays, *form))
        products.matmul(*arrays, *form)
        assert np.array_equal(arrays[2], expected)

    check()
    assert any(stacked) == strips


@pytest.mark.parametrize(
    ("blas", "kernels", "expected"),
    [
        ("scipy-openblas", {"SkylakeX"}, True),
        ("scipy-openblas", {"Haswell"}, False),
        ("scipy-openblas", set(), False),
        ("mkl-sdl", {"SkylakeX"}, False),  # the OpenBLAS of some other package
    ],
)
def test_strips_follow_the_kernel_of_numpy_s_openblas(blas, kernels, expected, monkeypatch):
    monkeypatch.setattr(np, "show_config", lambda mode: {"Build Dependencies": {"blas": {"name": blas}}})
    monkeypatch.setattr(products, "blas_kernels", lambda: kernels)
    assert products._skips_packing.__wrapped__() == expected


@pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64") or not threads.blas_kernels(),
    reason="needs OpenBLAS on x86",
)
def test_the_kernel_is_the_one_that_openblas_runs_whatever_the_processor_can_do():
    program = (
        "from gpudrop.backend.cpu import products; print(products.blas_kernels(), products._skips_packing())"
    )
    held = os.environ | {"OPENBLAS_CORETYPE": "Nehalem"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=held, text=True)
    assert printed.split() == ["{'Nehalem'}", "False"]
