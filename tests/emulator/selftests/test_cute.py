"""The fragment layouts of mma and ldmatrix are checked against NVIDIA's CuTe, not against our own kernels."""

from importlib.metadata import distribution
from pathlib import Path

import cupy
import numpy as np
import pytest
from cuda import pathfinder
from ml_dtypes import bfloat16

from tests.emulator import cubins, ptx
from tests.emulator.selftests.tools import compile_cubin


@pytest.fixture(scope="module")
def cubin():
    includes = [
        distribution("nvidia-cutlass").locate_file("cutlass_library/source/include"),
        pathfinder.find_nvidia_header_directory("cccl"),
        pathfinder.find_nvidia_header_directory("cudart"),
    ]
    source = Path(__file__).with_name("cute_tiles.cu").read_text()
    return compile_cubin(source, options=("-default-device", *(f"-I{path}" for path in includes)))


@pytest.mark.parametrize(
    ("name", "dtype", "depth", "instructions"),
    [
        ("k16_bf16", bfloat16, 16, ["m16n8k16.row.col.f32.bf16", "x4.m8n8", "x2.trans"]),
        ("k16_f16", np.float16, 16, ["m16n8k16.row.col.f32.f16", "x4.trans", "x2.m8n8"]),
        ("k8_bf16", bfloat16, 8, ["m16n8k8.row.col.f32.bf16", "x2.m8n8", "x1.trans"]),
        ("k8_f16", np.float16, 8, ["m16n8k8.row.col.f32.f16", "x2.trans", "x1.m8n8"]),
    ],
)
def test_a_cute_tile_gives_the_right_product(cubin, name, dtype, depth, instructions):
    source = ptx.parse(cubins.ptx_of(cubin.read_bytes())).functions[name].source
    assert all(f".sync.aligned.{instruction}" in source for instruction in instructions)

    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, depth)).astype(dtype, order="F") for rows in (16, 8))
    start = rng.standard_normal((16, 8)).astype(np.float32, order="F")
    c = cupy.asarray(start)
    cupy.RawModule(path=str(cubin)).get_function(name)((1,), (32,), (c, cupy.asarray(a), cupy.asarray(b)))
    np.testing.assert_allclose(c.get(), start + a.astype(np.float64) @ b.astype(np.float64).T, atol=1e-5)
