import ctypes

import cupy
import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests import emulator
from tests.emulator.selftests.tools import Cublas, faults

SUCCESS, INVALID_VALUE, ARCH_MISMATCH, EXECUTION_FAILED, NOT_SUPPORTED = 0, 7, 8, 13, 15
FULL_PRECISION_SUMS = 16


@pytest.fixture
def cublas():
    handle = Cublas()
    assert handle.SetMathMode(FULL_PRECISION_SUMS) == SUCCESS
    yield handle
    assert handle.Destroy_v2() == SUCCESS


def random(rows, columns, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, columns)).astype(dtype, order="F")


def matrix(rows, columns, dtype=np.float32, seed=0):
    return cupy.asarray(random(rows, columns, dtype, seed))


def blank(rows, columns, dtype=np.float32):
    return cupy.empty((rows, columns), dtype, order="F")


def wide(array):
    return array.get().astype(np.float64)


@pytest.mark.parametrize("beta", [0, 1])
@pytest.mark.parametrize(("transa", "transb"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(
    ("inputs", "output", "tolerance"),
    [
        (np.float64, np.float64, 1e-14),
        (np.float32, np.float32, 2e-6),
        (bfloat16, np.float32, 2e-6),
        (np.float16, np.float32, 2e-6),
        (bfloat16, bfloat16, 2**-8),
        (np.float16, np.float16, 2**-11),
    ],
)
def test_products_match_numpy(cublas, inputs, output, tolerance, transa, transb, beta):
    m, n, k = 37, 19, 53
    a = matrix(*((k, m) if transa else (m, k)), inputs, seed=1)
    b = matrix(*((n, k) if transb else (k, n)), inputs, seed=2)
    c = matrix(m, n, output, seed=3)
    expected = 0.5 * (wide(a).T if transa else wide(a)) @ (wide(b).T if transb else wide(b)) + beta * wide(c)
    assert cublas.gemm(a, b, c, transa=transa, transb=transb, alpha=0.5, beta=beta) == SUCCESS
    np.testing.assert_allclose(
        wide(c), expected, rtol=tolerance, atol=1e-13 if output is np.float64 else 1e-5
    )


def test_a_batch_is_one_call_whose_every_matrix_is_checked(cublas):
    a, b, c = (matrix(rows, 12).reshape(rows, 4, 3, order="F") for rows in (5, 4, 5))
    before = emulator.stats.gemms
    assert cublas.gemm(a, b, c) == SUCCESS
    np.testing.assert_allclose(c.get(), np.einsum("ikz,kjz->ijz", wide(a), wide(b)), atol=1e-5)
    assert emulator.stats.gemms == before + 1
    assert cublas.gemm(a, b, c, count=-1) == INVALID_VALUE
    with faults("overlap", "another C"):
        cublas.gemm(a, b, c, c_step=ctypes.c_longlong(19))
    with faults("out of bounds", "B, at"):
        cublas.gemm(a, b, c, b_step=ctypes.c_longlong(2**40))


def test_c_is_not_read_when_beta_is_zero(cublas):
    a, b = matrix(8, 8), matrix(8, 8)
    for c in (blank(8, 8), cupy.asarray(np.full((8, 8), np.nan, np.float32, order="F"))):
        cublas.gemm(a, b, c)
        np.testing.assert_allclose(c.get(), wide(a) @ wide(b), atol=1e-5)


def test_the_gaps_between_columns_stay_unwritten(cublas):
    c = blank(12, 8)
    cublas.gemm(matrix(8, 8), matrix(8, 8), c[:8])
    assert np.isfinite(c[:8, 3].get()).all()
    with faults("unwritten memory"):
        c[8:, 3].get()


def test_the_order_of_summation_changes_with_whatever_picks_a_real_kernel(cublas):
    a, b = random(16, 300, seed=1), random(300, 16, seed=2)

    def product(a, b, c=None, **options):
        c = blank(16, b.shape[1]) if c is None else c
        assert cublas.gemm(cupy.asarray(a), cupy.asarray(b), c, **options) == SUCCESS
        return c.get()[:, :8].tobytes()

    results = {
        "plain": product(a, b),
        "size": product(a, b[:, :8]),
        "transpose": product(np.asfortranarray(a.T), b, transa=1),
        "leading dimension": product(a, b, blank(32, 16)[:16]),
        "alignment": product(a, b, blank(16, 17)[:, 1:]),
        "beta": product(a, b, cupy.zeros((16, 16), np.float32, order="F"), beta=1),
    }
    assert len(set(results.values())) == len(results)
    assert product(a, b) == results["plain"]


def test_16_bit_sums_lose_precision_unless_the_math_mode_forbids_it(cublas):
    a, b, c = matrix(32, 256, bfloat16), matrix(256, 32, bfloat16), blank(32, 32, bfloat16)
    rounded_once = (wide(a) @ wide(b)).astype(bfloat16)
    cublas.gemm(a, b, c)
    assert np.mean(c.get() != rounded_once) < 0.01
    cublas.SetMathMode(0)
    cublas.gemm(a, b, c)
    assert np.mean(c.get() != rounded_once) > 0.1


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"m": -1}, INVALID_VALUE),
        ({"transb": 7}, INVALID_VALUE),
        ({"lda": 7}, INVALID_VALUE),
        ({"ldb": 7}, INVALID_VALUE),
        ({"ldc": 7}, INVALID_VALUE),
        ({"a": ctypes.c_void_p(0x1002)}, INVALID_VALUE),
        ({"a_type": 2}, NOT_SUPPORTED),
        ({"c_type": 2}, NOT_SUPPORTED),
        ({"compute": 70}, NOT_SUPPORTED),
    ],
)
def test_the_manuals_argument_rules_hold(cublas, changes, status):
    assert cublas.gemm(matrix(8, 8), matrix(8, 8), blank(8, 8), **changes) == status


