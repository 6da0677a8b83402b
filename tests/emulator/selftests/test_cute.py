"""The fragment layouts of mma and ldmatrix are checked against NVIDIA's CuTe, not against our own kernels."""

from importlib.metadata import distribution
from pathlib import Path

import cupy
import numpy as np
import pytest
from cuda import pathfinder
from ml_dtypes import bfloat16

from tests.emulator import cubins
from tests.emulator.selftests.tools import compile_cubin

FORMS = {
    "k16_bf16_x4": ("m16n8k16.row.col.f32.bf16", "x4.m8n8"),
    "k16_bf16_x4_trans": ("m16n8k16.row.col.f32.bf16", "x4.trans"),
    "k16_f16_x2": ("m16n8k16.row.col.f32.f16", "x2.m8n8"),
    "k8_f16_x2_trans": ("m16n8k8.row.col.f32.f16", "x2.trans"),
    "k8_f16_x1": ("m16n8k8.row.col.f32.f16", "x1.m8n8"),
    "k8_bf16_x1_trans": ("m16n8k8.row.col.f32.bf16", "x1.trans"),
}


@pytest.fixture(scope="module")
def cubin():
    includes = [
        distribution("nvidia-cutlass").locate_file("cutlass_library/source/include"),
        pathfinder.find_nvidia_header_directory("cccl"),
        pathfinder.find_nvidia_header_directory("cudart"),
    ]
    source = Path(__file__).with_name("cute_tiles.cu").read_text()
    return compile_cubin(source, options=("-default-device", *(f"-I{path}" for path in includes)))


@pytest.mark.parametrize("name", FORMS)
def test_a_cute_tile_gives_the_right_product(cubin, name):
    ptx = cubins.ptx_of(cubin.read_bytes()).partition(f".entry {name}(")[2].partition(".entry")[0]
    assert f"mma.sync.aligned.{FORMS[name][0]}" in ptx
    assert f"ldmatrix.sync.aligned.{FORMS[name][1]}" in ptx

    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 32, 32)).astype(bfloat16 if "bf16" in name else np.float16)
    start = rng.standard_normal((32, 32)).astype(np.float32)
    c = cupy.asarray(start)
    stored = (cupy.asarray(np.ascontiguousarray(x.T if "trans" in name else x)) for x in (a, b))
    cupy.RawModule(path=str(cubin)).get_function(name)((1,), (32,), (c, *stored))
    np.testing.assert_allclose(c.get(), start + a.astype(np.float64) @ b.astype(np.float64).T, atol=1e-5)
