"""Plans for rows of several tiles, at the real size of a tile."""

from dataclasses import replace

import numpy as np
import pytest

from gpudrop.backend.dry import DryBackend
from gpudrop.backend.offload.parts import EVERY_PART
from gpudrop.memory.footprint import footprint
from tests.memory import test_footprint
from tests.memory.test_footprint import TINY, planned
from tests.offload import test_plan
from tests.offload.test_plan import QLORA

LONG = replace(TINY, layers=2, ffn_width=1024, context=9000)


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize(
    "work",
    [
        planned(LONG, recompute=1),
        pytest.param(planned(LONG, batch=2, every=2, recompute="none"), marks=pytest.mark.thorough),
        planned(LONG, model=QLORA, recompute="block", offload=EVERY_PART),
    ],
)
def test_the_plan_is_within_1_percent(work):
    test_footprint.test_the_plan_is_never_below_and_within_1_percent_of_what_the_process_takes("sm_86", work)


@pytest.mark.thorough
@pytest.mark.emulated
def test_the_plan_is_within_1_percent_of_the_host_too():
    """So wide that the pinned memory of the batch's upload, which is no offload, is within that 1%."""
    work = planned(
        replace(LONG, width=2048, heads=16, kv_heads=16, head_size=128),
        model=QLORA,
        recompute="block",
        offload=EVERY_PART,
    )
    test_plan.test_the_plan_is_within_1_percent_of_what_the_process_takes_of_the_card_and_of_the_host(work)


def test_the_peak_of_long_rows_does_not_grow_with_the_feed_forward():
    def growth(ffn_width):
        configs = (replace(LONG, ffn_width=ffn_width, context=context) for context in (8192, 16_384))
        shorter, longer = (footprint(planned(config, recompute="block")).peak for config in configs)
        return (longer - shorter) / 8192

    assert growth(8192) < 1.2 * growth(4096) < 8192


def test_the_plan_has_room_for_a_shorter_prompt_whose_tile_is_longer():
    config = replace(LONG, ffn_width=8192, gated=False, context=4097)
    work = planned(config, freeze=("blocks", "embedding"), recompute="block")
    backend = DryBackend(work.card)
    model = work.trainer(backend).model
    cache = model.cache()
    model.decode(np.zeros((1, 4096), int), cache)
    assert backend.held().total() <= footprint(work).peak
