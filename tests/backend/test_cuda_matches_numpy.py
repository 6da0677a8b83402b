"""Every op's CUDA form against its NumPy form, in every dtype, at sizes around each tile and loop."""

import numpy as np
import pytest

from gpudrop.backend import dtypes
from gpudrop.backend.ops import CHUNK, Heads
from gpudrop.backend.select import select
from gpudrop.backend.table import TABLE
from gpudrop.selfcheck.samples import Samples
from tests import emulator
from tests.strictness import card


def runs(*rows):
    """Document labels from each row's run lengths. A negative length is padding."""
    return np.array([np.repeat([i if n > 0 else -1 for i, n in enumerate(row)], np.abs(row)) for row in rows])


PARAMETERS = [(1,), (6, 46, 65), (CHUNK - 1, CHUNK, CHUNK + 1)]
TENSOR_CORE_SIZES = [
    *[(runs([length]), Heads(2, 1, 32)) for length in (1, 63, 64, 65)],
    *[(runs([200], [5, 70, -3, 100, -22]), Heads(2, 1, size)) for size in (32, 64, 128)],
    (runs([-70, 130], [-200]), Heads(2, 2, 64)),
    (runs([-65, 65], [64, 66]), Heads(1, 1, 128)),
    (runs(*[[3, 4]] * 64), Heads(8, 2, 32)),  # two shares of two heads
    (runs([66]), Heads(6, 2, 32)),
]
SIZES = {
    "matmul": [(1, 1, 1), (6, 46, 65), (65, 128, 24)],
    "embedding": [(1, 1, 1), (33, 5, 6), (40, 3, 65), (7, 300, 1030)],
    "dropout": [(1,), (7,), (8,), (9,), (4097,)],
    "rmsnorm": [(1, 1), (3, 6), (4, 46), (13, 65), (5, 512), (4101, 8), (6, 3 * 4096 + 5)],
    "rope": [(1, Heads(1, 1, 2)), (5, Heads(3, 1, 6)), (4, Heads(2, 2, 46)), (3, Heads(32, 2, 64))],
    "attention": [
        *[(runs([length]), Heads(1, 1, 2)) for length in (1, 31, 32, 33)],
        (runs([100], [5, 40, -3, 30, -22], [-100]), Heads(3, 1, 6)),
        (runs([-33, 37]), Heads(4, 2, 46)),
        (runs([9]), Heads(1, 1, 258)),
        *TENSOR_CORE_SIZES,
    ],
    "decode": [
        (1, 1, 0, 1, Heads(1, 1, 2)),
        (2, 1, 190, 200, Heads(4, 2, 46)),
        (1, 1, 3, 300, Heads(3, 1, 64)),
        (2, 66, 40, 106, Heads(16, 2, 6)),
        (1, 2, 600, 700, Heads(1, 1, 130)),
    ],
    "swiglu": [(1, 1), (3, 6), (5, 46), (2, 65), (3, 4100)],
    "cross_entropy": [(1, 1, 0), (5, 6, 2), (4, 257, 7), (4, 65, 0), (3, 3 * 4096 + 1, 7), (1540, 3, 0)],
    "clip": [*[(sizes,) for sizes in PARAMETERS], ((1,) * 1540,)],
    "optimizer": [(sizes,) for sizes in PARAMETERS],
    "fingerprint": [(sizes,) for sizes in PARAMETERS],
    "elementwise": [
        ((), ()),
        ((4097,), ()),
        ((5, 46), (46,)),
        ((65, 1), (1, 6)),
        ((2, 1, 3, 1, 9), (4, 1, 2, 1)),
    ],
    "reduce": [(1, 1, 1), (3, 65, 1), (2, 2 * 4096 + 7, 1), (2, 100, 6), (3, 33, 65), (1, 4097, 3)],
    "transpose": [(1, 1), (31, 33), (32, 32), (65, 46)],
}
SMALL = {family: sizes[:3] for family, sizes in SIZES.items()} | {"attention": SIZES["attention"][4:6]}


def listed(table):
    return [
        pytest.param(f, size, id=f"{f}-{i}") for f, sizes in table.items() for i, size in enumerate(sizes)
    ]


def cases(family, size, dtype):
    return list(getattr(Samples(dtypes.parse(dtype)), family)(*size))


def assert_matches_numpy(case, backend, shift=0):
    assert case.mismatch(case.run(backend, shift=shift), case.run(select("cpu"))) is None


def test_every_op_has_cases():
    assert {case.op for f, sizes in SIZES.items() for case in cases(f, sizes[0], "float32")} == TABLE.keys()


@pytest.mark.parametrize(("family", "size"), listed(SIZES))
def test_cuda_matches_numpy(family, size, dtype):
    for case in cases(family, size, dtype):
        assert_matches_numpy(case, select("cuda"))


@pytest.mark.parametrize("family", SIZES)
def test_pointers_off_their_alignment_give_the_same_results(family, dtype):
    for case in cases(family, SMALL[family][1], dtype):
        aligned = case.run(select("cuda"))
        for shift in range(1, 8):
            # cuBLAS picks its algorithm by alignment; our own kernels keep their bits.
            assert (
                case.mismatch(case.run(select("cuda"), shift=shift), aligned, exact=family != "matmul")
                is None
            )


def test_misaligned_attention_leaves_the_tensor_cores():
    for case in cases("attention", TENSOR_CORE_SIZES[3], "float16"):
        assert_matches_numpy(case, select("cuda"), shift=3)


@pytest.mark.emulated
@pytest.mark.parametrize(("name", "half"), [("sm_75", "float16"), ("sm_90", "bfloat16")])
def test_other_cards_match_numpy(name, half):
    with card(name) as backend:
        for family, sizes in (SMALL | {"attention": [*SMALL["attention"], *TENSOR_CORE_SIZES]}).items():
            for size in sizes:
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
