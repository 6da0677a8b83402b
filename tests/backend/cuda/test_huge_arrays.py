"""Offsets beyond 2^31. A small case is laid at one end of huge arrays, which the emulator keeps sparse,
and only the blocks at that end run. They must give what NumPy gives for the small case."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import pytest

from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.cuda import elementwise, norms, products, rotary, sums
from gpudrop.backend.dtypes import FLOAT16, FLOAT32
from gpudrop.backend.ops import CHUNK, QUINTIC, DeltaHeads, Heads
from gpudrop.backend.select import select
from gpudrop.backend.table import TABLE
from gpudrop.base import rng
from gpudrop.selfcheck.samples import runs
from tests import emulator
from tests.backend.sizes import BY_CUBLAS, SIZES, cases

pytestmark = pytest.mark.emulated


class Stretch(NamedTuple):
    """In the cases of `size`, every axis of this `length` grows by `extra`."""

    size: tuple
    length: int
    extra: int
    blocks: int = 8  # that run, at the case's end of a large grid
    reach: int = 2**15  # the elements from that end that those blocks may read
    pieces: int = 1  # the equal parts of a grid that each have such an end
    backwards: tuple[str, ...] = ()  # kernels whose first block is at the last end
    sums: bool = (
        True  # without the sums over all the rows, a block may take as few as it does of a small array
    )


FLAT = 2**31 + 2**16
STRETCHES = {
    "embedding": [Stretch((5, 3, 40), 5, 2**26), Stretch((5, 3, 40), 3, 2**26)],
    "dropout": [Stretch((4097,), 4097, FLAT)],
    "rmsnorm": [
        Stretch((5, 2048), 5, 2**20 + 1019, reach=1025 * 2048),
        Stretch((5, 40, True), 5, 2**26, sums=False),
    ],
    "qkv": [Stretch((5, Heads(2, 1, 8)), 5, 2**27, sums=False), Stretch((5, Heads(2, 1, 8)), 9, 2**28)],
    "rope": [Stretch((5, Heads(2, 1, 8)), 5, 2**27), Stretch((5, Heads(2, 1, 8)), 9, 2**28)],
    "attention": [
        Stretch((runs([5, 2]), Heads(2, 1, 2)), 1, 2**31 // 7 + 9),
        Stretch((runs([5, 3]), Heads(1, 1, 4)), 8, 2**29 + 8, blocks=2),
        Stretch((runs([60, 4]), Heads(4, 2, 32)), 1, 2**23 + 9, reach=2**18),
        Stretch((runs([60, 4]), Heads(1, 1, 32)), 64, 2**26 + 64, blocks=1, backwards=("forward", "queries")),
    ],
    "decode": [Stretch((1, 2, 3, 5, Heads(8, 4, 2)), 1, 2**27 + 9)],
    "choose": [Stretch((5, 46), 5, 2**26)],
    "convolution": [Stretch((runs([5, 2], [7]), 2**10, 5), 2, 2**20, blocks=2, sums=False)],
    "delta": [Stretch((runs([20, 10], [30]), DeltaHeads(1, 1, 128, 16)), 2, 2**21, blocks=2, reach=2**16)],
    "gated_norm": [Stretch((5, 8), 5, FLAT, sums=False)],
    "swiglu": [Stretch((3, 40), 3, 2**26), Stretch((3, 40, True), 3, 2**26, sums=False)],
    "cross_entropy": [Stretch((4, 2**14 - 7, 7), 4, 2**17, blocks=4, reach=2**18)],
    "softmax": [Stretch((5, 3), 5, FLAT - 2**17, reach=2**12)],
    "clip": [Stretch(((46, 65),), 111, FLAT)],
    "optimizer": [Stretch(((46, 65),), 111, FLAT)],
    "fingerprint": [Stretch(((46, 65),), 111, FLAT)],
    "elementwise": [
        Stretch(((4097,), (4097,)), 4097, FLAT),
        Stretch(((3, 5, 8), (5, 1)), 3, FLAT),
        Stretch(((5, 2), (2,)), 5, FLAT),
        Stretch(((2, 3, 9), (3, 1)), 9, FLAT - 9, pieces=6),
    ],
    "reduce": [
        Stretch((3, 5, 40), 3, 2**26),
        Stretch((3, 65, 1), 3, 2**26),
        Stretch((1, 65, 1), 65, FLAT, blocks=2),
        Stretch((1, 65, 2), 65, FLAT, blocks=2),
        Stretch((1, 3, 65), 65, FLAT),
        Stretch((1, 3, 65), 65, 2 * FLAT),
    ],
    "transpose": [Stretch((5, 31), 5, 2**27), Stretch((31, 5), 5, 2**27)],
    "strided": [
        Stretch(((5, 2, 3, 4), np.s_[:, ::-1, ::-1, ::-1], (0, 3, 2, 1)), 5, 2**32),
        Stretch(((2, 5, 3, 4), np.s_[::-1, :, ::-1, ::-1], (0, 1, 3, 2)), 5, 2**32 - 5, pieces=2),
        Stretch(((2, 2, 5, 4), np.s_[:, ::-1, :, ::-1], (1, 0, 2, 3)), 5, 2**32 - 5, pieces=4),
        Stretch(((2, 9), np.s_[::-1,], (0, 1)), 9, FLAT - 9, pieces=2),
    ],
}


def zeros_around(places, reach, shape, dtype):
    """The rest stays unwritten, which costs the host nothing."""
    backend, size = select("cuda"), math.prod(shape)
    flat = Array(backend, backend.allocate(size * dtype.itemsize, pooled=False), 0, (size,), dtype)
    for place in places:
        flat[max(place - reach, 0) : place + 2 * reach].clear()
    return flat.reshape(*shape)


def temporary(shape, dtype):
    """A launch reads the temporaries of earlier blocks that did not run, so those start as zeros."""
    size = math.prod(shape)
    return zeros_around([0, size], size if size <= 2**21 else 2**15, shape, dtype)


class Stretched:
    """Values that start at `before` along their stretched axis, with zeros around them as far as blocks reach."""

    def __init__(self, values, stretch, before, *, is_input):
        axis = values.shape.index(stretch.length)
        shape = (*values.shape[:axis], stretch.length + stretch.extra, *values.shape[axis + 1 :])
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        starts = [(index * shape[axis] + before) * inner for index in range(outer)]
        self.array, self._shape = zeros_around(starts, stretch.reach, shape, values.dtype), values.shape
        self._pieces = [self.array.view(start, (stretch.length * inner,)) for start in starts]
        if is_input:
            for piece, part in zip(self._pieces, values.reshape(outer, -1), strict=True):
                piece.write(part)

    def read(self):
        return np.stack([piece.read() for piece in self._pieces]).reshape(self._shape)


def moved(case, stretch, stretched, before):
    """The case's arguments, with those that point into the stretched arrays moved along by `before`."""
    given = dict(case.arguments)
    if given.get("cursor") is not None:
        first = given[min(stretched & {"x", "dy", "out"})]
        given["cursor"] = given["cursor"] - np.uint64([before * math.prod(first.shape[1:]), 0, 0, 0])
    if "chunks" in given:
        given["chunks"] = given["chunks"] + [before, 0, 0]
    for index, arrays in {"ids": {"table", "dtable"}, "positions": {"cos_sin"}, "order": {"dout"}}.items():
        if index in given and stretched & arrays:
            given[index] = given[index] + before
    if "starts" in given and given["starts"].shape[1] == stretch.length:
        given |= {name: given[name] + before for name in given.keys() & {"starts", "ends"}}
    if "bucket_ends" in stretched:
        given["bucket_ends"] = given["bucket_ends"] + np.int32(before) * (given["bucket_ends"] > 0)
    return given


