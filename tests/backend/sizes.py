"""The sizes at which each family of ops is tested: around every tile, and through three turns of every loop."""

import numpy as np

from gpudrop.backend import dtypes
from gpudrop.backend.ops import CHUNK, DeltaHeads, Halves, Heads, Scoring
from gpudrop.selfcheck.samples import Samples, runs

PARAMETERS = [(1,), (6, 46, 65), (CHUNK - 1, CHUNK, CHUNK + 1)]
TENSOR_CORE_SIZES = [
    *[(runs([length]), Heads(2, 1, 32)) for length in (1, 63, 64, 65)],
    *[(runs([200], [5, 70, -3, 100, -22]), Heads(2, 1, size)) for size in (32, 64, 128)],
    (runs([-70, 130], [-200]), Heads(2, 2, 64)),
    (runs([-65, 65], [64, 66]), Heads(1, 1, 128)),
    (runs(*[[13] * 5] * 66), Heads(4, 2, 32)),  # two bands of blocks, the first of them short
    (runs([130], [70, 60]), Heads(10, 2, 32)),  # five shares, which part within a group; some are empty
    (runs([2], [2]), Heads(6, 2, 32)),  # one share of three heads
    *[(runs([70, -3, 60]), Heads(2, 1, size)) for size in (96, 256)],  # in two shares
    *[(runs([70]), Heads(1, 1, size), Scoring(causal=False, window=34)) for size in (96, 256)],
    (runs([300], [150, -3, 147]), Heads(2, 1, 64), Scoring(window=66, scale=0.2)),
    (runs([200], [5, 70, -3, 100, -22]), Heads(2, 1, 64), Scoring(causal=False)),
    (runs([260], [-70, 190]), Heads(4, 1, 32), Scoring(causal=False, window=34)),
    # With dropout:
    (runs([200], [5, 70, -3, 100, -22]), Heads(4, 2, 64), Scoring(), True),
    (runs([-7, 140]), Heads(2, 2, 32), Scoring(causal=False, window=34), True),
    *[(runs([70]), Heads(2, 1, size), Scoring(), True) for size in (96, 128, 256)],
    # Four warps share each row:
    (runs([38, -3, 9]), Heads(2, 1, 512)),  # in two shares
    (runs([35]), Heads(1, 1, 512), Scoring(causal=False, window=18), True),
]
BY_CUBLAS = {"matmul", "low_rank"}  # these families have no kernels of their own
SIZES = {
    "matmul": [(1, 1, 1), (6, 46, 65), (65, 128, 24), (6, 46, 65, (2, 3)), (1, 1, 1, (1,))],
    "dropped_matmul": [  # tokens, width, rank, adapters
        (1, 8, 1, 1),
        (7, 46, 3, 2),  # by cuBLAS, for its width
        (65, 72, 9, 3),
        *[(tokens, 64, 16, 2) for tokens in (15, 16, 17, 64)],
        (2 * 128 + 24, 2 * 256 + 40, 16, 3),  # three parts of each sum
        (130, 264, 17, 1),
        (40, 136, 32, 2),
        (33, 72, 33, 2),
        (24, 40, 64, 3),
        (9, 16, 65, 1),  # by cuBLAS, for its rank
        (9, 16, 4096, 2),
        (9, 16, 2, 4),  # and for its many adapters
    ],
    "low_rank": [(1, 1, (1,)), (7, 3, (-2, 9, -1, 46, -5)), (33, 16, (65, 24, 24))],
    "embedding": [(1, 1, 1), (33, 5, 6), (40, 3, 65), (7, 300, 1030), (40, 3, 1031, True, True)],
    "dequantize": [
        (1, 1),
        (7, 9, Halves(), 2),
        (12, 46, Halves(6, 4), 3),
        (8, 8),
        (520, 72, Halves(8, 6)),
        (2, 16_387),
        *[
            (1, 64, Halves(), 1),
            (33, 2 * 1024 + 64, Halves(), 8),
            (40, 192, Halves(10, 6), 41),
        ],  # on tensor cores
    ],
    "int8": [  # rows, inputs, outputs, rank
        (1, 1, 1, 1),
        (7, 46, 65),
        (130, 128, 72, 20),  # three turns of ranks
        (3, 64, 64, 33),  # whose adapters go to cuBLAS
        (2, 2100, 1100),  # several warps, and sums that float32 cannot take whole
        (2, 24_576 + 2 * 6144 + 9, 3),  # beyond what a block keeps of a row
    ],
    "dropout": [(1,), (7,), (8,), (9,), (4097,)],
    "rmsnorm": [
        *[(1, 1), (3, 6), (4, 46), (13, 65), (5, 512), (5125, 8), (6, 3 * 4096 + 5)],
        *[(*size, True) for size in [(1, 1), (13, 65), (6, 2 * 2048 + 5)]],
    ],
    "qkv": [
        (1, Heads(1, 1, 2)),
        (5, Heads(3, 1, 6)),
        (18, Heads(2, 2, 46)),
        (35, Heads(3, 2, 256)),
        (2, Heads(1, 1, 514)),
        (3, Heads(2, 1, 512)),
        (3, Heads(3, 0, 262)),
    ],
    "rope": [
        (1, Heads(1, 1, 2)),
        (5, Heads(2, 1, 6)),
        (5, Heads(3, 1, 6)),
        (4, Heads(2, 2, 46)),
        (3, Heads(32, 2, 64)),
    ],
    "attention": [
        *[(runs([length]), Heads(1, 1, 2)) for length in (1, 31, 32, 33)],
        (runs([100], [5, 40, -3, 30, -22], [-100]), Heads(3, 1, 6)),
        (runs([-33, 37]), Heads(4, 2, 46)),
        (runs([9]), Heads(1, 1, 258)),
        (runs([5, 70, -3]), Heads(2, 1, 6), Scoring(window=34, scale=0.2)),
        (runs([5, -3, 70]), Heads(2, 1, 6), Scoring(causal=False, window=34)),
        *TENSOR_CORE_SIZES,
        (runs([5, 70, -3], [78]), Heads(4, 2, 6), Scoring(window=34), True),
    ],
    "decode": [
        (1, 1, 0, 1, Heads(1, 1, 2)),
        (2, 1, 190, 200, Heads(4, 2, 46)),
        (1, 1, 3, 300, Heads(3, 1, 64)),
        (2, 66, 40, 106, Heads(16, 2, 6)),
        (16, 1, 69, 70, Heads(128, 1, 2)),  # one part, of three turns
        (1, 2, 600, 700, Heads(1, 1, 130)),
        (2, 70, 100, 200, Heads(2, 1, 6), Scoring(window=130, scale=0.2)),
        *[(2, length, 333, 70, Heads(2, 1, 6), Scoring(window=70)) for length in (1, 75)],  # around a ring
    ],
    "choose": [(2, 1), (9, 17), (5, 256), (2, 2 * 2048 + 5)],
    "convolution": [  # documents, channels, taps, gated
        (runs([1]), 1, 2),
        (runs([2, 1, -2, 4], [-3, 2, -4], [2, -7], [-9]), 6, 4),
        (runs([63, 3, 64], [130], [-62, 68]), 9, 7, True),
        (runs([1], [1], [1], [-1]), 1030, 3, True),
        (runs([65]), 8, 8),
    ],
    "delta": [
        (runs([1]), DeltaHeads(1, 1, 2, 1)),
        (runs([3, -2, 1], [-2, 4]), DeltaHeads(1, 1, 6, 5)),
        (runs([40, 24, 3, -3], [-33, 37]), DeltaHeads(1, 2, 46, 33)),
        (runs([33]), DeltaHeads(2, 2, 128, 72)),
        (runs([2], [-2], [2], [-2]), DeltaHeads(1, 5, 3, 2)),  # more value heads than a block has warps
    ],
    "gated_norm": [(1, 1), (5, 6), (35, 46), (2 * 4 * 32 + 1, 256)],
    "swiglu": [(1, 1), (3, 6), (5, 46), (2, 65), (3, 4100), (1, 1, True), (35, 65, True), (17, 2100, True)],
    "cross_entropy": [
        (1, 1, 0),
        (5, 6, 2),
        (4, 257, 7),
        (4, 65, 0),
        (3, 3 * 4096 + 1, 7),
        (1540, 3, 0),
        (4, 257, 7, 3.0),
    ],
    "softmax": [(1, 1), (5, 6), (6, 257), (3, 3 * 2048 + 1), (515, 3)],
    "clip": [*[(sizes,) for sizes in PARAMETERS], ((1,) * 1540,)],
    "optimizer": [(sizes,) for sizes in PARAMETERS],
    "muon": [(1, 1, 1), (3, 6, 46), (5, 65, 7), (2, 3, 3), (2, 5, 2 * CHUNK // 5 + 1), (1, 64, 64)],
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
    "strided": [
        ((1,), (), (0,)),
        ((5, 3, 46), np.s_[::-2, 1:, 3:], (1, 0, 2)),
        ((3, 5, 7, 65), np.s_[1:, ::2, 6:0:-3, ::-3], (3, 1, 0, 2)),
        ((3, 4100), np.s_[:, 4:2053], (1, 0)),
        (
            (3, 4, 3, 5, 3, 9),
            np.s_[1:, 1:, 1:, 1:, 1:, 1:],
            (5, 4, 3, 2, 1, 0),
        ),  # more axes than the kernel has
    ],
}
SMALL = {family: sizes[:3] for family, sizes in SIZES.items()} | {"attention": SIZES["attention"][4:6]}


def cases(family, size, dtype):
    return list(getattr(Samples(dtypes.parse(dtype)), family)(*size))
