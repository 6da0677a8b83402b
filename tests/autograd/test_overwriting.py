"""A zeroed gradient keeps its old memory until the next backward overwrites it. None of that may ever show."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudrop as gd
from gpudrop.autograd.parameter import Gradient
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.backend.select import select
from tests.support import GROUPED, backward, bits, gradients, random_batch, state

SIZE = 12
PARTS = st.tuples(st.integers(0, SIZE), st.integers(0, SIZE)).map(lambda ends: range(*sorted(ends)))


@given(st.lists(st.tuples(st.sampled_from(["zero", "add", "read"]), PARTS), max_size=12))
def test_it_behaves_as_an_array_that_is_really_zeroed(steps):
    gradient, plain = Gradient(select("cpu").zeros((SIZE,), FLOAT32)), np.zeros(SIZE)
    gradient.reserve().write(np.full(SIZE, np.nan))
    for step, part in [*steps, ("read", range(SIZE))]:
        if step == "zero":
            gradient.zero(part)
            plain[part] = 0
        elif step == "add":
            total, add = gradient.accumulator(part)
            total.write((total.read() if add else np.zeros(len(part))) + 1)
            plain[part] += 1
        else:
            assert gradient.values(part).read().tolist() == plain[part].tolist()
        assert gradient.is_zeroed(part) == (not plain[part].any())


@pytest.mark.parametrize("tied", [True, False])
def test_a_backward_after_zeroing_has_the_bits_of_the_first(device, tied):
    config = gd.DecoderConfig(**vars(GROUPED) | {"tied": tied})
    used, fresh = (gd.Decoder(config, device=device) for _ in range(2))
    backward(used, random_batch(0))
    gd.SGD(used.parameters()).zero_grad()
    for model in (used, fresh):
        backward(model, random_batch(1))
    assert bits(gradients(used)) == bits(gradients(fresh))
    gd.SGD(used.parameters()).zero_grad()
    assert bits(gradients(used)) == bits(np.zeros_like(gradients(used)))


class Forked:
    """A batch uses one of its two weights."""

    def __init__(self, device):
        self.weights = {name: gd.tensor([[1.0]], device=device, requires_grad=True) for name in "ab"}

    def parameters(self):
        return self.weights

    def forward(self, batch, *, mode, dropout):
        return (np.array([[2.0]]) @ self.weights[batch]).sum()


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_parameter_that_a_lane_or_an_update_does_not_use_gets_no_stale_gradient(device, lanes):
    model = Forked(device)
    trainer = gd.Trainer(model, gd.SGD(model.parameters(), lr=1), every=2, lanes=lanes)
    seen = []
    for group in ("ab", "aa", "ba", "bb"):
        trainer.epoch(group)
        seen.append([weight.item() for weight in model.weights.values()])
    assert seen == [[0, 0], [-2, 0], [-3, -1], [-3, -3]]


def test_looking_at_the_gradients_between_steps_changes_no_bit(device):
    def run(look):
        model = gd.Decoder(GROUPED, device=device)
        trainer = gd.Trainer(model, gd.AdamW(model.parameters()), every=2, lanes=2)
        for seed in range(6):
            trainer.step(random_batch(seed))
            look(model)
        return state(trainer)

    assert run(gradients) == run(lambda model: None)
