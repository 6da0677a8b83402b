"""What attention's passes ask of a card. docs/internals/attention.md says how each figure is made."""

import pytest

from gpudrop.backend.cuda.attention import HEAD_SIZES
from gpudrop.backend.ops import Heads
from profiling.attention import (
    block_products,
    block_traffic,
    busy_share,
    busy_shares,
    tiles_computed,
    turn_length,
    turn_lengths,
)
from profiling.workload import WORKLOADS
from tests.backend.cuda.forms import resident_blocks
from tests.backend.cuda.machine_code import Instruction


def test_a_turn_is_counted_with_its_copies_and_products_but_without_its_mask():
    loop = [
        *[("MOV", False, None)] * 2,
        ("BRA", True, 4),  # the loop starts here
        ("LDGSTS.E.128", False, None),
        ("BRA", True, 10),
        ("HMMA.16816", False, None),
        ("BRA", True, 9),
        *[("FSEL", False, None)] * 2,
        ("HMMA.16816", False, None),
        ("BAR.SYNC", False, None),
        ("BRA", True, 2),
        ("EXIT", False, None),
    ]
    assert turn_length([Instruction(*each) for each in loop]) == 8


def test_the_loops_keep_to_their_budgets_of_instructions():
    forward, queries, keys = turn_lengths(64)
    assert max(forward, queries) <= 430
    assert keys <= 620


@pytest.mark.parametrize(
    "size", [64, *[pytest.param(size, marks=pytest.mark.thorough) for size in HEAD_SIZES if size != 64]]
)
def test_dropout_makes_no_loop_more_than_twice_as_long(size):
    for dropped, plain in zip(turn_lengths(size, dropped=True), turn_lengths(size), strict=True):
        assert plain < dropped <= 2 * plain


def test_resident_blocks_are_bound_by_registers_and_by_shared_memory():
    assert [resident_blocks(86, 128, registers, 0) for registers in (168, 169)] == [3, 2]
    assert [resident_blocks(86, 128, 64, 49 * 2**10 + more) for more in (0, 1)] == [2, 1]
    assert [resident_blocks(75, 128, 64, 32 * 2**10 + more) for more in (0, 1)] == [2, 1]


def test_a_long_block_that_starts_last_leaves_the_other_places_idle():
    assert busy_share([2, 1, 1], 2) == 1
    assert busy_share([1, 1, 2], 2) == 4 / 6


@pytest.mark.thorough
@pytest.mark.emulated
def test_the_keys_pass_keeps_three_quarters_of_a_4090_busy():
    *_, (_, at_one_row, _) = busy_shares(WORKLOADS["laptop-1"])
    *_, (_, of_multiprocessors, of_places) = busy_shares(WORKLOADS["laptop-2x4"])
    assert min(at_one_row, of_multiprocessors, of_places) >= 0.75


@pytest.mark.emulated
def test_in_each_band_of_512_blocks_the_longest_start_first():
    for blocks in block_products(260, 65, Heads(1, 1, 32)):
        assert blocks[0] > blocks[-1]
        for band in blocks[:-512], blocks[-512:]:
            assert band == sorted(band, reverse=True)
        assert blocks[-513] < blocks[-512]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("options", "tiles"),
    [({"window": 65}, 2), ({"window": 66}, 3), ({"window": 65, "causal": False}, 3)],
    ids=str,
)
def test_a_block_fetches_no_tile_outside_its_window(options, tiles):
    """The busiest touches as much memory as the longest block of a plain row that has just so many tiles."""
    heads = Heads(1, 1, 32)
    windowed, plain = block_traffic(1, 7 * 64, heads, **options), block_traffic(1, tiles * 64, heads)
    for blocks, (longest, *_) in zip(windowed, plain, strict=True):
        assert max(block.distinct_sectors for block in blocks) == longest.distinct_sectors


@pytest.mark.emulated
def test_with_a_window_the_tiles_grow_with_the_length_and_not_with_its_square():
    for side in (4, 8):
        assert tiles_computed(64 * side, window=129) == [1 + 2 + 3 * (side - 2)] * 3


@pytest.mark.emulated
@pytest.mark.parametrize("size", HEAD_SIZES)
def test_no_head_size_has_a_bank_conflict(size):
    for block, *_ in block_traffic(1, 64, Heads(1, 1, size)):
        assert block.shared_requests > 0 == block.bank_conflicts
