from itertools import product

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend.dtypes import FLOATS
from gpudrop.backend.watch import watching
from tests.support import TENSOR_CORE, bits, gradients, random_batch, state

LEVELS = ("none", "cheap", "block")


@pytest.mark.parametrize(
    ("device", "dtype", "form"),
    [
        *product(["cpu"], FLOATS, ["fused", "explicit"]),
        *product(["cuda"], ["float32", "bfloat16", "float16"], ["fused"]),
        pytest.param("cuda", "float64", "fused", marks=pytest.mark.thorough),
        *[pytest.param("cuda", dtype, "explicit", marks=pytest.mark.thorough) for dtype in FLOATS],
    ],
    indirect=["device", "dtype"],
)
def test_recomputation_changes_no_bit_of_a_run(form, device, dtype):
    def run(level):
        model = gd.Decoder(TENSOR_CORE, device=device, dtype=dtype)
        options = {"dropout": gd.Dropout(0.5, seed=1, form=form), "clip": 1, "every": 2, "recompute": level}
        trainer = gd.Trainer(model, gd.AdamW(model.parameters()), **options)
        return trainer.epoch(map(random_batch, range(4))), trainer.fingerprint(), state(trainer)

    assert run("none") == run("cheap") == run(1) == run("block")


class Mixer:
    """Its blocks share a tracked tensor, nest, pass an input through, and draw in every way there is."""

    def __init__(self, device):
        self.generator = gd.Generator(0)
        self.w, self.v = (gd.xavier((6, 6), self.generator, device=device) for _ in range(2))

    def parameters(self):
        return {"w": self.w, "v": self.v}

    def forward(self, batch, *, mode, dropout):
        shared = gd.tanh(self.v)

        def inner(x):
            return dropout.apply(gd.gelu(gd.rms_norm(x) @ self.w) @ shared, mode=mode)[0]

        def block(x, carried):
            mask = gd.dropout_mask(x.shape, 0.3, self.generator, device=x.device)
            return x + gd.recomputable(inner, x * mask) + carried, carried

        x = carried = batch @ self.v
        for _ in range(3):
            x, carried = gd.recomputable(block, x, carried)
        return (x * carried).mean() + shared.sum()


def test_any_model_can_recompute_with_its_own_masks_and_no_cursor_moves(device):
    def run(level):
        model, dropout, ran = Mixer(device), gd.Dropout(0.5, seed=1), []
        with gd.Tape(recompute=level) as tape:
            loss = model.forward(np.arange(24).reshape(4, 6) / 9, mode="train", dropout=dropout)
        with watching(lambda op, arguments, place: ran.append(op.name)):
            tape.backward(loss)
        return (bits(loss), bits(gradients(model)), dropout.cursor, model.generator.cursor), ran

    (expected, plain), (cheap, cheap_ran), (block, block_ran) = map(run, LEVELS)
    assert expected == cheap == block
    assert [ran.count("rmsnorm") for ran in (plain, cheap_ran, block_ran)] == [0, 3, 3]
    assert [ran.count("dropout_mask") for ran in (plain, cheap_ran, block_ran)] == [0, 0, 3]
    for blocks in range(5):
        found, ran = run(blocks)
        assert (found, ran.count("dropout_mask")) == (expected, min(blocks, 3))


@pytest.mark.parametrize("level", ["all", -1, 1.5, True, "1.5", None])
def test_a_level_that_is_no_name_and_no_count_is_refused(level):
    with pytest.raises(gd.InputError, match="one of none, cheap and block, or a number of blocks"):
        gd.Tape(recompute=level)


def test_a_tensor_that_escapes_a_recomputed_function_is_refused_rather_than_losing_its_gradient():
    x, escaped = gd.tensor([1.0], device="cpu", requires_grad=True), []

    def leaky(x):
        escaped.append(x * 2)
        return x * 3

    with gd.Tape(recompute="block"):
        y = gd.recomputable(leaky, x)
        with pytest.raises(gd.StateError, match="without being returned"):
            y + escaped[0]
        with pytest.raises(gd.InputError, match="must return a tensor"):
            gd.recomputable(lambda: {"y": y})


def test_weights_that_change_before_a_recomputation_are_refused():
    x = gd.tensor([1.0], device="cpu", requires_grad=True)
    with gd.Tape(recompute="block") as tape:
        y = gd.recomputable(lambda: x * x)
    x.assign([2])
    with pytest.raises(gd.StateError, match="weights changed"):
        tape.backward(y)
