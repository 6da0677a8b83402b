"""Adapters' products under dropout, against their formula in float64."""

import numpy as np
import pytest

from gpudrop.backend import dtypes, ops
from gpudrop.backend.select import select
from gpudrop.base import rng
from profiling.counts import used_share
from tests import emulator
from tests.backend.sizes import cases

MASK = ops.Mask(key=77, offset=5)


def both_ways(device, x, a, dlow, adapters, cursor, shifted=()):
    """`low`, `da`, `dx` and the flag. The arrays that are `shifted` lie one element off their alignment."""
    backend, on_device = select(device), {}
    hosted = {"x": x, "a": a, "dlow": dlow, "low": dlow, "dx": x, "da": a.astype(dtypes.wide(a.dtype))}
    for name, values in hosted.items():
        on_device[name] = backend.empty((values.size + 1,), values.dtype).view(name in shifted, values.shape)
        if name in ("x", "a", "dlow"):
            on_device[name].write(values)
    x, a, dlow, low, dx, da = on_device.values()
    cursor, flag = backend.upload(cursor), backend.upload(np.zeros(1))
    ops.dropped_matmul(x, a, low, adapters, cursor, MASK, flag)
    ops.dropped_matmul_backward(dlow, x, a, da, dx, adapters, cursor, MASK)
    return low.read(), da.read(), dx.read(), flag.read().item()


def noise(dtype, tokens, width, rows):
    random = np.random.default_rng(0)
    return [
        random.normal(size=shape).astype(dtype) for shape in ((tokens, width), (rows, width), (rows, tokens))
    ]


@pytest.mark.parametrize("shifted", ["", "x", "a", "dx", "dlow low da"])
@pytest.mark.parametrize(("rank", "adapters"), [(5, 3), (24, 1), (64, 2)])
def test_each_adapter_has_the_next_words_of_the_stream(device, rank, adapters, shifted):
    inputs = noise(np.float16, 37, 88, adapters * rank)
    *found, flag = both_ways(device, *inputs, adapters, rng.cursor_at(1000, 0.25), shifted.split())

    x, a, dlow = (values.astype(np.float64) for values in inputs)
    kept = rng.words(MASK.key, 1005, adapters * x.size) >= np.uint64(2**62)
    masks, a, dlow = (
        kept.reshape(adapters, *x.shape) / 0.75,
        *(v.reshape(adapters, rank, -1) for v in (a, dlow)),
    )
    expected = a @ (x * masks).mT, dlow @ (x * masks), (masks * (dlow.mT @ a)).sum(0)
    for ours, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, exact.reshape(ours.shape), atol=2**-9 * np.abs(exact).max())
    assert not flag


@pytest.mark.parametrize("above", [0, 1])
def test_a_word_that_equals_the_threshold_keeps_its_element(device, above):
    cursor = rng.cursor_at(0, 0.5).copy()
    cursor[1] = rng.words(MASK.key, MASK.offset + 3, 1)[0] + np.uint64(above)
    x, a = np.ones((1, 8), np.float16), np.eye(8, dtype=np.float16)[3:4]
    low, da, dx, _ = both_ways(device, x, a, x[:, :1], 1, cursor)
    assert low[0, 0] == da[0, 3] == dx[0, 3] == 2 * (1 - above)


@pytest.mark.parametrize(("value", "kept", "raised"), [(4e4, True, 1), (4e4, False, 0), (np.nan, False, 1)])
@pytest.mark.parametrize("token", [0, 9, 20])
def test_the_flag_is_for_what_is_not_finite_after_dropout(device, token, value, kept, raised):
    """Doubled, 40,000 is beyond float16."""
    x, a, dlow = noise(np.float16, 21, 40, 2)
    keeps = rng.words(MASK.key, MASK.offset, x.size).reshape(x.shape) >= np.uint64(2**63)
    x[token, np.flatnonzero(keeps[token] == kept)[token % 7]] = value
    assert both_ways(device, x, a, dlow, 1, rng.cursor_at(0, 0.5))[-1] == raised


@pytest.mark.emulated
@pytest.mark.parametrize("rank", [16, 32, 64])
def test_the_kernels_use_the_sectors_that_they_touch_and_meet_no_bank_conflict(rank):
    forward, _, backward, *_ = cases("dropped_matmul", (256, 512, rank, 3), "bfloat16")
    with emulator.counting() as launches:
        forward.run(select("cuda"))
        backward.run(select("cuda"))
    names = [launch.kernel.partition("<")[0] for launch in launches]
    assert names == ["dropped_matmul", "add_parts", "dropped_matmul_backward", "add_parts"]
    assert min(map(used_share, launches)) >= 0.95
    assert launches[2].traffic.shared_requests > 0 == launches[2].traffic.bank_conflicts