@pytest.fixture
def sparse_card(monkeypatch):
    backend = select("cuda")
    monkeypatch.setattr(backend, "empty", temporary)
    with emulator.memory_limit(2**42):
        yield backend


def run_only_one_end(gpu, end, stretch, monkeypatch):
    launch = gpu.launch

    def partly(kernel, grid, *arguments, **options):
        blocks = grid if isinstance(grid, int) else math.prod(grid)
        count = 1 if "rmsnorm_backward" in kernel.name else stretch.blocks  # whose few blocks are very long
        part, last = blocks // stretch.pieces, end == "last"
        last ^= any(name in kernel.name for name in stretch.backwards)
        chosen = [i * part + last * (part - count) + j for i in range(stretch.pieces) for j in range(count)]
        with emulator.only_blocks(range(blocks) if blocks <= 256 else chosen):
            launch(kernel, grid, *arguments, **options)

    monkeypatch.setattr(gpu, "launch", partly)


def without_sums(case, monkeypatch):
    for module, name in (
        (norms, "short_runs"),
        (sums, "short_runs"),
        (rotary, "long_runs"),
        (elementwise, "long_runs"),
    ):
        monkeypatch.setattr(module, name, lambda rows: (-(-rows // 16), 16))
    if case.op == "bias_backward":
        return dataclasses.replace(case, arguments={})
    totals = dict.fromkeys(name for name in TABLE[case.op].updates if name != "state")
    return dataclasses.replace(case, arguments=case.arguments | totals)


def test_every_family_with_kernels_of_ours_is_stretched():
    """NF4's and int8's launches stay below 2^31 elements, and Muon's and the adapters' have tests of their own."""
    assert STRETCHES.keys() == SIZES.keys() - {*BY_CUBLAS, "dequantize", "int8", "muon", "dropped_matmul"}


@pytest.mark.parametrize("end", ["last", "first"])
@pytest.mark.parametrize(
    ("family", "stretch"),
    [pytest.param(f, s, id=f"{f}-{i}") for f, listed in STRETCHES.items() for i, s in enumerate(listed)],
)
def test_both_ends_of_more_than_2_to_the_31_elements_match_numpy(
    family, stretch, end, sparse_card, monkeypatch
):
    run_only_one_end(sparse_card.gpu, end, stretch, monkeypatch)
    before, largest = stretch.extra if end == "last" else 0, 0
    for case in cases(family, stretch.size, "float16"):
        if not stretch.sums:
            case = without_sums(case, monkeypatch)
        arrays = {name for name, value in case.arguments.items() if isinstance(value, np.ndarray)}
        stretched = {name for name in arrays if stretch.length in case.arguments[name].shape}
        if not stretched:
            continue
        given, writes = moved(case, stretch, stretched, before), TABLE[case.op].writes
        huge = {
            name: Stretched(given[name], stretch, before, is_input=name not in writes) for name in stretched
        }
        small = {name: sparse_card.upload(given[name]) for name in arrays - stretched}
        getattr(ops, case.op)(**given | small | {name: each.array for name, each in huge.items()})

        expected = case.run(select("cpu"))
        assert case.mismatch({name: (huge | small)[name].read() for name in expected}, expected) is None
        largest = max(largest, *(each.array.size for each in huge.values()))
    assert largest > 2**31


@pytest.mark.parametrize("family", ["rmsnorm"])
def test_the_partial_sums_of_a_very_wide_norm_lie_beyond_2_to_the_31(family, sparse_card, monkeypatch):
    rows, width, partials = 5116, 2**21 + 2**12, []  # the last of 1,024 blocks has the last row alone
    monkeypatch.setattr(sums, "_sum_columns", lambda gpu, partial, *_, add: partials.append(partial.matrix()))
    dy, total, dx = (zeros_around([], 0, (rows, width), dtype) for dtype in (FLOAT16, FLOAT32, FLOAT32))
    dy[-1:].write(np.full(width, 2))
    total[-1:].write(np.full(width, 3))
    gain, rstd = (sparse_card.upload(np.ones(size, FLOAT32)) for size in (width, rows))
    with emulator.only_blocks([-1]):
        ops.rmsnorm_backward(dy, total, gain, rstd, dx, gain.like())
    assert partials[0].size > 2**31 + width
    assert (partials[0][-1:].read() == 6).all()


@pytest.mark.parametrize("family", ["reduce"])
def test_a_bias_s_gradient_takes_rows_beyond_2_to_the_31(family, sparse_card, monkeypatch):
    rows, partials = 2**31 + 19, []
    monkeypatch.setattr(sums, "short_runs", lambda rows: (-(-rows // 16), 16))
    monkeypatch.setattr(sums, "_sum_columns", lambda gpu, partial, *_, add: partials.append(partial.matrix()))
    dy = zeros_around([], 0, (rows, 1), FLOAT16)
    dy[-3:].write(np.array([1, 2, 4]))
    with emulator.only_blocks([-1]):
        ops.bias_backward(dy, sparse_card.upload(np.zeros(1, FLOAT32)))
    assert partials[0][-1:].read() == 7


@pytest.mark.parametrize("family", ["muon"])
def test_muon_finds_its_matrices_beyond_2_to_the_31_in_the_flat_buffers(family, sparse_card):
    for case in cases(family, (3, 6, 46), "float16"):
        if "places" not in (given := case.arguments):
            continue
        arrays = {name for name, value in given.items() if isinstance(value, np.ndarray)}
        flat, extra = arrays & {"gradient", "weights", "narrow", "sums"}, 2**32
        huge = {
            name: Stretched(given[name], Stretch((), given[name].size, extra), extra, is_input=True)
            for name in flat
        }
        given = given | {"places": given["places"] + [extra, extra, 0]}
        small = {name: sparse_card.upload(given[name]) for name in arrays - flat}
        getattr(ops, case.op)(**given | small | {name: each.array for name, each in huge.items()})
        expected = case.run(select("cpu"))
        assert case.mismatch({name: (huge | small)[name].read() for name in expected}, expected) is None


@pytest.mark.parametrize("family", ["muon"])
def test_muon_steps_the_end_of_a_matrix_of_more_than_2_to_the_31_elements(family, sparse_card):
    for case in cases(family, (1, 1, 46), "float16"):
        if "places" not in (given := case.arguments):
            continue
        arrays = {name for name, value in given.items() if isinstance(value, np.ndarray)}
        extras = dict.fromkeys(arrays - {"places", "settings", "verdict", "flag"}, FLAT)
        if "sums" in extras:
            extras["sums"] = FLAT // CHUNK
        huge = {
            name: Stretched(given[name], Stretch((), given[name].size, extra), extra, is_input=True)
            for name, extra in extras.items()
        }
        small = {name: sparse_card.upload(given[name]) for name in arrays - extras.keys()}
        with emulator.only_blocks([-1]):
            getattr(ops, case.op)(**given | small | {name: each.array for name, each in huge.items()})
        expected = case.run(select("cpu"))
        assert case.mismatch({name: (huge | small)[name].read() for name in expected}, expected) is None


@pytest.mark.parametrize("family", ["muon"])
def test_the_passes_between_muon_s_products_reach_beyond_2_to_the_31(family, sparse_card, monkeypatch):
    side, operands = 46_344, []
    monkeypatch.setattr(sparse_card.gpu, "gemm", lambda a, b, *_: operands.append((a, b)))
    x, out = (temporary((1, side, side), dtype) for dtype in (FLOAT32, FLOAT16))
    x.reshape(x.size)[-2:].write(np.array([3, -4]))
    with emulator.only_blocks([-1]):
        ops.orthogonalize(x, out, 1)
    factor, normalized = (each.reshape(each.size)[-2:].read() for each in operands[-1])
    assert x.size > 2**31
    assert (normalized == np.float16([0.6, -0.8])).all()
    assert (factor == np.float16([0, QUINTIC[0]])).all()


def corner_rows(array, rows, columns):
    """The ends of a matrix's last rows."""
    height, width = array.shape
    return [array.view((row + 1) * width - columns, (columns,)) for row in range(height - rows, height)]


def with_corner(shape, values):
    array = zeros_around([], 0, shape, FLOAT16)
    for piece, row in zip(corner_rows(array, *values.shape), values, strict=True):
        piece.write(row)
    return array


def corner(array, rows, columns):
    return np.stack([piece.read() for piece in corner_rows(array.matrix(), rows, columns)])


@pytest.mark.parametrize("family", ["dropped_matmul"])
@pytest.mark.parametrize(("tokens", "width"), [(2**26 + 5, 72), (69, 2**26 + 8)])
def test_the_last_block_of_adapters_products_lies_beyond_2_to_the_31(
    family, tokens, width, sparse_card, monkeypatch
):
    """It has the last 5 tokens of the forward and the last 8 columns of the backward, and all of a short sum."""
    parts, mask = [], ops.Mask(3, 4)
    monkeypatch.setattr(products, "_parts", lambda length, *_: (-(-length // 2048), 2048))
    monkeypatch.setattr(products, "_add_parts", lambda gpu, found, *_, add: parts.append(found))
    rows, columns, random = tokens % 2048, width % 2048, np.random.default_rng(0)
    x, a, dlow = (random.integers(-2, 3, shape) for shape in ((rows, columns), (128, columns), (128, rows)))
    starts = [
        (adapter * tokens + token + 1) * width for adapter in (0, 1) for token in range(tokens - rows, tokens)
    ]
    words = np.array([rng.words(mask.key, mask.offset + start - columns, columns) for start in starts])
    masks = 2 * (words >= np.uint64(2**63)).reshape(2, rows, columns)

    huge_x, huge_a = with_corner((tokens, width), x), with_corner((128, width), a)
    huge_dlow, cursor = with_corner((128, tokens), dlow), sparse_card.upload(rng.cursor_at(0, 0.5))
    low, da, dx = huge_dlow.like(), huge_a.like(dtype=FLOAT32), huge_x.like()
    with emulator.only_blocks([-1]):
        ops.dropped_matmul(huge_x, huge_a, low, 2, cursor, mask)
        ops.dropped_matmul_backward(huge_dlow, huge_x, huge_a, da, dx, 2, cursor, mask)
    a, dlow = a.reshape(2, 64, columns), dlow.reshape(2, 64, rows)
    assert (corner(parts[0], 128, 5) == np.concatenate(a @ (x * masks).mT)[:, -5:]).all()
    assert (corner(parts[1], 128, 8) == np.concatenate(dlow @ (x * masks))[:, -8:]).all()
    assert (corner(dx, rows, 8) == (masks * (dlow.mT @ a)).sum(0)[:, -8:]).all()


@pytest.mark.parametrize("family", ["dropped_matmul"])
def test_the_parts_of_adapters_products_are_added_beyond_2_to_the_31(family, sparse_card):
    parts, out = zeros_around([], 0, (2, FLAT + 2), FLOAT32), zeros_around([], 0, (1, FLAT + 2), FLOAT16)
    for piece, values in zip(corner_rows(parts, 2, 2), ([1, 2], [4, 8]), strict=True):
        piece.write(np.array(values))
    with emulator.only_blocks([-1]):
        products._add_parts(sparse_card.gpu, parts, out, add=False)
    assert corner(out, 1, 2).tolist() == [[5, 10]]
