"""The CPU's graphs, which run independent products as one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpudrop.backend import ops
from gpudrop.backend.cpu import threads
from gpudrop.backend.select import select

SIDE = 4
# Where the operands and the result of a product start in one buffer. Those a row apart overlap in part.
PLACES = st.sampled_from([0, 1, 5, 9, 10, 14, 18])
PRODUCTS = st.tuples(PLACES, PLACES, PLACES, st.booleans()).filter(
    lambda product: all(abs(product[2] - operand) >= SIDE for operand in product[:2])
)


@pytest.fixture
def meetings(monkeypatch):
    """The count of tiles in each spread. They run last to first, so a product that needs an earlier one fails."""
    counts = []

    def backwards(work, pieces):
        counts.append(len(pieces))
        for piece in reversed(pieces):
            work(piece)

    monkeypatch.setattr(threads, "spread", backwards)
    return counts


def run_as_graph(values, steps):
    backend = select("cpu")
    buffer = backend.upload(values)

    def work():
        for step in steps:
            if isinstance(step, int):
                buffer[step : step + SIDE].clear()
            else:
                ops.matmul(*(buffer[start : start + SIDE] for start in step[:3]), add=step[3])

    backend.capture(work)()
    return buffer.read()


def test_a_graph_gives_the_results_of_its_ops_in_order(meetings):
    @given(st.lists(PRODUCTS | PRODUCTS | PLACES, max_size=5), st.integers(0, 100))
    def check(steps, seed):
        expected = np.random.default_rng(seed).normal(0, 0.5, (22, SIDE))
        found = run_as_graph(expected, steps)
        for step in steps:
            if isinstance(step, int):
                expected[step : step + SIDE] = 0
            else:
                a, b, out = (expected[start : start + SIDE] for start in step[:3])
                out[...] = a @ b + out * step[3]
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)

    check()
    assert max(meetings) > 1


@pytest.mark.parametrize(
    ("between", "second", "expected"),
    [
        pytest.param([], (0, 5, 14, False), [2], id="the same operands"),
        pytest.param([], (10, 5, 14, False), [1, 1], id="reading a result"),
        pytest.param([], (14, 18, 1, False), [1, 1], id="overwriting an operand"),
        pytest.param([], (0, 5, 9, True), [1, 1], id="adding to a result"),
        pytest.param([18], (0, 5, 14, False), [1, 1], id="another op between"),
    ],
)
def test_only_independent_neighbours_run_as_one(meetings, between, second, expected):
    run_as_graph(np.ones((22, SIDE)), [(0, 5, 9, True), *between, second])
    assert meetings == expected
