"""What an update asks of a card at a large vocabulary. docs/internals/counts.md says how it is counted."""

from dataclasses import replace

import pytest

from profiling import traffic

SHALLOW = replace(traffic.QWEN, config=replace(traffic.QWEN.config, layers=2))


def test_the_head_moves_at_most_2_mb_a_token():
    assert 1e6 < traffic.head_bytes_a_token(SHALLOW) <= 2e6


def test_an_update_moves_38_bytes_a_parameter():
    assert traffic.update_bytes_a_parameter(SHALLOW) == pytest.approx(38, abs=0.1)


@pytest.mark.parametrize("lanes", [2, 3])
def test_each_of_several_lanes_moves_8_bytes_a_parameter(lanes):
    one, several = (traffic.update_bytes_a_parameter(replace(SHALLOW, every=3), lanes=n) for n in (1, lanes))
    assert several - one == pytest.approx(8 * lanes, abs=0.1)


def test_recomputing_a_block_skips_its_last_product():
    assert traffic.products_made_again(SHALLOW) == 3
