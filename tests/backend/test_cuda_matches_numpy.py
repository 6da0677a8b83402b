"""Every op's CUDA form against its NumPy form, in every dtype, at sizes around each tile and loop."""

import pytest

from gpudrop.backend.dtypes import FLOATS
from gpudrop.backend.ops import Heads
from gpudrop.backend.select import select
from gpudrop.backend.table import TABLE
from gpudrop.selfcheck.samples import runs
from tests import emulator
from tests.backend.sizes import BY_CUBLAS, SIZES, SMALL, TENSOR_CORE_SIZES, cases
from tests.strictness import card


def assert_matches_numpy(case, backend, shift=0):
    assert case.mismatch(case.run(backend, shift=shift), case.run(select("cpu"))) is None


def test_every_op_has_cases():
    assert {
        case.op for f, sizes in SIZES.items() for size in sizes[:8] for case in cases(f, size, "float32")
    } == TABLE.keys()


def in_every_dtype():
    for dtype in FLOATS:
        for family, sizes in SIZES.items():
            for number, size in enumerate(sizes):
                marks = []
                if dtype == "float64" and any(size is long for long in TENSOR_CORE_SIZES[1:]):
                    marks.append(pytest.mark.thorough)  # float64 takes no tensor core, so one is enough
                yield pytest.param(dtype, family, size, id=f"{dtype}-{family}-{number}", marks=marks)


@pytest.mark.parametrize(("dtype", "family", "size"), list(in_every_dtype()), indirect=["dtype"])
def test_cuda_matches_numpy(family, size, dtype):
    for case in cases(family, size, dtype):
        assert_matches_numpy(case, select("cuda"))


@pytest.mark.parametrize("family", SIZES)
def test_pointers_off_their_alignment_give_the_same_results(family, dtype):
    for case in cases(family, SMALL[family][1], dtype):
        aligned = case.run(select("cuda"))
        for shift in range(1, 8):
            # cuBLAS picks its algorithm by alignment; our own kernels keep their bits.
            exact = family not in BY_CUBLAS and case.op != "orthogonalize" and family != "dropped_matmul"
            assert case.mismatch(case.run(select("cuda"), shift=shift), aligned, exact=exact) is None


@pytest.mark.parametrize("family", ["attention"])
def test_misaligned_attention_leaves_the_tensor_cores(family):
    for case in cases(family, TENSOR_CORE_SIZES[3], "float16"):
        assert_matches_numpy(case, select("cuda"), shift=3)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("name", "half"),
    [
        pytest.param("sm_75", "float16", marks=pytest.mark.slow),
        pytest.param("sm_90", "bfloat16", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize("family", SIZES)
def test_other_cards_match_numpy(family, name, half):
    with card(name) as backend:
        on_tensor_cores = {"attention": TENSOR_CORE_SIZES, "dropped_matmul": SIZES["dropped_matmul"][3:]}
        for size in [*SMALL[family], *on_tensor_cores.get(family, ())]:
            for case in cases(family, size, half):
                assert_matches_numpy(case, backend)


@pytest.mark.emulated
@pytest.mark.parametrize("family", SIZES)
def test_the_order_of_threads_and_blocks_changes_no_bit(family):
    sizes = [*SMALL[family], *TENSOR_CORE_SIZES[4:7]] if family == "attention" else SIZES[family][1:]
    for case in (case for size in sizes for case in cases(family, size, "bfloat16")):
        first = case.run(select("cuda"))
        for order in ("reverse", 1):
            with emulator.thread_order(order):
                assert case.mismatch(case.run(select("cuda")), first, exact=True) is None


@pytest.mark.emulated
def test_4096_tokens_of_3_ids_have_one_gradient_under_any_order():
    _, backward = cases("embedding", (4096, 3, 130), "float32")
    assert_matches_numpy(backward, select("cuda"))
    gradients = set()
    for order in ("forward", "reverse", 1, 2, 3):
        with emulator.thread_order(order):
            gradients.add(backward.run(select("cuda"))["dtable"].tobytes())
    assert len(gradients) == 1


@pytest.mark.parametrize(
    ("family", "size"),
    [("attention", (runs(*[[1]] * 8200), Heads(8, 1, 2))), ("decode", (8200, 1, 0, 1, Heads(8, 1, 2)))],
)
def test_more_rows_times_heads_than_a_grid_has_along_y(family, size):
    for case in cases(family, size, "float32"):
        assert_matches_numpy(case, select("cuda"))
