"""What `laptop` asks of a card at batch 1. docs/internals/counts.md says how it is counted."""

import pytest

from gpudrop.backend.dtypes import BFLOAT16
from gpudrop.backend.ops import Halves
from gpudrop.backend.select import select
from gpudrop.selfcheck.samples import Samples
from profiling.attention import block_products
from profiling.counts import WORKLOAD, block_costs, by_kernel, bytes_a_token, count_update, used_share
from tests import emulator

pytestmark = pytest.mark.emulated

TILE = 64
PRODUCTS_A_TILE = {"flash_forward": 2, "flash_backward_queries": 3, "flash_backward_keys": 4}
SINGLE_BLOCK = {
    "mean_loss",
    "tally",
    "clip_factor",
}  # they handle a few scalars, so memory does not bind them


@pytest.mark.slow
def test_an_update_keeps_to_its_budgets_of_bytes_sectors_and_tiles():
    """One test, since the update takes seconds to emulate and each worker would repeat it."""
    counts = count_update()
    kernels = {name.partition("<")[0]: launches for name, launches in by_kernel(counts).items()}

    moved = bytes_a_token(counts, "distinct_sectors")
    assert {name.partition("<")[0] for name in moved} == {
        *("rmsnorm", "rope", "swiglu"),
        *("rmsnorm_backward", "sum_columns", "swiglu_backward"),
    }
    assert moved.total() <= 62_000

    assert {name for name, launches in kernels.items() if launches[0].blocks == 1} == SINGLE_BLOCK
    memory_bound = kernels.keys() - SINGLE_BLOCK - PRODUCTS_A_TILE.keys()
    shares = {name: min(map(used_share, kernels[name])) for name in memory_bound}
    assert min(shares.values()) >= 0.95, shares

    heads, side = WORKLOAD.config.head_layout, WORKLOAD.config.context // TILE
    tiles = side * (side + 1) // 2  # on and below the diagonal
    for (name, products), blocks in zip(
        PRODUCTS_A_TILE.items(), block_products(1, WORKLOAD.config.context, heads), strict=True
    ):
        last_tiles = sum(map(bool, blocks))  # a short list of tiles leaves some of its shares empty
        mma_a_tile = products * TILE * TILE * heads.size // (16 * 8 * 16)
        for launch in kernels[name]:
            assert launch.blocks >= 64, name
            assert launch.traffic.shared_requests > 0 == launch.traffic.bank_conflicts, name
            assert launch.traffic.products == heads.query * tiles * mma_a_tile, name
            # While a block works on any tile but its last, the next is on its way.
            assert launch.traffic.products_during_copies == (heads.query * tiles - last_tiles) * mma_a_tile, (
                name
            )


def test_dequantizing_uses_the_sectors_that_it_touches():
    with emulator.counting() as launches:
        for case in Samples(BFLOAT16).dequantize(256, 576, Halves(64, 64)):
            case.run(select("cuda"))
    assert [used_share(launch) >= 0.95 for launch in launches] == [True, True], [*map(used_share, launches)]


@pytest.mark.thorough
def test_a_qwen3_block_takes_two_launches_and_a_tenth_of_the_bytes_more_than_llama_s():
    (_, launches, moved), (_, more_launches, more_moved) = block_costs(["Llama", "Qwen3"], rows=32)
    assert launches < more_launches <= launches + 2
    assert moved < more_moved <= 1.1 * moved