def test_a_workspace_must_be_aligned_and_is_overwritten(cublas):
    workspace = cupy.zeros(1024, np.uint8)
    assert (
        cublas.SetWorkspace_v2(ctypes.c_void_p(workspace.data.ptr + 128), ctypes.c_size_t(512))
        == INVALID_VALUE
    )
    assert cublas.SetWorkspace_v2(ctypes.c_void_p(workspace.data.ptr), ctypes.c_size_t(1024)) == SUCCESS
    operands = matrix(8, 8), matrix(8, 8), blank(8, 8)
    cublas.gemm(*operands)
    with faults("unwritten memory"):
        workspace.get()


def test_int8_sums_are_exact_and_only_the_tensor_cores_layout_is_taken(cublas):
    a, b = (np.random.default_rng(n).integers(-128, 128, (2048, n), np.int8).copy("F") for n in (8, 5))
    a[:, 0] = b[:, 0] = 127
    a[0, 0] = 126  # so that this sum is odd, and beyond float32
    operands = cupy.asarray(a), cupy.asarray(b), blank(8, 5, np.int32)
    assert cublas.gemm(*operands, transa=1) == SUCCESS
    assert (operands[2].get() == a.T.astype(np.int64) @ b).all()
    misaligned = ctypes.c_void_p(operands[1].data.ptr + 2)
    for change in (
        *({"k": 2046}, {"m": 6}, {"lda": 2050}, {"ldb": 2050}, {"b": misaligned}),
        *({"transa": 0}, {"transb": 1}, {"compute": 68}, {"c_type": 3}),
    ):
        assert cublas.gemm(*operands, **{"transa": 1} | change) == NOT_SUPPORTED, change


def test_bfloat16_needs_sm_80():
    with emulator.imitating("sm_75"):
        assert Cublas().gemm(matrix(8, 8, bfloat16), matrix(8, 8, bfloat16), blank(8, 8)) == ARCH_MISMATCH


def test_memory_faults_of_a_product_are_caught(cublas):
    a, b, c = matrix(16, 16), matrix(16, 16), blank(16, 16)
    with faults("unwritten memory", "of C"):
        cublas.gemm(a, b, c, beta=1)
    with faults("unwritten memory", "of B"):
        cublas.gemm(a, c, b)
    with faults("out of bounds", "A covers"):
        cublas.gemm(a, b, c, lda=1 << 30)
    with faults("overlap"):
        cublas.gemm(a, b, a)


def test_a_captured_product_needs_the_workspace_set_after_the_stream(cublas):
    a, b, c = matrix(8, 8), matrix(8, 8), cupy.zeros((8, 8), np.float32, order="F")
    workspace, stream = cupy.empty(1024, np.uint8), cupy.cuda.Stream()
    own_workspace = ctypes.c_void_p(workspace.data.ptr), ctypes.c_size_t(1024)

    cublas.SetWorkspace_v2(*own_workspace)
    cublas.SetStream_v2(ctypes.c_void_p(stream.ptr))
    stream.begin_capture()
    assert cublas.gemm(a, b, c) == EXECUTION_FAILED
    with faults("illegal during capture", "spoiled"):
        stream.end_capture()
    with faults("illegal during capture", "workspace"):
        stream.synchronize()

    cublas.SetWorkspace_v2(*own_workspace)
    stream.begin_capture()
    assert cublas.gemm(a, b, c, beta=1) == SUCCESS
    graph = stream.end_capture()
    assert not c.get().any()
    graph.launch(stream)
    graph.launch(stream)
    np.testing.assert_allclose(c.get(), 2 * wide(a) @ wide(b), atol=1e-5)
